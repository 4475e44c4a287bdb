"""TextDataModule: tokenizers, class directories and pretrained embeddings."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_review_rows,
    run_cli,
    write_csv,
)
from safetensors.torch import save_file

import zoo
from zoo.data import TextDataModule
from zoo.preprocessing import TextTarget
from zoo.preprocessing.features.text import END, SPECIAL_TOKEN_COUNT
from zoo.preprocessing.features.tokenizer_training import train_tokenizer


@pytest.mark.parametrize("flags", ["", "--model.cell gru --model.layers 2 --data.tokenizer basic_english"])
def test_model_learns_and_predictions_are_batch_invariant(bilstm_flags, flags):
    held_out = make_review_rows(30, seed=1)
    write_csv("held_out.csv", held_out)
    run_cli(f"fit {bilstm_flags} {flags} --data.test held_out.csv --trainer.max_epochs 15 --optimizer.lr 0.02")
    rows, model = get_predictions("held_out.csv"), zoo.load(find_latest_file())
    is_correct = [row["prediction"] == labeled_row["label"] for row, labeled_row in zip(rows, held_out, strict=True)]
    assert get_scores()["accuracy"] == sum(is_correct) / 30 > 0.9
    assert [model.predict(row["text"])[0] for row in held_out] == [pytest.approx(row, abs=1e-5) for row in rows]
    assert model.predict(pd.DataFrame(held_out)) == model.predict(pd.DataFrame(held_out).text)


def test_recurrent_block_matches_packed_bidirectional_lstm(bilstm_flags):
    run_cli(f"fit {bilstm_flags}")
    network = zoo.load(find_latest_file()).network
    reference = torch.nn.LSTM(16, 8, batch_first=True, bidirectional=True)
    block = network.blocks[0]
    reverse_weights = {f"{name}_reverse": value for name, value in block.reverse_rnn.state_dict().items()}
    reference.load_state_dict(block.forward_rnn.state_dict() | reverse_weights)
    tokens, outputs = torch.tensor([[5, 6, 7, 2], [8, 2, 0, 0]]), []
    block.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    network(tokens)
    packed = torch.nn.utils.rnn.pack_padded_sequence(network.embed(tokens), [4, 2], batch_first=True)
    expected, _ = torch.nn.utils.rnn.pad_packed_sequence(reference(packed)[0], batch_first=True)
    torch.testing.assert_close(outputs[0][tokens > 0], expected[tokens > 0])


def test_text_file_has_one_input_per_line_with_any_extension(bilstm_flags):
    run_cli(f"fit {bilstm_flags} --data.max_length 9")
    texts = ["text", 'a, "b\tc', "", "odd\u2028odd", "<unk> 漢字 " * 30]
    Path("new.de").write_text("\r\n".join(texts) + "\r\n", encoding="utf-8")
    assert get_predictions("new.de") == zoo.load(find_latest_file()).predict(texts)
    assert re.search(r"Cut +\d texts?.* 9 tokens", run_cli("predict --ckpt_path best.ckpt --input new.de"))


def test_class_directories_of_text_files():
    for index, row in enumerate(make_review_rows(60)):
        Path("texts", row["label"]).mkdir(parents=True, exist_ok=True)
        Path("texts", row["label"], f"{index}.txt").write_text(row["text"].replace(" ", "\n"))
    assert "3 classes" in run_cli("fit --config bilstm --data.train texts --trainer.max_epochs 2")
    is_correct = [row["prediction"] == Path(row["path"]).parent.name for row in get_predictions("texts")]
    assert get_scores("--data.test texts")["accuracy"] == sum(is_correct) / 60


def test_tokenizer_fits_only_training_rows_and_truncation_is_logged(caplog):
    frame = pd.DataFrame({"text": [f"unique{n} a b c" for n in range(40)], "label": ["x", "y"] * 20})
    frame.loc[:2, "text"] += " d e"
    data = TextDataModule(train=frame, text="text", target="label", tokenizer="word", max_length=5)
    data.setup("fit")
    unique_words = {word for word in data.data_spec.inputs.tokenizer.get_vocab() if word.startswith("unique")}
    assert unique_words == {f"unique{n}" for n in data.split.get_rows("train")}
    assert len(unique_words) == len(data.datasets["train"]) < 35
    assert re.search("3 texts.* 5 tokens", caplog.text)


def test_batches_group_similar_lengths():
    frame = pd.DataFrame({"text": [f"n{n} " + "a " * (n % 80) for n in range(800)], "label": ["x", "y"] * 400})
    data = TextDataModule(train=frame, text="text", target="label", tokenizer="word", batch_size=16)
    data.setup("fit")
    tokens = [batch.inputs["tokens"] for batch in data.train_dataloader()]
    widths = [batch.size(1) for batch in tokens]
    assert sum((batch > 0).sum() for batch in tokens) > 0.9 * sum(batch.numel() for batch in tokens)
    assert widths != sorted(widths)


def test_basic_english_matches_torchtext():
    expected = ["you", "can", "'", "t", "say", "no", "(", "3", ".", "5", ")", "!", "a-b", "c", ",", "d", "?"]
    text = 'You can\'t say: "No" (3.5)!<br />A-b;c,d?'
    assert train_tokenizer([text], "basic_english", 99, False).encode(text).tokens == expected


def test_subword_tokenizer_round_trips_any_text():
    tokenizer = train_tokenizer(["plain words"] * 3, "subword", 300, False)
    text, original = (TextTarget("t", "subword", tokenizer.to_str(), 99), "Ünseen, 漢字 <pad> </s> (x)!")
    ids = text.tokenize([original]).arrays["tokens"].values
    assert ids[-1] == END and ids[:-1].min() >= SPECIAL_TOKEN_COUNT and text.decode(ids[None]) == [original]


def get_initial_embeddings(command):
    """Train with a learning rate of 0, and return the embedding of each word."""
    run_cli(f"{command} --optimizer.lr 0")
    vocabulary = zoo.load(find_latest_file()).data_spec.inputs.tokenizer.get_vocab()
    weight = load_latest_checkpoint()["state_dict"]["network.embed.weight"]
    return {word: weight[token_id + SPECIAL_TOKEN_COUNT] for word, token_id in vocabulary.items()}


@pytest.mark.parametrize("header", ["", "4 3\n"])
def test_vectors_from_a_glove_or_word2vec_file(bilstm_flags, header):
    Path("vectors.txt").write_text(f"{header}Film 1 0 0\nunused 9 9 9\nbook 1 0 0\nvery -2 0 0 \n")
    embeddings = get_initial_embeddings(f"fit {bilstm_flags} --data.embeddings vectors.txt")
    assert embeddings["film"].equal(embeddings["book"]) and embeddings["very"].allclose(-2 * embeddings["book"])
    Path("vectors.txt").write_text("film 1 0 0\nbook 1 x 0\n")
    assert "vectors.txt, line 2" in get_cli_error(f"fit {bilstm_flags} --data.embeddings vectors.txt")
    Path("vectors.txt").unlink()
    assert get_scores()["samples"] == 12


def test_vectors_from_a_model_directory(bilstm_flags):
    Path("model").mkdir()
    tokenizer = train_tokenizer(["film book"], "word", 9, True)
    tokenizer.enable_padding(length=50)
    tokenizer.save("model/tokenizer.json")
    matrix = torch.tensor([[0.0, 0], [1, 2], [-1, -2]])
    save_file({"bert.embeddings.word_embeddings.weight": matrix}, "model/model.safetensors")
    embeddings = get_initial_embeddings(f"fit {bilstm_flags} --data.embeddings model")
    np.testing.assert_allclose(embeddings["book"] / embeddings["book"][0], [1, 2], rtol=1e-5)
    assert embeddings["film"].allclose(-embeddings["book"])
    assert zoo.load(find_latest_file()).data_spec.inputs.tokenize(["film"]).lengths == [2]


def test_list_cells_are_a_multi_label_target(bilstm_flags):
    frame = pd.DataFrame(make_review_rows())
    frame["label"] = [[label, "long"][: 1 + (len(text) > 30)] if label != "odd" else [] for text, label in frame.values]
    frame.to_json("reviews.jsonl", orient="records", lines=True)
    assert "any of 3 labels" in run_cli(f"fit {bilstm_flags} --data.train reviews.jsonl")
    assert 0 <= get_scores()["micro_f1"] <= 1


@pytest.mark.slow
def test_recipe_runs_on_the_built_in_sample():
    assert "8 classes" in run_cli("fit --config bilstm --trainer.max_steps 2")


def test_sample_column_names_do_not_apply_to_other_data(bilstm_flags):
    message = get_cli_error("fit --config bilstm --data.train reviews.csv")
    assert "--data.text" in message and "--data.target" in message


def test_incompatible_model_is_rejected():
    assert re.search("Seq2Seq.*TextDataModule", get_cli_error("fit --config bilstm --model Seq2Seq"))


def test_predict_can_read_another_column(bilstm_flags):
    run_cli(f"fit {bilstm_flags}")
    write_csv("new.csv", [{"text": "odd", "body": row["text"]} for row in make_review_rows()])
    assert get_predictions("new.csv", "--data.text body") == get_predictions("reviews.csv")
