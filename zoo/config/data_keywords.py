"""The data keywords of a training function, which can hold data frames, arrays and datasets."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from zoo.config.classes import get_builtin_options
from zoo.errors import ZooError
from zoo.preprocessing.features.image_decoding import IMAGE_SUFFIXES
from zoo.readers import is_frame, is_table_source, parse_names
from zoo.readers.formats import arrays
from zoo.readers.formats.datasets import convert_dataset, is_torch_dataset
from zoo.readers.formats.frames import collect_frame, resolve_column_keys
from zoo.utils.options import COLUMN, VERBATIM_LIST

LABEL_COLUMN = "label"  # `infer_target` reads integers in a column of this name as classes


def normalize_data_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return `keywords` as the data modules take them.

    Lazy frames and datasets are read, `MultiIndex` keys become column names, `train=inputs, target=labels`
    becomes `train=(inputs, labels)`, and such a tuple becomes a frame unless its inputs are images.
    """
    # Read only once, because a query's row order and a dataset's transforms may differ each time.
    data = {name: convert_dataset(collect_frame(value)) for name, value in keywords.items()}
    train, target, weights = data.get("train"), data.get("target"), data.get("sample_weight")
    if is_frame(train):
        for option in get_builtin_options(COLUMN).values():
            if option.name in data:
                names = resolve_column_keys(train, data[option.name])
                is_one_name = VERBATIM_LIST not in option.markers and isinstance(names, list) and len(names) == 1
                data[option.name] = names[0] if is_one_name else names
    elif not isinstance(target, str | None) and _is_sample_sequence(train):
        data |= {"train": (train, target), "target": None}
    if not isinstance(data.get("sample_weight"), str | None):
        if not (isinstance(data.get("train"), tuple) and len(data["train"]) == 2):
            raise ZooError("`data.sample_weight` takes a column name, or else an array if `data.train` is (X, y).")
        data |= {"train": (*data["train"], weights), "sample_weight": None}
    if isinstance(data.get("train"), tuple):
        data |= _name_tuple_columns(data, has_labels=is_torch_dataset(keywords["train"]))
    return data


def _name_tuple_columns(data: dict[str, Any], has_labels: bool) -> dict[str, Any]:
    """Return the keywords that name the items of the tuple `data["train"]`, and its frame unless it has images."""
    arrays.validate_tuple(data["train"])
    inputs, targets, *weights = train = tuple(map(arrays.to_array, map(collect_frame, data["train"])))
    keywords: dict[str, Any] = {"train": train}
    if weights:
        keywords["sample_weight"] = data.get("sample_weight") or arrays.WEIGHT_COLUMN
    is_table = is_frame(inputs) or arrays.is_matrix(inputs)
    has_images = not (is_table or _has_texts(inputs))
    names = parse_names(data.get("target")) or arrays.infer_target_names(targets)
    if not data.get("target"):
        is_label_column = not is_frame(targets) and data.get("task") != "regression" and _has_label_lists(targets)
        if is_label_column or (len(names) == 1 and has_images) or (names == [arrays.TARGET_COLUMN] and has_labels):
            names = [LABEL_COLUMN]
        if not (has_images and names == [LABEL_COLUMN]):  # that is the default for images
            keywords["target"] = names[0] if len(names) == 1 and "," not in names[0] else names
    if has_images:
        return keywords
    if not (is_table or data.get("source")):
        keywords["text"] = data.get("text") or arrays.TEXT_COLUMN
    input_column = data.get("source") or keywords.get("text")
    return keywords | {"train": arrays.frame_from_tuple(train, input_column, names, keywords.get("sample_weight"))}


def _has_label_lists(targets: Any) -> bool:
    """Return whether each sample's target is a list of labels or a multi-hot vector, and not several numbers."""
    if not arrays.is_matrix(targets):
        return False
    if isinstance(targets, list) and len(set(map(len, targets))) > 1:
        return True
    values = np.asarray(targets)
    return values.dtype.kind in "US" or (values.shape[1] > 1 and bool(np.isin(values, (0, 1)).all()))


def _has_texts(inputs: Any) -> bool:
    """Return whether `inputs` has strings other than the names of image files."""
    first = next((item for item in inputs if not isinstance(item, float | None)), None)
    if first is None or isinstance(first, int | np.number):
        raise ZooError("The inputs are empty or one number per sample. Pass a 2-D array, such as X.reshape(-1, 1).")
    if not isinstance(first, str):
        return False
    return Path(first).suffix.lower() not in IMAGE_SUFFIXES and not os.path.isfile(first)


def _is_sample_sequence(train: Any) -> bool:
    """Return whether `train` holds samples in memory, and does not name table files."""
    if isinstance(train, str | os.PathLike | tuple | None):
        return False
    first = train[0] if isinstance(train, list) and train else None
    return not (isinstance(first, str | os.PathLike) and is_table_source(first, ()))
