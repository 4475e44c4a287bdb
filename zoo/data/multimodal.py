"""The data module for tables with text or image columns, in addition to numbers and categories."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np

from zoo.data.caching.decoded_images import decode_image_dataset, infer_image_feature
from zoo.data.caching.large_tables import map_chunks
from zoo.data.raw_dataset import RawDataset, compute_fingerprint
from zoo.data.sources.text_encoders import AUTO, build_pretrained_text
from zoo.data.tabular import TabularDataModule
from zoo.errors import ZooError
from zoo.preprocessing import Feature, Mixed, Target
from zoo.preprocessing.features.column_types import ID_NAME_PATTERN, infer_column_kind
from zoo.preprocessing.features.image_lookup import ImageLookup, find_image_column, is_image_column
from zoo.preprocessing.features.mixed import PLACEHOLDER_IMAGE, join_text_columns, resolve_image_column
from zoo.readers import NameList, Table, parse_names
from zoo.readers.parsing.categories import factorize_column
from zoo.readers.parsing.missing_values import get_missing_mask
from zoo.readers.parsing.words import count_words
from zoo.utils.formatting import format_list
from zoo.utils.log import log_info
from zoo.utils.options import COLUMN, DATA_PATH, FITTED, SELECTS_SAMPLES

# The limits for a column of mostly distinct names, such as producers or authors, to be a category.
MIN_REPEATED_FRACTION = 0.2  # of its non-empty cells, those whose value occurs more than once
MAX_NAME_WORDS = 5  # on average
MIN_TOKENIZED_LENGTH = 4096  # the TF-IDF terms come from this many tokens, even if the encoder reads fewer


class MultimodalDataModule(TabularDataModule):
    """A table that also has text columns or an image column. Without `train`, it reads built-in WordNet definitions.

    Args:
        text: The text columns. By default, those that look like free text.
        image: The column of image file names. By default, the first that looks like one.
        root: The directory of the image files. By default, the table's directory.
        max_length: The number of tokens of a row's joined texts that the text encoder reads.
        skip_unreadable: List unreadable images and drop their rows, instead of failing.
        **options: The options of `TabularDataModule`, such as `train`, `target` and `exclude`.

    Raises:
        ZooError: If an option is invalid or, in `setup`, if the table has no text or image column.

    Example:
        >>> data = zoo.data.MultimodalDataModule(train="listings.csv", target="price", text="title", image="photo")
    """

    feature_type = Mixed
    sample_name = "wordnet.tsv.gz"
    sample_target = "category"
    caches_held_out_rows = False

    def __init__(
        self,
        text: Annotated[NameList, COLUMN, FITTED] = None,
        image: Annotated[str | None, COLUMN, FITTED] = None,
        root: Annotated[str | Path | None, DATA_PATH] = None,
        max_length: Annotated[int, FITTED] = 512,
        skip_unreadable: Annotated[bool, SELECTS_SAMPLES] = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.read_options = replace(self.read_options, root=self.register_location("root", root))
        modality_columns = (*parse_names(text), *([image] if image else []))
        self.input_selector = replace(self.input_selector, modality_columns=modality_columns)

    def infer_inputs(self, table: Table) -> Mixed:
        text_columns, image_column = self._find_modality_columns(table)
        if not (text_columns or image_column):
            raise ZooError(
                f"{table.source_name} has no column of free text or of images. Set `data.text` "
                "or `data.image`, or use `config=tabular`."
            )
        name_columns = [name for name in self._get_candidates(table) if name != image_column]
        name_columns = [name for name in name_columns if _has_repeated_names(table, name)]
        reserved = [name for name in (*text_columns, image_column) if name and name not in name_columns]
        # The linear stage's penalty makes a category useful even if it has one training row.
        columns = replace(self.infer_columns(table, reserved, name_columns), min_category_count=1)
        features: list[Feature] = [columns] if columns.kinds else []
        encoder_length = None
        if text_columns:
            log_info("Text", format_list(text_columns, 30))
            texts = join_text_columns(table, text_columns)
            encoder, size = self.model_defaults.text_encoder or AUTO, self.model_defaults.text_encoder_size
            text = build_pretrained_text(encoder, ", ".join(text_columns), texts, self.hparams["max_length"], size)
            encoder_length = text.max_length
            features.append(replace(text, max_length=max(self.hparams["max_length"], MIN_TOKENIZED_LENGTH)))
        if image_column:
            log_info("Image", image_column)
            images = resolve_image_column(table, image_column, ImageLookup())[image_column]
            images = images[[image is not PLACEHOLDER_IMAGE for image in images]]
            image_size = self.model_defaults.image_size
            features.append(infer_image_feature(self.get_cache_key("train"), images, image_size, image_column))
        return replace(Mixed.from_features(features, text_columns), encoder_length=encoder_length)

    def _get_candidates(self, table: Table) -> list[str]:
        """Return the input columns whose kind no option declares."""
        selector = self.input_selector
        unavailable = _resolve_names(table, [*self.get_excluded_columns(table), *selector.types])
        unavailable += _resolve_names(table, parse_names(self.hparams["text"]))
        return [name for name in _resolve_names(table, selector.include or table.names) if name not in unavailable]

    def _find_modality_columns(self, table: Table) -> tuple[list[str], str | None]:
        """Return the text columns and the image column. Short texts come first, so truncation affects the longest."""
        text_columns, candidates = _resolve_names(table, parse_names(self.hparams["text"])), self._get_candidates(table)
        image_column = self.hparams["image"] or find_image_column(table, candidates)
        image_column = image_column and _resolve_names(table, [image_column])[0]
        text_columns = text_columns or [
            name
            for name in candidates
            if infer_column_kind(table, name) == "free text" and not is_image_column(table, name)
        ]
        text_columns = [name for name in text_columns if name != image_column]
        return sorted(text_columns, key=lambda name: (sum(map(len, table.get_strings(name))), name)), image_column

    def build_raw_dataset(
        self, table: Table, inputs: Mixed, target: Target, targets: np.ndarray, cache_key: str
    ) -> RawDataset:
        if not inputs.images:
            return super().build_raw_dataset(table, inputs, target, targets, cache_key)
        table = resolve_image_column(table, inputs.images.column, ImageLookup())
        skip_unreadable = self.hparams["skip_unreadable"]
        decoded = decode_image_dataset(table, inputs.images, target, targets, cache_key, skip_unreadable)
        keys = map_chunks(inputs.hash_rows, decoded.table, "Checking")
        fingerprint = compute_fingerprint(keys, [decoded.fingerprint])
        return replace(decoded, inputs=inputs, keys=keys + decoded.keys, fingerprint=fingerprint, paths=None)


def _resolve_names(table: Table, names: Iterable[str]) -> list[str]:
    """Return the table's spelling of `names`. Options ignore the case and spacing of column names."""
    return [table.names[table.get_column_index(name)] for name in names]


def _has_repeated_names(table: Table, name: str) -> bool:
    """Return whether a column that is inferred as free text or as an ID holds short values that often recur."""
    if ID_NAME_PATTERN.search(name) or infer_column_kind(table, name) not in ("free text", "ID"):
        return False
    values, codes = factorize_column(table, name)
    codes = codes.compress(~get_missing_mask(table, name))
    counts: np.ndarray = np.bincount(codes).take(codes)
    if (counts > 1).mean() < MIN_REPEATED_FRACTION or is_image_column(table, name):
        return False
    sample: list[int] = codes[:: 1 + len(codes) // 1000].tolist()
    return fmean(count_words(values[code]) for code in sample) <= MAX_NAME_WORDS
