"""Selection of a recipe from the data, when the user names none."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from zoo.artifacts.checkpoints import read_checkpoint
from zoo.config.classes import get_builtin_options
from zoo.config.overrides import ConfigOverrides, Layer, build_overrides
from zoo.data import Seq2SeqDataModule
from zoo.data.requirements import FittedState
from zoo.data.sources.class_directories import SAMPLE_SUFFIXES
from zoo.data.sources.encoder_decoders import DEFAULT_BACKBONES
from zoo.data.sources.text_encoders import ENGLISH_ENCODER, MULTILINGUAL_ENCODER, is_english
from zoo.errors import ZooError
from zoo.models import PretrainedSeq2Seq, Seq2Seq
from zoo.networks.pretrained.timm_encoder import PHOTO_BACKBONE
from zoo.preprocessing.features import image_decoding
from zoo.preprocessing.features.column_types import MIN_VALUE_COUNT, infer_column_kind
from zoo.preprocessing.features.image_lookup import ImageLookup, find_image_column
from zoo.preprocessing.features.mixed import join_text_columns
from zoo.preprocessing.features.tokenizer_training import infer_tokenizer_style
from zoo.preprocessing.targets.categorical import MAX_CLASSES
from zoo.readers import (
    ReadOptions,
    Table,
    is_frame,
    is_table_source,
    list_visible_files,
    parse_names,
    read_table,
    subsample_table,
)
from zoo.readers.cells import is_numeric_array
from zoo.readers.file_discovery import is_directory_source
from zoo.readers.formats.text_lines import read_lines
from zoo.readers.multi_file import list_table_files
from zoo.readers.parsing.categories import factorize_column
from zoo.readers.parsing.words import count_words
from zoo.readers.sampling import sample_rows
from zoo.readers.table_reader import read_aligned_chunks
from zoo.storage.hub import has_weights
from zoo.storage.locations import DataLocation
from zoo.utils.formatting import format_list
from zoo.utils.log import discard_message, log_info, log_warning, redirect_logs
from zoo.utils.options import VERBATIM, get_options

PHOTO_WEIGHTS = f"timm/{PHOTO_BACKBONE}"
RESNET_WEIGHTS = "timm/resnet50.a1_in1k"  # the weights of the `resnet` recipe
MAX_SMALL_IMAGE_SIZE = 64
MIN_SENTENCE_WORDS = 6  # shorter texts, such as names and addresses, do not benefit from an encoder
ROW_SAMPLE_SIZE = 5000
IMAGE_SAMPLE_SIZE = 50
TEXT_FILE_SAMPLE_SIZE = 200
# The thresholds for treating a free-text target as class labels.
MIN_ROWS_PER_CLASS = 3
MAX_SINGLETON_FRACTION = 0.2
# With more pairs of sentences, a model trained from scratch scores as high in less time. On documents it never does.
MAX_PAIRS_TO_FINE_TUNE = 15_000
MIN_DOCUMENT_WORDS = 60
MIN_SOURCE_WORDS = 3
MIN_LATIN_FRACTION = 0.95  # of the letters, since the default encoder-decoders know no other script
LATIN_LETTER = re.compile("[A-Za-z\u00c0-\u024f]")


class RecipeChoice(NamedTuple):
    """A recipe, why it was selected, the settings that it needs, and the input columns that it cannot use."""

    recipe: str
    reason: str
    settings: Mapping[str, str] = {}
    unused_columns: Sequence[str] = ()


def apply_default_recipe(overrides: ConfigOverrides) -> ConfigOverrides:
    """Return `overrides` on top of the recipe that suits their data."""
    options = replace(overrides, declarations=get_builtin_options(VERBATIM)).options
    with redirect_logs(discard_message):  # training reads the data again, and logs its messages then
        choice = _select_recipe(options, overrides.get_read_options())
    log_info("Recipe", f"{choice.recipe}, as {choice.reason}. For another: `config`")
    if choice.unused_columns:
        log_warning("Left out", f"{format_list(choice.unused_columns, 30)}, which {choice.recipe} does not read")
    defaults = build_overrides(choice.recipe, choice.settings, {})
    result = replace(
        defaults,
        layers=defaults.layers + [Layer(dict(values), is_explicit) for values, is_explicit in overrides.layers],
        search_space=defaults.search_space | overrides.search_space,
        config_paths=overrides.config_paths,
    )
    if choice.recipe not in (
        "tabular",
        "multimodal",
        "forecast",
    ):  # these two options only served to select the input column
        result.pop_option("data.include")
        result.pop_option("data.exclude")
    return result


def _select_recipe(options: dict[str, Any], read_overrides: dict[str, Any]) -> RecipeChoice:
    train = options.get("data.train")
    if options.keys() & {"data.horizon", "data.series"}:
        return RecipeChoice("forecast", "the data is time series")
    if train is None:
        return RecipeChoice("tiny_cnn", "idx files hold small images")
    if options.get("data.source"):
        return _select_generation_recipe(options, read_overrides)
    if isinstance(train, tuple):
        return _select_image_recipe(train[0])
    if isinstance(location := DataLocation.from_value(train, "data.train"), DataLocation):
        train = location.local_source
    read_options = ReadOptions(**read_overrides)
    if not is_directory_source(train) or is_table_source(train, SAMPLE_SUFFIXES):
        root = DataLocation.from_value(read_options.root, "data.root")
        return _select_table_recipe(train, options, replace(read_options, root=root))
    files = list_visible_files(train)
    images = [path for path in files if path.suffix.lower() in image_decoding.IMAGE_SUFFIXES]
    documents = [path for path in files if path.suffix.lower() == ".txt"]
    if len(documents) <= len(images):
        return _select_image_recipe(images)
    sample = documents[:: 1 + len(documents) // TEXT_FILE_SAMPLE_SIZE]
    return _select_text_recipe(["".join(read_lines(path, read_options.encoding)) for path in sample])


def _select_table_recipe(train: Any, options: dict[str, Any], read_options: ReadOptions) -> RecipeChoice:
    if not (targets := parse_names(options.get("data.target"))):
        return RecipeChoice("tabular", "the data is a table")
    table, target_counts, row_count = _sample_table(train, targets, read_options)
    kinds = _infer_input_kinds(table, targets, options)
    text_column, image_column = options.get("data.text"), options.get("data.image")
    if not (text_column or image_column):
        image_column = find_image_column(table, kinds)
    free_text_columns = [
        name
        for name, kind in kinds.items()
        if name != image_column and (kind == "free text" or _is_small_text_column(table, name))
    ]
    other_columns = [
        name
        for name, kind in kinds.items()
        if kind not in ("ID", "index", "constant") and name not in (text_column, image_column)
    ]
    is_text_only = not (image_column or text_column) and len(free_text_columns) == len(other_columns) == 1
    if is_text_only:
        text_column, other_columns = free_text_columns[0], []
    has_texts = bool(text_column) or any(
        _compute_median_words(table, name) >= MIN_SENTENCE_WORDS for name in free_text_columns
    )
    has_text_target = (
        len(targets) == 1
        and not (options.get("data.task") or options.get("data.label_separator"))
        and infer_column_kind(table, targets[0]) == "free text"
        and not _is_class_target(target_counts)
    )
    text_columns = [text_column] if isinstance(text_column, str) and text_column in table else parse_names(text_column)
    texts = join_text_columns(table, text_columns or free_text_columns)
    is_multimodal = other_columns and (image_column or has_texts) and not has_text_target
    if is_multimodal and _has_multimodal_encoders(texts if has_texts else [], bool(image_column)):
        modalities = [name for name, is_present in (("free text", has_texts), ("images", image_column)) if is_present]
        return RecipeChoice("multimodal", f"the table has {' and '.join(modalities)} among its columns")
    if image_column:
        choice = _select_image_recipe(ImageLookup().resolve_images(table, image_column))
        return choice._replace(settings={"data.image": image_column}, unused_columns=other_columns)
    if not text_column:
        return RecipeChoice("tabular", "the inputs are a table's columns")
    if is_text_only and has_text_target:
        choice = _select_recipe_for_pairs(options, texts, table.get_strings(targets[0]), row_count)
        return choice._replace(settings={"data.source": text_column})
    return _select_text_recipe(texts)._replace(settings={"data.text": text_column}, unused_columns=other_columns)


def _infer_input_kinds(table: Table, targets: list[str], options: dict[str, Any]) -> dict[str, str]:
    """Return the kind of each column that can be an input, by name."""
    split_columns = [options.get("data.group"), options.get("data.time"), options.get("data.sample_weight")]
    excluded = [*targets, *parse_names(options.get("data.exclude")), *split_columns]
    excluded_indices = {table.get_column_index(name) for name in excluded if name and name in table}
    names = parse_names(options.get("data.include")) or table.names
    return {
        name: infer_column_kind(table, name) for name in names if table.get_column_index(name) not in excluded_indices
    }


def _sample_table(train: Any, targets: list[str], read_options: ReadOptions) -> tuple[Table, Counter[str], int]:
    """Return a uniform sample of the rows, the first target's value counts over all rows, and the number of rows."""
    counts: Counter[str] = Counter()
    chunk_sizes = []

    def iter_counted_chunks() -> Iterator[Table]:
        if is_frame(train):
            chunks = iter([read_table(train, targets, read_options)])
        else:
            chunks = read_aligned_chunks(train, list_table_files(train), targets, read_options)
        for chunk in chunks:
            if len(counts) <= MAX_CLASSES and not is_numeric_array(chunk[targets[0]]):
                values, codes = factorize_column(chunk, targets[0])
                counts.update(dict(zip(values, np.bincount(codes).tolist(), strict=True)))
            chunk_sizes.append(len(chunk))
            yield chunk

    return sample_rows(iter_counted_chunks(), ROW_SAMPLE_SIZE), counts, sum(chunk_sizes)


