"""The ways of training one case: zoo, its competitors, and a bare captured step."""

import itertools
import os
import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning
import numpy as np
import pyarrow.csv
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from gpu.timing import StepTimer
from zoo.batching import Batch
from zoo.cli.arguments import parse_command
from zoo.config.resolver import resolve_config
from zoo.models.capture import graphs
from zoo.models.capture.callback import StepCapture
from zoo.optim import factory

MAX_WORKERS = 14
MAX_STEPS = 20_000
BARE_SEQUENCE_BATCHES = 12


@dataclass
class Workload:
    """A case's zoo flags, and the settings of the measurement."""

    flags: str
    device: torch.device
    seconds: float

    @property
    def worker_count(self) -> int:
        return min(MAX_WORKERS, os.cpu_count() or 1) if self.device.type == "cuda" else 1

    def build_run(self, extra_flags: str = ""):
        """Return a new model, its prepared data module, and zoo's trainer."""
        overrides = parse_command("fit", shlex.split(f"{self.flags} {extra_flags}")).overrides
        config = resolve_config(overrides, None, is_training=True)
        model, data = config.build_modules()
        data.prepare_stage("fit", model)
        return model, data, config.build_trainer()

    def build_detached_model(self):
        """Return the model, data module and trainer of `build_run`, with the network built and no run attached."""
        model, data, trainer = self.build_run()
        model.build_from_data(data)
        model.trainer = SimpleNamespace(datamodule=data)
        return model.to(self.device, memory_format=torch.channels_last).train(), data, trainer

    def create_timer(self, data) -> StepTimer:
        """Return a timer that skips one epoch, and enough steps to empty the workers' prefetch queues."""
        return StepTimer(self.seconds, max(len(data.train_dataloader()), 3 * self.worker_count))


def build_optimizer(model) -> torch.optim.Optimizer:
    create_optimizer = model.optimizer_factory or model.preferred_optimizer
    return factory.build_optimizer(create_optimizer, model.network, model.build_parameter_groups())


# zoo


class TimerCallback(lightning.Callback):
    def __init__(self, timer: StepTimer) -> None:
        self.timer = timer

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx) -> None:
        if self.timer.step_count == self.timer.warmup_steps:
            for capture in (item for item in trainer.callbacks if isinstance(item, StepCapture)):
                if capture.step is None:
                    raise RuntimeError("The step was not captured.")
                self.timer.result["graph_count"] = len(capture.step.gradient_graphs.graphs)
        self.timer.record_step(len(batch.indices if isinstance(batch, Batch) else batch["targets"]))


def time_zoo(workload: Workload, flags: str = "") -> dict[str, float]:
    """Time zoo's Trainer, with its loggers and progress bar."""
    model, data, trainer = workload.build_run(flags)
    model.build_from_data(data)
    timer = workload.create_timer(data)
    trainer.add_callbacks(TimerCallback(timer))
    return timer.measure_loop(partial(trainer.fit, model, data))


# Plain Lightning


class PlainModule(lightning.LightningModule):
    """A tutorial's LightningModule around the network, loss function and optimizer of a zoo model."""

    def __init__(self, model) -> None:
        super().__init__()
        self.network = model.network
        self.get_step_tensors, self.compute_loss = model.get_step_tensors, model.compute_loss
        self.create_optimizer = partial(build_optimizer, model)

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        tensors = self.get_step_tensors(Batch(**batch, indices=np.arange(0), loss_weight=1.0, seed=0))
        loss = self.compute_loss(**tensors)
        self.log("train_loss", loss, batch_size=len(batch["targets"]))
        return loss

    def configure_optimizers(self):
        optimizer = self.create_optimizer()
        return {"optimizer": optimizer, "lr_scheduler": factory.build_linear_scheduler(optimizer, MAX_STEPS, 0.1)}


class WholeBatches(Dataset):
    """zoo's batches, each sliced from arrays and augmented by one worker. That is faster than collating samples."""

    def __init__(self, data) -> None:
        self.loader = data.train_dataloader()
        self.plans = self.loader.plan_batches()

    def __len__(self) -> int:
        return MAX_STEPS

    def __getitem__(self, index: int) -> dict:
        batch = self.loader[self.plans[index % len(self.plans)]]
        batch = self.loader.augment(batch) if self.loader.augment else batch
        return {"inputs": batch.inputs, "targets": batch.targets, "folds": batch.folds}


def collate_photos(samples: list) -> dict:
    images, labels = zip(*samples, strict=True)
    return {"inputs": {"pixels": torch.from_numpy(np.stack(images))}, "targets": torch.tensor(labels)}


