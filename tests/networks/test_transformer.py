"""The encoder-decoder transformer: cached decoding, beam search and the seq2seq recipe."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sacrebleu
import torch
from helpers import find_latest_file, get_cli_error, get_predictions, get_scores, make_pair_rows, run_cli
from torch.distributions import kl_divergence

import zoo
from zoo.networks.transformer import Transformer
from zoo.objectives import LossOptions
from zoo.objectives.generation import GenerationObjective
from zoo.preprocessing.features.text import END, PAD
from zoo.preprocessing.targets.beam_search import beam_search

SOURCES = torch.tensor([[3, 4, 5, 4, END], [5, END, PAD, PAD, PAD], [4, 4, END, PAD, PAD]])


def build_transformer(seed, vocabulary_size=6):
    torch.manual_seed(seed)
    source = SimpleNamespace(vocabulary_size=9, tokenizer_json="source")
    target = SimpleNamespace(vocabulary_size=vocabulary_size, tokenizer_json="target")
    model = Transformer(source, target, width=16, encoder_layers=1, decoder_layers=2, heads=2, mlp_ratio=2, dropout=0)
    for weight in model.parameters():  # large enough that outputs differ and end at different steps
        torch.nn.init.normal_(weight, std=0.5)
    return model.eval().requires_grad_(False)


def run_search(model, sources, max_lengths, beam_size):
    actual = model(sources, search=lambda decoder: beam_search(decoder, np.array(max_lengths), beam_size))
    return [row[row != PAD].tolist() for row in actual]


def compute_log_probabilities(model, source, output):
    """Return the log-probabilities at each position, by teacher forcing without a cache."""
    return model(source[source != PAD][None], torch.tensor([output])).log_softmax(1)


@pytest.mark.parametrize("seed", range(8))
def test_beam_size_one_equals_uncached_greedy_search(seed):
    model, max_lengths = build_transformer(seed), [9, 4, 7]
    for source, max_length, actual in zip(
        SOURCES, max_lengths, run_search(model, SOURCES, max_lengths, 1), strict=True
    ):
        output = []
        while len(output) < max_length and END not in output:
            output.append(END + compute_log_probabilities(model, source, [*output, END])[-1, END:].argmax().item())
        assert actual == output


@pytest.mark.parametrize("seed", range(4))
def test_large_beam_equals_exhaustive_search(seed):
    model = build_transformer(seed, vocabulary_size=5)
    terminated = [[*words, END] for count in range(3) for words in itertools.product([3, 4], repeat=count)]
    outputs = terminated + [list(words) for words in itertools.product([3, 4], repeat=3)]
    for source, actual in zip(SOURCES, run_search(model, SOURCES, [3] * 3, 20), strict=True):
        assert actual == max(
            outputs,
            key=lambda output: compute_log_probabilities(model, source, output)[range(len(output)), output].mean(),
        )


@pytest.mark.parametrize("seed", range(8))
def test_beam_search_is_independent_of_the_batch(seed):
    model, max_lengths = build_transformer(seed), [12, 3, 7]
    unbatched = [
        run_search(model, row[row != PAD][None], [max_length], 3)[0]
        for row, max_length in zip(SOURCES, max_lengths, strict=True)
    ]
    assert run_search(model, SOURCES, max_lengths, 3) == unbatched


def write_parallel_files(stem, rows):
    Path(f"{stem}.num").write_text("".join(" ".join(row["digits"]) + "\n" for row in rows))
    Path(f"{stem}.en").write_text("".join(f"So: {row['words']}.\n" for row in rows))


@pytest.mark.slow
def test_scores_equal_sacrebleu_on_the_predictions(seq2seq_flags):
    write_parallel_files("train", make_pair_rows(400))
    write_parallel_files("test", make_pair_rows(40, seed=1))
    data = "--data.train train --data.test test --data.source num --data.target en"
    tokenizers = "--data.source_tokenizer subword --data.target_tokenizer subword"
    run_cli(
        f"fit {seq2seq_flags} {data} {tokenizers} --trainer.max_epochs 8 --optimizer.lr 0.01 --trainer.check_val_every_n_epoch 8"
    )
    references = Path("test.en").read_text().splitlines()
    for flags in ("", "--beam_size 1"):
        outputs = [row["prediction"] for row in get_predictions("test.num", flags)]
        scores = get_scores(flags)
        assert scores["bleu"] == sacrebleu.corpus_bleu(outputs, [references]).score > 10
        assert scores["chrf"] == sacrebleu.corpus_chrf(outputs, [references]).score
        assert scores["exact_match"] == np.mean(np.array(outputs) == references)
    assert "tok:13a" in scores["bleu_signature"] and outputs[0].startswith("So: ")
    run_cli("predict --ckpt_path best.ckpt --input test.num --output out.txt --beam_size 1")
    assert Path("out.txt").read_text().splitlines() == outputs
    assert zoo.load(find_latest_file()).network.source_embed is None  # tied with the target embedding and the head


def test_character_and_word_tokenizers_are_inferred():
    output = run_cli("fit --config seq2seq --model.width 16 --trainer.max_steps 1 --trainer.limit_val_batches 1")
    assert "char tokens" in output and "word tokens" in output
    (row,) = zoo.load(find_latest_file()).predict("zoo")
    assert all(symbol.isupper() or symbol == "<unk>" for symbol in row["prediction"].split())


def test_parallel_files_of_different_lengths_are_rejected(seq2seq_flags):
    write_parallel_files("train", make_pair_rows(50))
    Path("train.en").write_text("one line\n")
    message = get_cli_error(f"fit {seq2seq_flags} --data.train train --data.source num --data.target en")
    assert all(text in message for text in ("train.num", "50", "train.en"))


def test_auto_dropout_follows_the_number_of_epochs(seq2seq_flags):
    data = zoo.data.Seq2SeqDataModule("digits", "words", train="pairs.tsv", val_fraction=0)
    for epoch_count, expected in ((2, 0), (8, 0.12)):
        model = zoo.models.Seq2Seq(width=8, encoder_layers=1, decoder_layers=1, dropout="auto", consistency_weight=1)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        zoo.training.Trainer(max_epochs=epoch_count, limit_train_batches=1, **options).fit(model, data)
        assert {layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)} == {expected}


def test_consistency_loss_is_the_symmetric_kl_divergence():
    objective = GenerationObjective(SimpleNamespace(vocabulary_size=6, style="word"), LossOptions())
    targets = torch.cat([SOURCES, SOURCES])
    logits = torch.randn(int(targets.count_nonzero()), 6, generator=torch.Generator().manual_seed(0))
    first, second = (torch.distributions.Categorical(logits=half) for half in logits.chunk(2))
    expected = (kl_divergence(first, second) + kl_divergence(second, first)).mean()
    torch.testing.assert_close(objective.compute_disagreement(logits, targets), expected)
