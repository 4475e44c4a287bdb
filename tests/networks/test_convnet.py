"""The depth and pooling options of the convolutional network."""

import pytest
import torch
from helpers import get_cli_error, get_scores, run_cli

from zoo.networks.convnet import ConvNet, ResidualBlock
from zoo.preprocessing import Images


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 5])
def test_each_stage_has_depth_convolutions(depth):
    network = ConvNet(Images(20, 28, 1, (0.5,), (0.25,)), 3, [4, 8], 0.0, depth, global_pooling=True)
    assert sum(isinstance(module, torch.nn.Conv2d) for module in network.modules()) == 2 * depth
    assert network.head.in_features == 8
    assert network(torch.zeros(2, 20, 28, 1, dtype=torch.uint8)).shape == (2, 3)


def test_a_residual_block_with_zero_weights_is_the_identity():
    block, x = ResidualBlock(4), torch.randn(2, 4, 5, 5, generator=torch.Generator().manual_seed(0))
    torch.nn.init.zeros_(block[1][0].weight)
    assert block(x).equal(x)


def test_a_residual_network_trains_with_the_upper_rungs_options(image_flags):
    model = "--model.widths [8] --model.depth 3 --model.global_pooling true --model.tta shift"
    run_cli(
        f"fit --config tiny_cnn {image_flags} {model} --data.augment auto --data.erasing 0.5 --trainer.max_epochs 15"
    )
    assert get_scores("--data.test photos")["accuracy"] > 0.6
    assert "--model.depth must be" in get_cli_error("fit --config tiny_cnn --model.depth 0")
