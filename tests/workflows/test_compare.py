"""`zoo compare` scores every checkpoint on the same samples, as `zoo test` would."""

import re
import shutil

import pytest
from helpers import find_latest_file, get_cli_error, get_scores, make_house_rows, run_cli, write_csv, write_images

import zoo


def fit_to_file(flags, path):
    run_cli(f"fit {flags} --trainer.logger false")
    shutil.copy(find_latest_file(), path)


@pytest.mark.slow
@pytest.mark.parametrize("model_flags", ["tiny_cnn", "bilstm", "seq2seq"], indirect=True)
def test_each_checkpoint_gets_its_own_test_loss(model_flags):
    for seed in (0, 1):
        fit_to_file(f"{model_flags} --trainer.max_epochs 1 --seed_everything {seed}", f"{seed}.ckpt")
    expected = {path: zoo.test(path, quiet=True)["loss"] for path in ("0.ckpt", "1.ckpt")}
    assert expected["0.ckpt"] != pytest.approx(expected["1.ckpt"])
    rows = zoo.compare("0.ckpt", "1.ckpt", metric="loss", quiet=True)
    assert [row["checkpoint"] for row in rows] == sorted(expected, key=expected.get)
    assert {row["checkpoint"]: row["loss"] for row in rows} == pytest.approx(expected, rel=1e-4)


def test_models_are_ranked_with_their_own_preprocessing(tabular_flags):
    write_csv("test.csv", [row | {"notes": "", "area": row["area"] + 0.001} for row in make_house_rows(100, seed=1)])
    flags = f"{tabular_flags} --model.members 2 --data.target price --trainer.max_epochs 8"
    fit_to_file(f"{flags} --data.include notes,rooms", "bad.ckpt")
    fit_to_file(f"{flags} --data.include area,town", "good.ckpt")
    output = run_cli("compare bad.ckpt good.ckpt --data.test test.csv")
    assert "good.ckpt is better than bad.ckpt" in output
    good, bad = (get_scores("--data.test test.csv", f"{name}.ckpt")["rmse"] for name in ("good", "bad"))
    assert re.search(rf"good.ckpt +{good:,.0f} .*\n +bad.ckpt +{bad:,.0f} +{bad - good:,.0f} .* ms", output)
    assert "no difference" in run_cli("compare good.ckpt good.ckpt")
    fit_to_file(f"{tabular_flags} --model.members 2 --data.target band", "band.ckpt")
    assert "target" in get_cli_error("compare good.ckpt band.ckpt --data.test test.csv")


def test_samples_that_one_model_was_trained_on_are_rejected(image_flags):
    write_images("photos", 40)
    flags = f"{image_flags} --trainer.max_epochs 1"
    fit_to_file(f"--config mlp {flags}", "first.ckpt")
    fit_to_file(f"{flags} --model TinyCNN --data.image_size 8", "same_split.ckpt")
    fit_to_file(f"{flags} --model MLP --data.image_size 8 --data.split_seed 1", "other_split.ckpt")
    assert "12 samples" in run_cli("compare first.ckpt same_split.ckpt")
    assert "other_split.ckpt" in get_cli_error("compare first.ckpt other_split.ckpt")
    assert "first.ckpt" in get_cli_error("compare first.ckpt same_split.ckpt --data.test photos")
    assert "two or more" in get_cli_error("compare first.ckpt")