def build_plain_loader(workload: Workload, model, data) -> DataLoader:
    """Return a loader with workers, pinned memory and one long epoch. It decodes photographs for each step."""
    options = {"num_workers": workload.worker_count, "pin_memory": workload.device.type == "cuda"}
    options["multiprocessing_context"] = "fork"
    if not Path("photos").is_dir():
        return DataLoader(WholeBatches(data), batch_size=None, **options)
    from torchvision import datasets, transforms

    crop = transforms.RandomResizedCrop(model.hparams["input_size"])
    dataset = datasets.ImageFolder("photos", transforms.Compose([crop, transforms.RandomHorizontalFlip(), np.asarray]))
    sampler = RandomSampler(dataset, num_samples=MAX_STEPS * data.batch_size)
    return DataLoader(dataset, data.batch_size, sampler=sampler, collate_fn=collate_photos, **options)


def time_lightning(workload: Workload) -> dict[str, float]:
    """Time Lightning's Trainer with zoo's precision and memory format."""
    model, data, zoo_trainer = workload.build_detached_model()
    timer = workload.create_timer(data)
    trainer = lightning.Trainer(
        accelerator=workload.device.type,
        devices=1,
        precision=zoo_trainer.precision,
        gradient_clip_val=zoo_trainer.gradient_clip_val,
        max_epochs=1,
        callbacks=[TimerCallback(timer)],
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    return timer.measure_loop(partial(trainer.fit, PlainModule(model), build_plain_loader(workload, model, data)))


# transformers


def time_transformers(workload: Workload) -> dict[str, float]:
    """Time transformers' Trainer on pretokenized texts, with bf16, dynamic padding and its fused AdamW."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file="encoder/tokenizer.json", pad_token="[PAD]")
    table = pyarrow.csv.read_csv("all.csv").to_pydict()
    pairs = zip(tokenizer(table["text"])["input_ids"], table["y"], strict=True)
    samples = [{"input_ids": ids, "label": int(label == "b")} for ids, label in pairs]
    batch_size, is_cuda = workload.build_run()[1].batch_size, workload.device.type == "cuda"
    timer = StepTimer(workload.seconds, len(samples) // batch_size)

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_, **__) -> None:
            timer.record_step(batch_size)

    arguments = transformers.TrainingArguments(
        "trainer_output",
        per_device_train_batch_size=batch_size,
        max_steps=MAX_STEPS,
        bf16=is_cuda,
        use_cpu=not is_cuda,
        dataloader_num_workers=4 * is_cuda,
        dataloader_persistent_workers=is_cuda,
        save_strategy="no",
        report_to="none",
    )
    network = transformers.AutoModelForSequenceClassification.from_pretrained("encoder")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(network, arguments, collator, samples, callbacks=[Callback()])
    return timer.measure_loop(trainer.train)


# The ceiling


def select_typical_batches(data) -> list[Batch]:
    """Return one training batch or, for sequences, batches at evenly spaced quantiles of their size."""
    if data.datasets["train"].lengths is None:
        return [next(iter(data.train_dataloader()))]
    batches = sorted(data.train_dataloader(), key=lambda batch: max(x.size(1) for x in batch.inputs.values()))
    return [
        batches[int((index + 0.5) * len(batches) / BARE_SEQUENCE_BATCHES)] for index in range(BARE_SEQUENCE_BATCHES)
    ]


def time_bare_graph(workload: Workload) -> dict[str, float]:
    """Time replays of one graph per batch, with no data loading, augmentation, padding, schedule or logging."""
    model, data, trainer = workload.build_detached_model()
    optimizer, pool = build_optimizer(model), graphs.GraphPool(workload.device)
    for group in optimizer.param_groups:
        group.update(capturable=workload.device.type == "cuda", lr=group["lr"] / 100)

    def run_step(tensors: dict) -> None:
        optimizer.zero_grad()
        with trainer.precision_plugin.train_step_context():
            loss = model.compute_loss(**tensors)
        loss.backward()
        if trainer.gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.gradient_clip_val)
        optimizer.step()
        optimizer.zero_grad()

    steps = []
    for batch in select_typical_batches(data):
        step = partial(run_step, model.get_step_tensors(batch.to(workload.device)))
        with pool.use_stream():
            step()
            step()
        steps.append((pool.capture_graph(step), len(batch.indices), step))  # `step` keeps the inputs allocated
    timer = StepTimer(workload.seconds, 2 * len(steps))

    def run_loop() -> None:
        for replay, sample_count, _ in itertools.cycle(steps):
            replay()
            timer.record_step(sample_count)

    return timer.measure_loop(run_loop)


# In the order in which they run. A failed capture can break the CUDA context, so the eager ones are first.
VARIANTS = {
    "lightning": time_lightning,
    "transformers": time_transformers,
    "eager": time_zoo,
    "captured": partial(time_zoo, flags="--model.cuda_graph true"),
    "bare": time_bare_graph,
}
