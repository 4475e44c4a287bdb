"""Dropout, normalization, embedding initialization and the input layers for tables."""

import numpy as np
import pytest
import torch
from helpers import find_latest_file, load_latest_checkpoint, run_cli, write_csv
from sklearn.decomposition import PCA

import zoo
from zoo.batching import EncodedDataset
from zoo.models.initialization.token_embeddings import compute_lsa_embeddings
from zoo.models.layers import Dropout, Normalise
from zoo.networks.tabular import column_layers
from zoo.networks.tabular.column_layers import FrequentValueFlags
from zoo.networks.tabular.inputs import TabularInputEncoder
from zoo.networks.tabular.members import MEMBER_CONFIGS, MemberGroup
from zoo.preprocessing import Columns, RaggedArray


@pytest.mark.parametrize("p", [0.01, 0.2, 0.5, 0.9])
def test_dropout_zeroes_fraction_p_and_preserves_the_mean(p):
    torch.manual_seed(0)
    values = torch.ones(50_001, 7, requires_grad=True)
    output = Dropout(p)(values)
    output.sum().backward()
    assert (output == 0).float().mean(0).tolist() == pytest.approx([p] * 7, abs=0.01)
    assert output.max().item() == pytest.approx(1 / (1 - p))
    assert values.grad.equal(output)
    assert Dropout(p).eval()(values).equal(values)


@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_are_normalized_per_channel(channels):
    pixels = torch.randint(256, (2, 5, 4, channels), dtype=torch.uint8)
    mean, std = torch.tensor([0.1, 0.5, 0.7]), torch.tensor([0.2, 0.3, 0.4])
    expected = ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)
    torch.testing.assert_close(Normalise(mean.tolist(), std.tolist())(pixels), expected)


def test_lsa_embeddings_cluster_tokens_by_topic():
    rng = np.random.default_rng(0)
    topics = rng.integers(2, size=(300, 1))
    tokens = 3 + 20 * topics + rng.integers(20, size=(300, 8))
    lengths = np.full(300, 8)
    dataset = EncodedDataset(
        {"tokens": RaggedArray.from_lengths(tokens.ravel(), lengths)}, None, np.arange(300), lengths
    )
    vectors = compute_lsa_embeddings(dataset, 50, 4)
    clusters = PCA(1).fit_transform(vectors[3:43])[:, 0] > 0
    assert clusters.tolist() == [clusters[0]] * 20 + [not clusters[0]] * 20
    assert not vectors[43:].any() and not vectors[:3].any()  # unseen and reserved tokens
    assert compute_lsa_embeddings(dataset, 50, 128) is None


def test_frequent_values_are_flagged_per_column():
    layer = FrequentValueFlags(Columns({}, {}, [], common_values=[[0.0, 2.5], [], [2.5]]))
    numbers = torch.tensor([[2.5, 0.0, 0.0], [torch.nan, 2.5, 2.5]])
    assert (layer(numbers) / layer.SCALE).tolist() == [[0, 1, 0], [0, 0, 1]]
    assert numbers[0].tolist() == [2.5, 0, 0]


def test_ratio_features_lower_the_error_and_stay_finite_on_extreme_values():
    rng = np.random.default_rng(0)
    homes, rooms_per_home = np.exp(rng.normal(6, 1.5, 1500)), rng.uniform(4, 6, 1500)
    rows = [
        {"homes": h, "rooms": h * r, "duplicate": h, "debt": -h, "rare": n == 0, "huge": 1e25 + n * 1e18, "y": r}
        for n, (h, r) in enumerate(zip(homes, rooms_per_home, strict=True))
    ]  # fmt: skip
    write_csv("blocks.csv", rows)
    errors = {}
    for ratios in ("false", "true"):
        run_cli(f"fit --config tabular --data.train blocks.csv --data.target y --model.ratios {ratios} --model.hidden [16] --model.members 4 --trainer.max_epochs 8 --trainer.precision 32")  # fmt: skip
        errors[ratios] = load_latest_checkpoint()["callbacks"]["RunCheckpoints"]["best"]["rmse"]
    assert errors["true"] < 0.7 * errors["false"]
    extreme_rows = [rows[0] | {"homes": value, "debt": value} for value in (None, -1e20, 0, 1e20)]
    assert np.isfinite([row["prediction"] for row in zoo.load(find_latest_file()).predict(extreme_rows)]).all()


@pytest.mark.parametrize("seed", range(3))
def test_flag_lookup_equals_the_dense_product(seed, monkeypatch):
    monkeypatch.setattr(column_layers, "MIN_FLAGS_FOR_LOOKUP", 1)
    rng = np.random.default_rng(seed)
    values = [rng.permutation(9)[:count].astype(float).tolist() for count in (5, 0, 9, 1)]
    layer = FrequentValueFlags(Columns({}, {}, [], common_values=values))
    numbers = torch.tensor(rng.choice([*range(-1, 11), 0.5, np.nan], (50, 4))).float()
    weight = torch.tensor(rng.normal(size=(3, 15))).float()
    torch.testing.assert_close(layer.eval().apply_weight(numbers, weight), layer(numbers) @ weight.T)


@pytest.mark.parametrize(("max_dropout", "strength"), [(0.25, 1), (0.5, 0.3), (0.5, 0), (1, 1)])
def test_member_dropout_strength_matches_the_dropout_layer(max_dropout, strength):
    encoder = TabularInputEncoder(Columns({}, {}, [], edges=[[-1.0, 0.0, 1.0]]), ratios=False)
    group = MemberGroup(encoder, MEMBER_CONFIGS[1], 2, [64], None, max_dropout, 0)
    features = encoder(torch.randn(50, 1), torch.empty(50, 0, dtype=torch.long))
    group.set_dropout_strength(strength)
    activations = group.eval()(features).hidden
    torch.manual_seed(0)
    expected = activations * Dropout(max_dropout * strength)(torch.ones(50, 64))
    torch.manual_seed(0)
    assert group.train()(features).hidden.equal(expected)
