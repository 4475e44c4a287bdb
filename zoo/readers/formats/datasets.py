"""Converting Hugging Face datasets and map-style torch `Dataset`s, without importing either library."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.errors import ZooError
from zoo.readers.formats.arrays import to_array
from zoo.utils.formatting import format_list

CHANNEL_COUNTS = (1, 3, 4)


def convert_dataset(source: Any) -> Any:
    """Return a Hugging Face dataset as an Arrow table, and a torch dataset as a tuple. Return others unchanged.

    The tuple has a list for each item of a sample, as in (inputs, labels). Samples that are dicts give a list of rows.
    """
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(source).__mro__}
    if not classes.isdisjoint({("datasets", "DatasetDict"), ("datasets", "IterableDatasetDict")}):
        raise ZooError(f"This is a dictionary of datasets. Pass one of its splits: {format_list(map(repr, source))}.")
    if not classes.isdisjoint({("datasets", "IterableDataset"), ("torch", "IterableDataset")}):
        raise ZooError("An IterableDataset cannot be indexed. Pass a map-style dataset, or write its rows to a file.")
    if ("datasets", "Dataset") in classes:
        return _read_hugging_face_dataset(source)
    return _read_torch_dataset(source) if ("torch", "Dataset") in classes else source


def is_torch_dataset(source: Any) -> bool:
    return any(cls.__module__.startswith("torch.") and cls.__name__ == "Dataset" for cls in type(source).__mro__)


def _read_hugging_face_dataset(dataset: Any) -> pa.Table:
    if dataset.format["type"] == "custom":
        raise ZooError(
            "The dataset has a transform, which zoo would not apply. Use its `map` method, or `reset_format`."
        )
    table = dataset.with_format("arrow")[:]  # unlike `dataset.data`, it has the selected rows in their shuffled order
    for index, name in enumerate(table.column_names):
        feature = dataset.features[name]
        if class_names := getattr(feature, "names", None):  # a ClassLabel, with -1 for an unlabeled row
            codes = table[name].combine_chunks()
            codes = pc.if_else(pc.less(codes, 0), None, codes)
            table = table.set_column(index, name, pa.DictionaryArray.from_arrays(codes, class_names))
        elif class_names := getattr(getattr(feature, "feature", None), "names", None):  # a list of them
            labels = [codes and [class_names[code] for code in codes] for codes in table[name].to_pylist()]
            table = table.set_column(index, name, pa.array(labels, pa.list_(pa.string())))
    return table


def _read_torch_dataset(dataset: Any) -> Any:
    if not (hasattr(dataset, "__len__") and len(dataset)):
        raise ZooError(f"{type(dataset).__name__} has no samples, or does not implement __len__.")
    samples = [dataset[index] for index in range(len(dataset))]
    if isinstance(samples[0], dict):
        return [{key: _convert_item(item) for key, item in sample.items()} for sample in samples]
    samples = [sample if isinstance(sample, tuple | list) else (sample,) for sample in samples]
    if len(set(map(len, samples))) > 1:
        raise ZooError(f"The samples of {type(dataset).__name__} must all have the same number of items.")
    inputs, *others = zip(*samples, strict=True)
    return [_convert_item(item, is_input=True) for item in inputs], *(list(map(_convert_item, x)) for x in others)


def _convert_item(item: Any, is_input: bool = False) -> Any:
    """Return a tensor as a scalar or an array. An image tensor's channels move from the first axis to the last."""
    if (array := to_array(item)) is item:
        return item
    if array.ndim == 0 or (array.shape == (1,) and not is_input):
        return array.item()
    return np.moveaxis(array, 0, 2) if array.ndim == 3 and len(array) in CHANNEL_COUNTS else array
