"""Starting a new run from another checkpoint's weights: `model.init_from`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo.artifacts import checkpoints
from zoo.data.base import ZooDataModule
from zoo.data.requirements import FittedState
from zoo.data.splitting.split import Split
from zoo.errors import ZooError
from zoo.models.initialization.output_mapping import StateDict, merge_bag_of_words, remap_class_weights
from zoo.networks.base import Network
from zoo.networks.pretrained.lora import merge_adapters
from zoo.preprocessing import Columns, DataSpec
from zoo.utils.formatting import format_list, format_path
from zoo.utils.log import log_info

PER_CATEGORY_SUFFIXES = (".categories", ".category_scale")  # the tensors with one row per category


class WarmStart:
    """The weights, the preprocessing and the split of the checkpoint at `path`."""

    def __init__(self, path: Path) -> None:
        checkpoint = checkpoints.read_checkpoint(path)
        checkpoints.validate_not_ensemble(checkpoint, "`model.init_from` cannot start from. Name one of its members")
        self.name = format_path(path)
        self.data_spec = DataSpec.from_dict(checkpoint["zoo"]["description"])
        self.split = Split.from_dict(checkpoint["zoo"]["split"])
        self.backbone_metadata = checkpoint["zoo"].get("backbone")
        state = merge_adapters(checkpoint["state_dict"])
        self.weights = {key.removeprefix("network."): state[key] for key in state if key.startswith("network.")}
        if refit := checkpoint["zoo"].get("refit"):  # the saved head has seen the validation rows of `split`
            self.weights |= {f"head.{name}": weight for name, weight in refit["holdout_head"].items()}

    def get_fitted_state(self, data: ZooDataModule) -> FittedState:
        """Return the preprocessing and the split that the weights were trained with."""
        inputs, target = self.data_spec.inputs, self.data_spec.target
        if not isinstance(inputs, data.feature_type):
            raise ZooError(f"`model.init_from`: {self.name} takes {inputs}, which this data does not provide.")
        # A generative model's output vocabulary is tied to its embeddings, so its target cannot change either.
        return FittedState(inputs, target if data.is_generative else None, self.split, initial_target=target)

    def find_absent_classes(self, data_spec: DataSpec) -> list[str]:
        """Return the old classes that `data_spec` lists, but has no training samples of."""
        target: Any = data_spec.target
        indices = self.data_spec.target.match_classes(target)
        return [target.names[index] for index in indices if not target.counts[index]]

    def _adapt_weights(self, network: Network, data_spec: DataSpec) -> StateDict:
        """Return the weights with rows for the new categories and, if the old classes match, the new classes."""
        weights = dict(self.weights)
        old_columns, new_columns = (spec.inputs.get_component(Columns) for spec in (self.data_spec, data_spec))
        for key, value in self.weights.items():
            if old_columns and new_columns and old_columns.categories and key.endswith(PER_CATEGORY_SUFFIXES):
                weights[key] = _extend_category_rows(value, old_columns.categories, new_columns.categories)
        if indices := self.data_spec.target.match_classes(data_spec.target):
            # A KeyError or a size mismatch here means a different architecture, which `load_weights` reports.
            with suppress(KeyError, RuntimeError):
                weights |= remap_class_weights(network, weights, self.data_spec.target, indices)
        return weights

    def restore_refitted_weights(self, network: Network, data_spec: DataSpec) -> None:
        """Restore what the submodules in `network.refit_prefixes` had learned about the absent classes."""
        refitted = network.state_dict()
        restored = {
            key: value
            for key, value in self._adapt_weights(network, data_spec).items()
            if key.startswith(network.refit_prefixes) and key in refitted and refitted[key].shape == value.shape
        }
        if "bag.weight" in restored:
            indices = self.data_spec.target.match_classes(data_spec.target)
            restored = merge_bag_of_words(restored, refitted, data_spec.target, indices)
        network.load_state_dict(restored, strict=False)

    def load_weights(self, network: Network, data_spec: DataSpec) -> None:
        """Load the weights into `network`, except for `refit_prefixes` and a head that does not match the target."""
        old, new = self.data_spec.target, data_spec.target
        has_same_outputs = type(old) is type(new) and old.output_size == new.output_size
        keeps_head = old.match_classes(new) if new.is_categorical else has_same_outputs
        initial, weights = network.state_dict(), self._adapt_weights(network, data_spec)
        if not keeps_head:
            weights |= network.head.state_dict(prefix="head.")
        weights = {key: value for key, value in weights.items() if not key.startswith(network.refit_prefixes)}
        weights |= {key: value for key, value in initial.items() if key.startswith(network.refit_prefixes)}
        mismatched_keys = initial.keys() ^ weights.keys()
        mismatched_keys |= {key for key in initial.keys() & weights.keys() if initial[key].shape != weights[key].shape}
        if mismatched_keys:
            raise ZooError(
                f"`model.init_from`: the weights in {self.name} do not match this network at "
                f"{format_list(sorted(mismatched_keys), 3)}.\nUse the recipe and the model options that trained it."
            )
        network.load_state_dict(weights)
        log_info("Weights", f"from {self.name}{'' if keeps_head else ', with a new head'}")
        if absent_classes := self.find_absent_classes(data_spec):
            log_info(
                "Classes",
                f"the data lacks {format_list(map(repr, absent_classes))}. To retain them, the loss ignores "
                "their outputs and the learning rate is reduced",
            )


def _extend_category_rows(table: Tensor, old_categories: dict[str, list], new_categories: dict[str, list]) -> Tensor:
    """Append a row for each new category of each column: a copy of the column's first row, for unseen values."""
    chunks = table.split([len(values) + 1 for values in old_categories.values()])
    extended: list[Tensor] = []
    for chunk, values in zip(chunks, new_categories.values(), strict=True):
        extended += [chunk, chunk[:1].expand(len(values) + 1 - len(chunk), -1)]
    return torch.cat(extended)
