"""Checks of a split for overlap, conflicting labels and class imbalance, all of which make scores misleading."""

from collections.abc import Iterator

import numpy as np

from zoo.data.raw_dataset import RawDataset
from zoo.data.splitting.split import Split
from zoo.preprocessing import ClassTarget
from zoo.utils.formatting import format_count

SEVERE_IMBALANCE_RATIO = 10


def find_data_issues(train: RawDataset, split: Split, eval_datasets: dict[str, RawDataset]) -> Iterator[str]:
    """Yield a message for each issue. `eval_datasets` holds the "val" and "test" sets that the user gave."""
    for name, dataset in eval_datasets.items():
        if seen_count := int(split.get_seen_mask(dataset).sum()):
            yield f"{seen_count:,} of the {len(dataset):,} {name} inputs also occur in training"
        if overlap_count := int(split.get_group_overlap(dataset).sum()):
            yield f"{overlap_count:,} of the {len(dataset):,} {name} rows overlap with a training group"
    if (target := train.target).is_categorical:
        rows = split.get_rows("train").take(np.argsort(split.train_keys))
        keys, targets = train.keys.take(rows), train.targets.take(rows)  # duplicate inputs are now adjacent
        duplicates = np.flatnonzero(np.diff(keys) == 0)
        conflicts = duplicates.compress(targets.take(duplicates) != targets.take(duplicates + 1))
        if conflict_count := len(np.unique(keys.take(conflicts))):
            yield f"{format_count(conflict_count, 'training input')} with copies under other labels"
    if isinstance(target, ClassTarget):
        classes = [(count, name) for count, name in zip(target.counts, target.names, strict=True) if count]
        (min_count, minority), (max_count, majority) = min(classes), max(classes)
        if max_count >= SEVERE_IMBALANCE_RATIO * min_count:
            yield (
                f"{majority!r} is {max_count / min_count:,.0f} times as common as {minority!r}, so check "
                "balanced_accuracy. To weight the classes equally, set `model.class_weights=balanced`"
            )
