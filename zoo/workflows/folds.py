"""Training a new model on one split of a dataset: a cross-validation fold, or an origin of a backtest."""

from pathlib import Path
from typing import Any

from zoo.artifacts.checkpoints import read_checkpoint
from zoo.config.resolver import ResolvedConfig
from zoo.data import ZooDataModule
from zoo.data.pipeline import prepare_split, read_training_data
from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.split import Split
from zoo.models import ZooModule
from zoo.training import Trainer


def prepare_fold(
    config: ResolvedConfig, dataset: RawDataset, split: Split, directory: Path, **trainer_options: Any
) -> tuple[Trainer, ZooModule, ZooDataModule, Path | None]:
    """Return a trainer, the model and the data to fit, and the last.ckpt in `directory` to resume, if there is one."""
    model, data = config.build_modules()
    ckpt_path, first_step = None, 0
    if (last_path := directory / "checkpoints" / "last.ckpt").is_file():
        # Resume with the preprocessing and the reader version that the fold started with.
        checkpoint = read_checkpoint(last_path)
        model.resume_from_checkpoint(checkpoint)
        ckpt_path, first_step = last_path, checkpoint["global_step"]
        dataset = read_training_data(data, data.attach_model(model))
        split = model.split or split
    data.prepared_data = prepare_split(data, data.attach_model(model), dataset, split)
    trainer = config.build_trainer(**trainer_options)
    trainer.prepare_run(model, data, config.to_dict(model, data), directory, ckpt_path, first_step)
    return trainer, model, data, ckpt_path
