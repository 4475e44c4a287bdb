"""A head that is refitted on the training and validation rows, and what keeps its scores free of data leakage."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle

from zoo.data import ZooDataModule
from zoo.data.leakage.duplicate_detector import DuplicateDetector
from zoo.data.splitting.split import Split


@dataclass(frozen=True)
class HeadRefit:
    """The two heads of a frozen encoder. A checkpoint stores it as `zoo.refit`."""

    head: dict[str, Tensor]  # fitted on the training and validation rows; it predicts and is tested
    holdout_head: dict[str, Tensor]  # fitted on the training rows; it is validated, and training continues from it
    hashes: dict[str, Tensor]  # the `TrainingHashes` fields of the training and validation rows

    @classmethod
    def from_heads(cls, head: nn.Module, holdout_head: nn.Module, data: ZooDataModule) -> Self:
        split = data.split
        hashes = DuplicateDetector(data.raw_datasets["val"]).hash_training_rows(split.get_rows("val"), split)
        hashes = replace(
            hashes,
            train_keys=split.train_keys,  # a split's row count depends on their number
            inherited_keys=np.setdiff1d(hashes.seen_keys, split.train_keys),
            groups=np.union1d(split.groups, hashes.groups),
        )
        tensors = {name: torch.from_numpy(array) for name, array in vars(hashes).items()}
        return cls(dict(head.cpu().state_dict()), dict(holdout_head.cpu().state_dict()), tensors)

    def extend_split(self, split: Split) -> Split:
        """Return the run's `split` with hashes that also recognize the validation rows."""
        arrays: dict[str, Any] = {name: tensor.cpu().numpy() for name, tensor in self.hashes.items()}
        return replace(split, **arrays)

    def substitute_holdout_head(self, head: nn.Module) -> RemovableHandle:
        """Return a context in which `head` computes the outputs of `holdout_head`."""

        def compute_output(_: nn.Module, inputs: tuple[Tensor], __: Tensor) -> Tensor:
            return linear(inputs[0], *(self.holdout_head[name].to(inputs[0]) for name in ("weight", "bias")))

        return head.register_forward_hook(compute_output)
