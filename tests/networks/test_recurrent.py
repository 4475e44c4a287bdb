"""The recurrent classifier and its bag-of-words component."""

import numpy as np
import pandas as pd
import pytest
import torch
from cluster import run_distributed
from helpers import find_latest_file, get_scores, make_review_rows, read_metric_history, run_cli, write_csv
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from torch import nn

import zoo
from zoo.data import builtin
from zoo.models.initialization import bag_of_words
from zoo.networks.recurrent import BidirectionalLayer


def test_bag_of_words_matches_logistic_regression_on_tf_idf(bilstm_flags, monkeypatch):
    monkeypatch.setattr(bag_of_words, "MAX_SOLVER_ITERATIONS", 300)
    monkeypatch.setattr(bag_of_words, "L2_PENALTY", 0.5)
    rows = make_review_rows(60)
    write_csv("reviews.csv", rows)
    run_cli(f"fit {bilstm_flags} --data.test_fraction 0 --model.label_smoothing 0")
    model = zoo.load(find_latest_file())
    bag, encoded = model.network.bag, model.data_spec.inputs.tokenize([row["text"] for row in rows])
    tokens = torch.from_numpy(encoded.arrays["tokens"][np.arange(60)])
    terms = bag.extract_terms(tokens).tolist()
    vectors = TfidfVectorizer(analyzer=lambda term_ids: filter(None, term_ids)).fit_transform(terms)
    reference = LogisticRegression(tol=1e-8).fit(vectors, [row["label"] for row in rows])
    np.testing.assert_allclose(bag(tokens).softmax(1), reference.predict_proba(vectors), atol=5e-3)


@pytest.mark.slow
def test_recipe_matches_a_tf_idf_baseline_on_little_data():
    frame = pd.read_csv(builtin.SAMPLE_DIRECTORY / "wordnet.tsv.gz", sep="\t").sample(1300, random_state=5)
    train, test = frame[:300], frame[300:]
    baseline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC())
    baseline_accuracy = baseline.fit(train.definition, train.category).score(test.definition, test.category)
    run = zoo.fit("bilstm", train=train, test=test, text="definition", target="category")
    assert run.test()["accuracy"] > baseline_accuracy - 0.01


@pytest.mark.slow
def test_rnn_dominates_when_only_word_order_is_informative():
    rng = np.random.default_rng(0)
    texts = [rng.permutation([*"ab", *rng.choice([*"cdefgh"], 8)]).tolist() for _ in range(1500)]
    rows = [{"text": " ".join(text), "y": text.index("a") < text.index("b")} for text in texts]
    settings = {"model.hidden": 16, "model.embedding_size": 16, "model.word_dropout": 0}
    run = zoo.fit("bilstm", train=pd.DataFrame(rows), text="text", target="y", settings=settings)
    assert run.test()["accuracy"] > 0.97 and zoo.load(run).network.bag.blend_weight < 0.5


@pytest.mark.slow
def test_sharded_rnn_layers_use_their_updated_weights(bilstm_flags):
    fit = f"fit {bilstm_flags} --trainer.strategy fsdp --trainer.precision 32 --optimizer.lr 0.05"
    run_distributed(2, f"{fit} --trainer.callbacks+=training.callbacks.RNNWeightReallocator")
    single_process = get_scores(checkpoint="last.ckpt", command="validate")
    assert single_process["loss"] == pytest.approx(read_metric_history("val_loss")[-1], rel=1e-4)


@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(("dtype", "expect_autocast"), [(torch.bfloat16, False), (torch.float16, True)])
def test_cudnn_autocasts_only_with_float16(rnn_class, dtype, expect_autocast, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    monkeypatch.setattr(rnn_class, "flatten_parameters", lambda _: None)
    block, autocast_states = BidirectionalLayer(rnn_class, 4, 4), []
    for layer in block.children():
        layer.register_forward_hook(lambda *_: autocast_states.append(torch.is_autocast_enabled("cuda")))
    with torch.autocast("cuda", dtype):
        block(torch.randn(2, 3, 4), torch.arange(6))
        assert autocast_states == [expect_autocast] * 2 and torch.is_autocast_enabled("cuda")
