"""Pretrained encoder-decoders, against transformers' own outputs on tiny random models."""

import shutil
import warnings

import numpy as np
import pytest
import torch
from encoder_decoders import FAMILIES, write_encoder_decoder
from helpers import make_pair_rows, write_csv
from transformers import AutoModelForSeq2SeqLM, MarianTokenizer, PreTrainedTokenizerFast

from zoo.data import Seq2SeqDataModule
from zoo.data.sources.encoder_decoders import list_task_prefixes
from zoo.inference import TrainedModel
from zoo.models import PretrainedSeq2Seq
from zoo.networks.pretrained.encoder_decoder import EncoderDecoder

ROWS = make_pair_rows(6, seed=1)
SOURCES, TARGETS = ([row[column] for row in ROWS] for column in ("digits", "words"))
SPACES = str.maketrans("▁Ġ", "  ")
PREFIXES = {"t5": "spell: ", "flan-t5": "count: ", "bart": "", "marian": ">>deu<< "}


def build_model(directory, rows=None, **data_options):
    """Return the `TrainedModel` that training on `rows` would start from."""
    data = Seq2SeqDataModule("digits", "words", train=write_csv("t.csv", rows or make_pair_rows(40)), **data_options)
    model = PretrainedSeq2Seq(str(directory))
    data.prepare_stage("fit", model)
    model.build_from_data(data)
    return model.eval().to_trained_model()


def rebuild_network(model):
    """Return a copy of `model` whose network is built from the stored config, as a checkpoint's is."""
    network = EncoderDecoder(model.data_spec.inputs, model.data_spec.target, False)
    network.load_state_dict(model.network.state_dict())
    return TrainedModel(model.name, model.data_spec, network.eval(), model.objective)


def load_reference(directory):
    if (directory / "source.spm").exists():
        with warnings.catch_warnings(action="ignore"):  # it recommends sacremoses
            tokenizer = MarianTokenizer.from_pretrained(directory)
    else:
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json"), pad_token="<pad>")
    return AutoModelForSeq2SeqLM.from_pretrained(directory).eval(), tokenizer


def tokenize(text, strings):
    return torch.from_numpy(text.tokenize(strings).arrays["tokens"][np.arange(len(strings))])


def compute_reference_loss(reference, tokenizer, sources, targets):
    """Return transformers' mean loss over the target tokens, without that of a forced start token."""
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt", return_token_type_ids=False)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    start = int(reference.generation_config.forced_bos_token_id is not None)
    logits, labels = reference(**batch).logits[:, start:], batch["labels"][:, start:]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()).item()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_loss_and_beam_search_equal_transformers(family):
    directory = write_encoder_decoder("backbone", family)
    reference, tokenizer = load_reference(directory)
    model = build_model(directory, prefix=PREFIXES[family])
    shutil.rmtree(directory)
    model = rebuild_network(model)
    spec, prompts = model.data_spec, [PREFIXES[family] + source for source in SOURCES]

    source_tokens = tokenize(spec.inputs, SOURCES)
    outputs = model.objective.evaluate_batch(model.network, [source_tokens], tokenize(spec.target, TARGETS))
    expected_loss = compute_reference_loss(reference, tokenizer, prompts, TARGETS)
    assert outputs["loss"].sum() / outputs["tokens"].sum() == pytest.approx(expected_loss, rel=1e-5)

    max_lengths = spec.target.compute_max_lengths(source_tokens.numpy()) + len(spec.target.prompt_ids) - 1
    for beam_size in (1, 4):
        expected = []
        for prompt, max_length in zip(prompts, max_lengths.tolist(), strict=True):
            input_ids = tokenizer(prompt, return_tensors="pt").input_ids
            (ids,) = reference.generate(input_ids, num_beams=beam_size, max_new_tokens=max_length)
            tokens = tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True)
            text = "".join(token for token in tokens if token and token not in ("<s>", "</s>", "<unk>", "<pad>"))
            expected.append(" ".join(text.replace(">>deu<<", "").replace(">>eng<<", "").translate(SPACES).split()))
        assert [row["prediction"] for row in model.predict(SOURCES, beam_size=beam_size)] == expected
        assert any(expected)


@pytest.mark.parametrize("family", ["t5", "marian"])
@torch.no_grad()
def test_the_prefix_with_the_lowest_loss_is_selected(family):
    directory = write_encoder_decoder("backbone", family)
    reference, tokenizer = load_reference(directory)
    candidates = ["", "spell: ", "count: "] if family == "t5" else ["", ">>eng<< ", ">>deu<< "]
    losses = {
        prefix.strip(): compute_reference_loss(reference, tokenizer, [prefix + text for text in SOURCES], TARGETS)
        for prefix in candidates
    }
    model = build_model(directory, ROWS, val_fraction=0, test_fraction=0)
    assert model.data_spec.inputs.prefix == min(losses, key=losses.get)
    assert sorted(list_task_prefixes(model.data_spec.inputs)) == sorted(losses)


@pytest.mark.parametrize("family", ["t5", "flan-t5", "marian"])
def test_characters_that_the_tokenizer_lacks_get_trainable_tokens(family):
    directory = write_encoder_decoder("backbone", family)
    rows = [row | {"words": f"{{{row['words']}}}"} for row in make_pair_rows(40)]
    model = rebuild_network(build_model(directory, rows))
    target, network = model.data_spec.target, model.network
    texts = ["{one two}", "one{} two"]
    assert target.decode(tokenize(target, texts).numpy()).tolist() == texts

    pretrained_head = load_reference(directory)[0].lm_head.weight
    assert torch.equal(network.head.weight[:-2], pretrained_head)
    inputs = [tokenize(model.data_spec.inputs, SOURCES[:2])]
    model.objective.compute_loss(network, inputs, tokenize(target, texts)).backward()
    assert network.head.weight.grad[-2:].abs().sum(1).all()


@torch.no_grad()
def test_t5_does_not_overflow_under_float16_autocast():
    model = build_model(write_encoder_decoder("backbone"), prefix="")
    model.network.backbone.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(1e6)
    tokens = tokenize(model.data_spec.inputs, SOURCES), tokenize(model.data_spec.target, TARGETS)
    expected = model.network(*tokens)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(model.network(*tokens), expected)
