"""The data module for text classification and regression."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from zoo.data.caching.encoded_tables import get_cached_data_spec
from zoo.data.caching.large_tables import build_text_table
from zoo.data.column_selection import SingleColumn
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.sources.class_directories import scan_class_directories
from zoo.data.sources.embeddings import is_vector_file, load_model_embeddings, read_vector_size, read_word_vectors
from zoo.data.sources.text_encoders import add_auxiliary_encoder, build_pretrained_text, is_few_shot
from zoo.data.table_base import TableDataModule
from zoo.errors import ZooError
from zoo.preprocessing import ClassTarget, DataSpec, PretrainedText, Target, Text
from zoo.preprocessing.features.text import SPECIAL_TOKEN_COUNT
from zoo.preprocessing.features.tokenizer_training import TokenizerStyle
from zoo.readers import ReadOptions, Table, is_table_source
from zoo.readers.file_discovery import is_directory_source
from zoo.readers.formats.text_lines import read_lines
from zoo.readers.parsing.categories import parse_categories
from zoo.utils.files import to_absolute_path
from zoo.utils.formatting import format_path
from zoo.utils.log import log_info
from zoo.utils.options import COLUMN, FITTED, INPUT_PATH, RESUMABLE


class TextDataModule(TableDataModule):
    """A table of texts, or class directories of .txt files. Without `train`, it reads built-in WordNet definitions.

    Args:
        text: The column that holds the texts.
        tokenizer: The kind of tokenizer to train. By default subword, or basic_english with a file of word vectors.
        vocab_size: The maximum size of the tokenizer's vocabulary.
        lowercase: Convert texts to lowercase.
        max_length: Texts are truncated to this many tokens.
        embeddings: Pretrained token embeddings: a GloVe or word2vec text file, or the name or directory of a Hugging
            Face model, whose tokenizer is then used.
        allow_subfolders: Accept class directories that have the same subdirectories.
        **options: The options of `TableDataModule`, such as `train` and `target`, and of `ZooDataModule`.

    Raises:
        ZooError: If `tokenizer` is incompatible with `embeddings` or, in `setup`, if the data is unreadable.

    Example:
        >>> data = zoo.data.TextDataModule(train="reviews.csv", text="review", target="sentiment")
    """

    feature_type = Text
    sample_name = "wordnet.tsv.gz"
    sample_target = "category"

    def __init__(
        self,
        text: Annotated[str | None, COLUMN] = None,
        tokenizer: Annotated[TokenizerStyle | None, FITTED] = None,
        vocab_size: Annotated[int, FITTED] = 30_000,
        lowercase: Annotated[bool, FITTED] = True,
        max_length: Annotated[int, FITTED] = 512,
        embeddings: Annotated[str | None, INPUT_PATH, FITTED] = None,
        allow_subfolders: Annotated[bool, RESUMABLE] = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.input_selector = SingleColumn("text", text or ("definition" if self.is_sample else None))
        self.has_vector_file = embeddings is not None and is_vector_file(embeddings)
        if self.has_vector_file:
            self.register_location("embeddings", embeddings)
        elif embeddings and Path(embeddings).is_dir():
            self.hparams["embeddings"] = to_absolute_path(embeddings)
        if embeddings and tokenizer and not (self.has_vector_file and tokenizer in ("basic_english", "word")):
            raise ZooError(
                f"`data.embeddings={self.hparams['embeddings']}` is incompatible with `data.tokenizer={tokenizer}`."
            )

    def load_table(self, source: Any, read_options: ReadOptions, fitted: FittedState) -> Table:
        if not is_directory_source(source) or is_table_source(source, {".txt"}):
            return super().load_table(source, read_options, fitted)
        allow_subfolders = self.hparams["allow_subfolders"] or fitted.target is not None
        files, labels = scan_class_directories(source, {".txt"}, "text", allow_subfolders)
        column = self.input_selector.column or next(iter(fitted.input_columns), "text")
        texts = ("".join(read_lines(path, read_options.encoding)) for path in files)
        columns = [(column, texts), (next(iter(self.target_names), "label"), labels)]
        return build_text_table(columns, format_path(source), "file", files, read_options)

    def infer_target(self, table: Table) -> Target:
        if table.row_unit == "file" and not self.hparams["task"]:  # directory names are classes, even if numeric
            return ClassTarget(parse_categories(table, table.names[-1], keep_na=True)[0], [])
        return super().infer_target(table)

    def infer_inputs(self, table: Table) -> Text:
        column = self.input_selector.column or "text"
        embeddings, max_length = self.hparams["embeddings"], self.hparams["max_length"]
        if encoder := self.model_defaults.text_encoder:
            if embeddings or self.hparams["tokenizer"]:
                raise ZooError("A pretrained encoder has its own `data.embeddings` and `data.tokenizer`. Remove them.")
            size = self.model_defaults.text_encoder_size
            return build_pretrained_text(encoder, column, table.get_strings(column), max_length, size)
        if embeddings and not self.has_vector_file:
            tokenizer, matrix, revision = load_model_embeddings(embeddings)
            text = Text(column, "pretrained", tokenizer.to_str(), max_length)
            return replace(text, embedding_size=matrix.shape[1], embeddings=embeddings, revision=revision)
        return Text(
            column,
            self.hparams["tokenizer"] or ("basic_english" if embeddings else "subword"),
            tokenizer_json="",
            max_length=max_length,
            embedding_size=read_vector_size(self.locations["embeddings"].path) if embeddings else None,
            max_vocab_size=self.hparams["vocab_size"],
            lowercase=self.hparams["lowercase"],
            min_frequency=1,  # in a small dataset, even a word that occurs once is informative
        )

    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec:
        fit_spec = partial(super().fit_data_spec, train, rows, fitted)
        if not (fitted.inputs or self.model_defaults.text_encoder):  # a tokenizer is trained
            return get_cached_data_spec(train, rows, fit_spec)
        spec = fit_spec()
        if not fitted.inputs and self.model_defaults.allows_auxiliary_encoder and is_few_shot(spec.target):
            assert isinstance(spec.inputs, PretrainedText)
            return replace(spec, inputs=add_auxiliary_encoder(spec.inputs))
        return spec

    def load_pretrained_vectors(self) -> dict[int, np.ndarray]:
        """Return the vectors of `embeddings` by the network's token id, or an empty dict without that option."""
        text = self.data_spec.inputs
        assert isinstance(text, Text)
        if not self.hparams["embeddings"]:
            return {}
        if self.has_vector_file:
            vectors = read_word_vectors(self.locations["embeddings"].path, text.tokenizer.get_vocab())
        else:
            vectors = dict(enumerate(load_model_embeddings(self.hparams["embeddings"], text.revision)[1]))
        log_info("Vectors", f"for {len(vectors):,} of {text.vocabulary_size - SPECIAL_TOKEN_COUNT:,} tokens")
        return {token_id + SPECIAL_TOKEN_COUNT: vector for token_id, vector in vectors.items()}
