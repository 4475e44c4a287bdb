import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cluster import find_free_port, run_distributed
from helpers import (
    REPO_ROOT,
    get_cli_error,
    get_predictions,
    get_scores,
    load_latest_checkpoint,
    read_metric_history,
    run_cli,
    run_cli_subprocess,
    write_images,
)

from zoo.artifacts.run_directories import find_checkpoint, track_run

STRATEGIES = ["ddp", "fsdp"]
RECORD_RANK_STATE = "--trainer.callbacks+=training.callbacks.RankStateRecorder"
PYTHONPATH = os.pathsep.join([str(REPO_ROOT), str(REPO_ROOT / "tests")])
PLAIN_SGD = "--trainer.precision 32 --optimizer SGD --optimizer.lr 0.05 --optimizer.momentum 0.9"


def load_rank_states():
    return [torch.load(f"rank_state{rank}.pt") for rank in range(2)]


# Other tests train vit and tiny_cnn with both strategies, and mlp, seq2seq and vit_finetune with ddp.
# multimodal contains the text encoder of text_finetune.
@pytest.mark.parametrize(
    ("model_flags", "strategy"),
    [(name, "ddp") for name in ("resnet", "tabular", "bilstm", "text_finetune")]
    + [(name, "fsdp") for name in ("mlp", "resnet", "vit_finetune", "tabular", "bilstm", "seq2seq", "multimodal")]
    + [("seq2seq_finetune", "fsdp")],
    indirect=["model_flags"],
)
@pytest.mark.slow
def test_model_trains_distributed_and_loads_in_one_process(model_flags, strategy):
    flags = "--trainer.gradient_clip_val 0.5 --trainer.accumulate_grad_batches 2 --model.activation_checkpointing true"
    mode = "lora" if "--config vit_finetune" in model_flags or "pairs" in model_flags else "gradual"
    flags += f" --model.finetune {mode}" if "backbone" in model_flags else ""
    flags += " --model.freeze_batchnorm false" if ".weights" in model_flags else ""
    output = run_distributed(
        2, f"fit {model_flags} {flags} {RECORD_RANK_STATE} --trainer.strategy {strategy} --trainer.precision bf16-mixed"
    )
    assert f"2 × CPU, {strategy}" in output
    first, second = load_rank_states()
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    state_dict = load_latest_checkpoint()["state_dict"]
    assert all(weight.equal(state_dict[name]) for name, weight in first["weights"].items())
    scores = get_scores("--trainer.precision bf16-mixed", "last.ckpt", "validate")
    assert scores["loss"] == pytest.approx(read_metric_history("val_loss")[-1], rel=0.05)
    assert len(list(Path("runs").glob("*/*"))) == 1


@pytest.mark.parametrize("model_flags", ["vit", "seq2seq"], indirect=True)
@pytest.mark.slow
def test_single_process_ddp_and_fsdp_give_the_same_weights(model_flags):
    fit = f"fit {model_flags} {PLAIN_SGD} --trainer.max_epochs null --trainer.max_steps 20 --trainer.gradient_clip_val 1 --data.val_fraction 0"
    fit += " --data.augment none" if "photos" in fit else ""
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    for strategy in STRATEGIES:
        run_distributed(2, f"{fit} --trainer.strategy {strategy}")
        assert load_latest_checkpoint()["global_step"] == 20
        torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_signal_to_one_rank_stops_all_and_resumes_bit_identical(image_flags, strategy):
    flags = f"--trainer.strategy {strategy} --trainer.callbacks+=training.callbacks.SignalSender"
    fit = f"fit --config vit --model.depth 1 {image_flags} --data.batch_size 7 --trainer.max_epochs 2 --model.dropout 0.2 --data.augment crop_flip {flags}"
    run_distributed(2, fit)
    expected = load_latest_checkpoint()["state_dict"]
    Path("signal.json").write_text(json.dumps([5, 1, "SIGTERM"]))
    assert "after step 6" in run_distributed(2, fit, exit_code=143)
    Path("signal.json").unlink()
    run_distributed(2, f"fit --ckpt_path last.ckpt {flags}")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=0)