def _is_class_target(value_counts: Counter[str]) -> bool:
    """Return whether a target repeats a closed set of values.

    The fraction of rows whose value occurs once estimates how often a new row's value is unseen.
    """
    counts = [count for value, count in value_counts.items() if value]
    row_count, singleton_count = sum(counts), counts.count(1)
    has_few_values = len(counts) <= min(MAX_CLASSES, row_count / MIN_ROWS_PER_CLASS)
    return has_few_values and singleton_count < MAX_SINGLETON_FRACTION * row_count


def _has_text_encoder(texts: Sequence[str]) -> bool:
    """Return whether an encoder for the language of `texts` is cached or can be downloaded."""
    return has_weights(MULTILINGUAL_ENCODER) or (has_weights(ENGLISH_ENCODER) and is_english(texts))


def _has_multimodal_encoders(texts: Sequence[str], has_images: bool) -> bool:
    """Return whether pretrained encoders are available for `texts` and, if there are any, for images."""
    can_encode_texts = not texts or (find_spec("transformers") and _has_text_encoder(texts))
    return bool(can_encode_texts and (not has_images or has_weights(PHOTO_WEIGHTS)))


def _is_small_text_column(table: Table, name: str) -> bool:
    """Return whether a column holds texts, in a table too small for `infer_column_kind` to detect them."""
    are_unique = len(table) < MIN_VALUE_COUNT and len(set(table.get_strings(name))) == len(table)
    return are_unique and _compute_median_words(table, name) > 2


