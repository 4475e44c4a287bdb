"""The seq2seq_finetune recipe, through the command line."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from encoder_decoders import write_encoder_decoder
from fake_hub import cache_repository, clear_cache
from helpers import (
    REPO_ROOT,
    find_latest_file,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    make_pair_rows,
    read_metric_history,
    run_cli,
    write_csv,
)
from transformers import GPT2Config

import zoo
from zoo.deploy.runtime.model import ExportedModel
from zoo.objectives.generation import compute_rouge


def test_the_docs_example_trains_and_predicts_without_the_hub():
    cache_repository("google-t5/t5-small", write_encoder_decoder("t5"))
    write_csv("pairs.tsv", [{"en": row["digits"], "de": row["words"]} for row in make_pair_rows(40)], delimiter="\t")
    Path("new.txt").write_text("314\n2718\n")
    page = (REPO_ROOT / "docs" / "seq2seq.md").read_text("utf-8")
    fit, predict = (shlex.split(line)[1:] for line in re.findall(r"```sh\n(.*?)```", page, re.S)[0].splitlines())
    assert "google-t5/t5-small" in run_cli(f"{shlex.join(fit)} --trainer.max_epochs 2 --data.max_length 8")
    losses = read_metric_history("val_loss")
    assert len(losses) == 3 and losses[2] < losses[0]
    clear_cache()
    shutil.rmtree("t5")
    run_cli(shlex.join(predict))
    assert len(Path("translations.txt").read_text().splitlines()) == 2
    assert {"bleu", "chrf", "rouge1", "rouge2", "rougeL"} <= get_scores().keys()


def test_the_pretrained_weights_are_kept_if_training_makes_them_worse(seq2seq_finetune_flags):
    flags = (
        "--optimizer SGD --optimizer.lr 0.1 --optimizer.maximize true --trainer.max_steps 2 --trainer.monitor val_loss"
    )
    assert "before the first step" in run_cli(f"fit {seq2seq_finetune_flags} {flags}")
    initial_loss, final_loss = read_metric_history("val_loss")
    assert get_scores(command="validate")["loss"] == pytest.approx(initial_loss) and initial_loss < final_loss


def test_lora_trains_only_adapters_resumes_and_is_merged(seq2seq_finetune_flags):
    flags = f"{seq2seq_finetune_flags} --model.finetune lora --trainer.max_steps 2 --optimizer.lr 0.01"
    run_cli(f"fit {flags}")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_steps 3")
    groups = load_latest_checkpoint()["optimizer_states"][0]["param_groups"]
    assert groups and all(".lora_" in name for group in groups for name in group["param_names"])
    losses = read_metric_history("val_loss")
    assert get_scores("", "last.ckpt", "validate")["loss"] == pytest.approx(losses[-1], rel=1e-4) != losses[0]
    assert not any("lora" in name for name in zoo.load(find_latest_file("last.ckpt")).network.state_dict())


def test_init_from_selects_the_recipe_and_keeps_the_weights(seq2seq_finetune_flags):
    run_cli(f"fit {seq2seq_finetune_flags} --trainer.max_steps 1 --data.val_fraction 0")
    shutil.copy(find_latest_file(), "first.ckpt")
    data = "--data.train pairs.tsv --data.source digits --data.target words --data.val_fraction 0"
    run_cli(f"fit {data} --model.init_from first.ckpt --trainer.max_steps 1 --optimizer.lr 0")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], torch.load("first.ckpt")["state_dict"])


def test_unsuitable_backbones_and_options_are_refused(seq2seq_finetune_flags, encoder_directory):
    GPT2Config().save_pretrained("gpt")
    for flags, expected in [
        ("--model.backbone gpt", "gpt2, which is not a text encoder-decoder"),
        (f"--model.backbone {encoder_directory}", "bert, which is not a text encoder-decoder"),
        ("--model.backbone null", "use the recipe seq2seq"),
        ("--data.source_tokenizer char", "source_tokenizer"),
    ]:
        assert expected in get_cli_error(f"fit {seq2seq_finetune_flags} {flags}")
    data = "--data.train pairs.tsv --data.source digits --data.target words"
    assert "seq2seq_finetune" in get_cli_error(f"fit --config seq2seq {data} --data.prefix spell:")
    assert not Path("runs").exists()


def test_rouge_selects_the_checkpoint_of_a_summarizer(seq2seq_finetune_flags):
    write_csv("t.csv", [{"digits": row["digits"] * 3, "words": row["words"].split()[0]} for row in make_pair_rows(40)])
    output = run_cli(f"fit {seq2seq_finetune_flags} --data.train t.csv --trainer.max_steps 1")
    assert "val_rougeL" in output


def test_rouge_counts_words_in_any_script():
    # 3 of 4 and 5 unigrams, 1 of 3 and 4 bigrams, and a common subsequence of 2.
    assert compute_rouge("Кот сидел, там дом", "там кот сидел на столе") == pytest.approx([600 / 9, 200 / 7, 400 / 9])


@pytest.mark.slow
def test_bart_exports_with_tied_weights_and_a_forced_first_token(seq2seq_finetune_flags):
    write_encoder_decoder("backbone", "bart")
    run_cli(f"fit {seq2seq_finetune_flags} --model.backbone backbone --trainer.max_steps 1 --data.val_fraction 0")
    run_cli("export --ckpt_path best.ckpt --format safetensors --output out")
    Path("new.txt").write_text("314\n\n27182818\n")
    assert list(ExportedModel(Path("out")).predict(Path("new.txt"))) == get_predictions("new.txt")