@pytest.mark.slow
def test_optimizer_state_is_restored_across_strategies(image_flags):
    fit = f"fit --config vit --model.depth 1 {image_flags} --data.augment none --data.batch_size 7 {PLAIN_SGD} --lr_scheduler StepLR --lr_scheduler.step_size 1"
    run_cli(f"{fit} --trainer.max_epochs 4")
    expected = load_latest_checkpoint()["state_dict"]
    run_cli(f"{fit} --trainer.max_epochs 1")
    run_distributed(2, "fit --ckpt_path last.ckpt --trainer.max_epochs 2 --trainer.strategy fsdp")
    run_cli("fit --ckpt_path last.ckpt --trainer.max_epochs 3 --trainer.strategy auto")
    run_distributed(2, "fit --ckpt_path last.ckpt --trainer.max_epochs 4 --trainer.strategy ddp")
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("world_size", "strategy"), [(2, "ddp"), (3, "fsdp")])
@pytest.mark.slow
def test_every_sample_is_scored_once_for_any_world_size(image_flags, world_size, strategy):
    run_cli(f"fit --config tiny_cnn {image_flags} --trainer.max_epochs 1")
    write_images("many", 13, ["red"], seed=1)
    write_images("many", 12, ["blue"], seed=2)
    write_images("one", 1, ["green"])
    for directory, sample_count in (("many", 25), ("one", 1)):
        flags = f"--data.test {directory} --data.batch_size 4"
        expected = get_scores(flags)
        run_distributed(
            world_size, f"test --ckpt_path best.ckpt {flags} --output scores_distributed --trainer.strategy {strategy}"
        )
        scores_distributed = json.loads(Path("scores_distributed/metrics.json").read_text())
        assert scores_distributed == pytest.approx(expected, abs=1e-6) and scores_distributed["samples"] == sample_count


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_predict_keeps_input_order_when_ranks_decode_different_lengths(seq2seq_flags, strategy):
    run_cli(f"fit {seq2seq_flags} --trainer.max_epochs 3 --optimizer.lr 0.01 --trainer.check_val_every_n_epoch 3")
    Path("new.txt").write_text("".join(f"{7**power}\n" for power in (5, 0, 9, 2, 7, 1, 3)))
    run_distributed(
        2,
        f"predict --ckpt_path best.ckpt --input new.txt --output all.txt --data.batch_size 3 --trainer.strategy {strategy}",
    )
    assert Path("all.txt").read_text().splitlines() == [row["prediction"] for row in get_predictions("new.txt")]


@pytest.mark.slow
def test_each_fsdp_rank_holds_half_of_the_state(image_flags):
    run_distributed(
        2, f"fit --config vit {image_flags} --trainer.max_epochs 1 --trainer.strategy fsdp {RECORD_RANK_STATE}"
    )
    weight_size = sum(weight.numel() for weight in load_rank_states()[0]["weights"].values())
    state_size = sum(
        t.numel() for state in load_latest_checkpoint()["optimizer_states"][0]["state"].values() for t in state.values()
    )
    for rank_state in load_rank_states():
        assert rank_state["weight_size"] / weight_size == pytest.approx(0.5, abs=0.01)
        assert rank_state["state_size"] / state_size == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_compiled_networks_keep_their_keys_and_weights(image_flags, strategy):
    fit = f"fit --config vit --model.depth 1 {image_flags} --data.augment none --data.batch_size 14 {PLAIN_SGD} --trainer.max_epochs 1"
    run_cli(fit)
    expected = load_latest_checkpoint()["state_dict"]
    run_distributed(
        2,
        f"{fit} --trainer.strategy {strategy} --model.compile true --trainer.callbacks+=training.callbacks.EagerCompileBackend",
    )
    torch.testing.assert_close(load_latest_checkpoint()["state_dict"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--trainer.strategy fsdp --trainer.precision 16-mixed", "--trainer.precision"),
        ("--trainer.strategy fsdp --trainer.callbacks+=WeightAveraging", "WeightAveraging"),
        ("--trainer.strategy ddp_spawn", "ddp_spawn"),
        ("--trainer.sync_batchnorm true --trainer.accelerator cpu", "--trainer.sync_batchnorm"),
    ],
)
def test_unsupported_options_are_rejected_before_training(flags, expected):
    assert expected in get_cli_error(f"fit --config vit {flags}")


