"""Backbones pool with operators whose CUDA backward pass is deterministic."""

import copy

import pytest
import timm
import torch
from helpers import find_latest_file, run_cli, write_idx
from timm.layers import SelectAdaptivePool2d
from timm.layers.non_local_attn import BatNonLocalAttn
from timm.models.vgg import ConvMlp
from torch import nn
from torch.nn import functional

from zoo import load
from zoo.networks.pretrained.pooling import pool_to_size, replace_adaptive_pooling


def list_adaptive_operators(network, inputs):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        network(inputs).sum().backward()
    return [event.name for event in profile.events() if "adaptive" in event.name.lower()]


@pytest.mark.parametrize("shape", [(8, 8), (7, 10), (3, 1)])
@pytest.mark.parametrize("output_size", [1, 4, (2, 1), (None, 3)])
def test_reductions_match_adaptive_pooling(shape, output_size):
    x = torch.randn(2, 3, *shape)
    expected = functional.adaptive_avg_pool2d(x, output_size)
    torch.testing.assert_close(pool_to_size(x, output_size), expected)
    expected = functional.adaptive_max_pool2d(x, output_size)
    torch.testing.assert_close(pool_to_size(x, output_size, torch.amax), expected)


@pytest.mark.parametrize(
    "create_module",
    [
        lambda: timm.create_model("test_efficientnet", in_chans=16),
        lambda: SelectAdaptivePool2d(pool_type="max"),
        lambda: SelectAdaptivePool2d(pool_type="catavgmax"),
        lambda: ConvMlp(16, 4, kernel_size=17),
        lambda: BatNonLocalAttn(16, block_size=2),
    ],
)
def test_timm_modules_keep_their_values_without_adaptive_operators(create_module):
    network, x = nn.Sequential(create_module()).eval(), torch.randn(2, 16, 16, 16)
    expected, keys = network(x), network.state_dict().keys()
    replace_adaptive_pooling(network)
    network = copy.deepcopy(network)  # as weight averaging does
    torch.testing.assert_close(network(x), expected)
    torch.testing.assert_close(torch.export.export(network, (x,)).module()(x), expected)
    assert network.state_dict().keys() == keys
    assert list_adaptive_operators(network, x.requires_grad_()) == []


@pytest.mark.parametrize("small_grey", [True, False])
def test_trained_backbone_runs_no_adaptive_operator(backbone_flags, small_grey):
    run_cli(
        f"fit --config resnet {backbone_flags['resnet']} --data MNISTDataModule --data.root {write_idx('digits')} "
        f"--model.small_grey {small_grey} --trainer.max_epochs 1"
    )
    network = load(find_latest_file()).network.requires_grad_()
    assert list_adaptive_operators(network, torch.zeros(2, 12, 12, 1, dtype=torch.uint8)) == []