def _compute_median_words(table: Table, name: str) -> float:
    """Return the median number of words in the column's non-empty cells."""
    return median([count_words(text) for text in table.get_strings(name) if text] or [0])


def _select_image_recipe(images: Any) -> RecipeChoice:
    sizes = []
    for source in images[:: 1 + len(images) // IMAGE_SAMPLE_SIZE]:
        # Training reports an unreadable image by name.
        with suppress(image_decoding.ImageDecodeError), image_decoding.open_image(source) as image:
            sizes.append(max(image.shape[:2] if isinstance(image, np.ndarray) else image.size))
    if median(sizes or [0]) <= MAX_SMALL_IMAGE_SIZE:
        return RecipeChoice("tiny_cnn", "the images are small")
    if has_weights(PHOTO_WEIGHTS):
        return RecipeChoice("vit_finetune", "the images are as large as photographs")
    if has_weights(RESNET_WEIGHTS):
        return RecipeChoice("resnet", "the images are photographs, and its weights are cached")
    return RecipeChoice("tiny_cnn", "pretrained weights for photographs cannot be downloaded")


def _select_text_recipe(texts: Sequence[str]) -> RecipeChoice:
    if not find_spec("transformers"):
        return RecipeChoice("bilstm", "the inputs are texts, and text_finetune needs the package transformers")
    if not _has_text_encoder(texts):
        return RecipeChoice("bilstm", "the inputs are texts, and an encoder cannot be downloaded")
    return RecipeChoice("text_finetune", "the inputs are texts")


def _select_generation_recipe(options: dict[str, Any], read_overrides: dict[str, Any]) -> RecipeChoice:
    """Return the recipe for the table or the parallel files of `data.source` and `data.target`."""
    source, targets = options["data.source"], parse_names(options.get("data.target"))
    try:
        data = Seq2SeqDataModule(source, next(iter(targets), None), train=options["data.train"])
        table = data.load_table(data.resolve_source("train"), ReadOptions(**read_overrides), FittedState())
    except ZooError:  # training reports it
        return _select_recipe_for_pairs(options, [], [], 0)
    sample = subsample_table(table)[0]
    return _select_recipe_for_pairs(options, sample.get_strings(source), sample.get_strings(targets[0]), len(table))


def _select_recipe_for_pairs(
    options: dict[str, Any], sources: Sequence[str], targets: Sequence[str], pair_count: int
) -> RecipeChoice:
    """Return the recipe that the user's `options` imply, or else the one that will score higher on such pairs."""
    if recipe := _get_implied_generation_recipe(options):
        return RecipeChoice(recipe, "the data is pairs of texts, and the settings are for that recipe")
    sides = [texts[:: 1 + len(texts) // ROW_SAMPLE_SIZE] for texts in (sources, targets)]
    source_words = median(list(map(count_words, sides[0])) or [0])
    if source_words < MIN_SOURCE_WORDS or any(infer_tokenizer_style(texts) != "subword" for texts in sides):
        return RecipeChoice("seq2seq", "the data is pairs of words or symbols")
    if not all(map(_is_latin_script, sides)):
        return RecipeChoice("seq2seq", "the pairs of texts have a script that the default pretrained models lack")
    if pair_count > MAX_PAIRS_TO_FINE_TUNE and source_words < MIN_DOCUMENT_WORDS:
        return RecipeChoice("seq2seq", "there are enough pairs of sentences to train from scratch")
    if not (find_spec("transformers") and any(map(has_weights, DEFAULT_BACKBONES["small"]))):
        return RecipeChoice("seq2seq", "the data is pairs of texts, and a pretrained model is not available")
    return RecipeChoice("seq2seq_finetune", "there are too few pairs of texts to train from scratch")


def _get_implied_generation_recipe(options: dict[str, Any]) -> str | None:
    """Return the only recipe that accepts `options`, or None if both do."""
    if location := DataLocation.from_value(options.get("model.init_from"), "model.init_from"):
        options = options | {"model": read_checkpoint(location.path)["zoo"].get("model", "")}
    if options.get("model"):
        return "seq2seq_finetune" if str(options["model"]).endswith(PretrainedSeq2Seq.__name__) else "seq2seq"
    scratch, pretrained = ({f"model.{name}" for name in get_options(cls)} for cls in (Seq2Seq, PretrainedSeq2Seq))
    if options.keys() & (pretrained - scratch | {"data.prefix"}):
        return "seq2seq_finetune"
    tokenizer_options = {"data.source_tokenizer", "data.target_tokenizer", "data.vocab_size"}
    return "seq2seq" if options.keys() & (scratch - pretrained | tokenizer_options) else None


def _is_latin_script(texts: Sequence[str]) -> bool:
    text = "".join(text[:500] for text in texts)
    return len(LATIN_LETTER.findall(text)) >= MIN_LATIN_FRACTION * sum(map(str.isalpha, text))