@pytest.mark.slow
def test_self_launched_processes_stop_together(image_flags):
    Path("signal.json").write_text(json.dumps([1, 0, "SIGTERM"]))
    fit = f"fit --config vit {image_flags} --trainer.strategy=fsdp --trainer.devices=2 --trainer.accelerator cpu"
    result = run_cli_subprocess(
        f"{fit} --trainer.callbacks+=training.callbacks.SignalSender", env=os.environ | {"PYTHONPATH": PYTHONPATH}
    )
    assert (result.returncode, result.stderr) == (143, "") and result.stdout.count("Resume") == 1
    assert "1 × CPU" in run_cli("test --ckpt_path last.ckpt")


@pytest.mark.parametrize("killed_rank", [0, 1])
@pytest.mark.slow
def test_other_ranks_exit_when_one_is_killed(image_flags, killed_rank):
    Path("signal.json").write_text(json.dumps([1, killed_rank, "SIGKILL"]))
    fit = f"fit --config mlp {image_flags} --trainer.devices 2 --trainer.accelerator cpu {RECORD_RANK_STATE}"
    # This returns only after every rank has closed its pipes.
    result = run_cli_subprocess(
        f"{fit} --trainer.callbacks+=training.callbacks.SignalSender", env=os.environ | {"PYTHONPATH": PYTHONPATH}
    )
    assert result.returncode != 0 and Path("signal.txt").exists() and not Path("rank_state0.pt").exists()


@pytest.mark.slow
def test_two_torchrun_nodes_on_loopback(image_flags):
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {find_free_port()}"
    fit = f"-m zoo fit --config vit {image_flags} --trainer.max_epochs 1 --trainer.strategy fsdp --trainer.accelerator cpu"
    commands = [[sys.executable, *f"{torchrun} --node_rank {node} {fit}".split()] for node in range(2)]
    nodes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and "2 × CPU, fsdp" in outputs[0]
    assert len(list(Path("runs").glob("*/*"))) == len(list(Path("cache").rglob("pixels.npy"))) == 1
    assert get_scores()["samples"] == 4


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.slow
def test_head_on_cached_features_matches_a_single_process(image_flags, backbone_flags, strategy):
    fit = f"fit --config vit_finetune {backbone_flags['vit_finetune']} {image_flags} {PLAIN_SGD} --optimizer.lr 1e-5 --trainer.max_epochs 2"
    run_cli(fit)
    expected = get_predictions("photos", checkpoint="last.ckpt")
    run_distributed(2, f"{fit} --trainer.strategy {strategy}")
    predictions = get_predictions("photos", checkpoint="last.ckpt")
    assert [row["confidence"] for row in predictions] == pytest.approx(
        [row["confidence"] for row in expected], abs=0.01
    )


def test_other_ranks_find_the_run_that_rank_zero_resumed(tabular_flags, monkeypatch):
    for _ in range(2):
        run_cli(f"fit {tabular_flags} --data.target price --trainer.max_epochs 1")
    with track_run(run := Path("runs/tabular/version_1").absolute()):
        assert "version_1" in get_cli_error("fit --ckpt_path last.ckpt")
        monkeypatch.setenv("LOCAL_RANK", "1")
        assert find_checkpoint("last.ckpt", None) == run / "checkpoints" / "last.ckpt"
