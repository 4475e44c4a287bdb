"""The data module for pairs of texts: a source, and the target to generate from it."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np

from zoo.batching import BatchLoader, EncodedDataset
from zoo.data.caching.encoded_tables import get_cached_data_spec
from zoo.data.caching.large_tables import build_text_table
from zoo.data.column_selection import SingleColumn
from zoo.data.raw_dataset import RawDataset
from zoo.data.requirements import FittedState
from zoo.data.sources.encoder_decoders import Corpus, fit_pretrained_texts
from zoo.data.sources.parallel_files import ParallelFiles, find_parallel_files
from zoo.data.table_base import TableDataModule
from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, PretrainedTextTarget, Text, TextTarget
from zoo.preprocessing.features.tokenizer_training import TokenizerStyle, infer_tokenizer_style
from zoo.preprocessing.targets.text import EXTRA_OUTPUT_TOKENS
from zoo.readers import MinVersion, ReadOptions, Table, subsample_table
from zoo.readers.formats.text_lines import read_line_samples, read_lines
from zoo.utils.options import BATCHING, COLUMN, FITTED, UNSEARCHABLE, VERBATIM

MIN_BATCH_TOKENS, MAX_BATCH_TOKENS = 256, 2048
MIN_STEPS_PER_EPOCH = 32  # with the default `batch_tokens`
MAX_SUMMARY_LENGTH_RATIO = 0.5  # of the targets' tokens to the sources'
GENERATION_BATCH_TOKENS, MAX_GENERATION_BATCH_SIZE = 4096, 64
MIN_FIT_VALIDATION_SAMPLES = 300  # of a pretrained model, if the validation set has as many


class Seq2SeqDataModule(TableDataModule):
    """A table of text pairs, or parallel files such as train.de and train.en.

    Without `train`, it reads built-in English words and their phonemes.

    Args:
        source: The column of source texts or, for parallel files, their extension.
        target: The column of target texts or, for parallel files, their extension.
        source_tokenizer: The kind of tokenizer for the source. By default char for single words, word for a small
            set of space-separated symbols, and subword for sentences.
        target_tokenizer: The kind of tokenizer for the target, with the same default. If both sides have the same
            kind, they share one vocabulary.
        vocab_size: The maximum size of each tokenizer's vocabulary.
        max_length: Texts are truncated to this many tokens.
        batch_tokens: The number of tokens per training batch, over all devices and including padding. By default it
            depends on the size of the dataset. To count pairs instead, set batch_size.
        prefix: The text that a pretrained encoder-decoder reads before each source, such as "summarize:". By default
            the one of the model's own prefixes, or none, that has the lowest loss on the training data.
        **options: The options of `TableDataModule`, such as `train`, and of `ZooDataModule`.

    Raises:
        ZooError: If options conflict or, in `setup`, if parallel files differ in length.

    Example:
        >>> data = zoo.data.Seq2SeqDataModule(train="corpus/train", source="de", target="en")
    """

    feature_type = Text
    is_generative = True
    sample_name = "cmudict.tsv.gz"
    sample_target = "phonemes"

    def __init__(
        self,
        source: Annotated[str | None, COLUMN] = None,
        target: str | None = None,
        source_tokenizer: Annotated[TokenizerStyle | None, FITTED] = None,
        target_tokenizer: Annotated[TokenizerStyle | None, FITTED, UNSEARCHABLE] = None,
        vocab_size: Annotated[int, FITTED] = 6000,
        max_length: Annotated[int, FITTED] = 256,
        batch_tokens: Annotated[int | None, BATCHING] = None,
        prefix: Annotated[str | None, FITTED, VERBATIM] = None,
        **options: Any,
    ) -> None:
        super().__init__(target=[target] if target else None, **options)
        if batch_tokens is not None and (batch_tokens < 1 or self.hparams["batch_size"]):
            raise ZooError("`data.batch_tokens` must be 1 or more, and cannot be combined with `data.batch_size`.")
        if self.hparams["task"] or self.hparams["label_separator"]:
            raise ZooError("`data.task` and `data.label_separator` do not apply to text generation. Remove them.")
        self.source_column = source or ("word" if self.is_sample else "")
        self.input_selector = SingleColumn("source", self.source_column)

    def resolve_source(self, split_name: str) -> Any:
        suffixes = tuple(f".{name}" for name in (self.source_column, *self.target_names) if name)
        return find_parallel_files(self.locations[split_name], suffixes) or super().resolve_source(split_name)

    def load_table(self, source: Any, read_options: ReadOptions, fitted: FittedState) -> Table:
        if not isinstance(source, ParallelFiles):
            return super().load_table(source, read_options, fitted)
        # A stored split must index the same lines as the reader version that it was made with.
        uses_legacy_reader = read_options.version < MinVersion.STRAY_LINE_BREAKS and fitted.is_same_data
        read_file = partial(read_lines if uses_legacy_reader else read_line_samples, encoding=read_options.encoding)
        columns = zip((self.source_column, self.target_names[0]), source.read_aligned_lines(read_file), strict=True)
        files = [*source.sources.paths, *source.targets.paths]
        return build_text_table(list(columns), source.source_name, "line", files, read_options)

    def infer_target(self, table: Table) -> TextTarget:
        return self._infer_text(TextTarget, table, self.target_names[0], self.hparams["target_tokenizer"])

    def infer_inputs(self, table: Table) -> Text:
        return self._infer_text(Text, table, self.source_column, self.hparams["source_tokenizer"])

    def _infer_text[T: Text](self, text_type: type[T], table: Table, column: str, style: TokenizerStyle | None) -> T:
        style = style or infer_tokenizer_style(table.get_strings(column))
        return text_type(column, style, "", self.hparams["max_length"], max_vocab_size=self.hparams["vocab_size"])

    def fit_data_spec(self, train: RawDataset, rows: np.ndarray, fitted: FittedState) -> DataSpec:
        backbone, prefix = self.model_defaults.text_encoder, self.hparams["prefix"]
        if fitted.inputs:
            return super().fit_data_spec(train, rows, fitted)
        if backbone:
            if self.hparams["source_tokenizer"] or self.hparams["target_tokenizer"]:
                raise ZooError(
                    "A pretrained encoder-decoder has its own `data.source_tokenizer` and `data.target_tokenizer`. "
                    "Remove them."
                )
            return fit_pretrained_spec(build_corpus(train, rows), backbone, prefix)
        if prefix:
            raise ZooError("`data.prefix` applies only to a pretrained model. Remove it, or use seq2seq_finetune.")
        return get_cached_data_spec(train, rows, lambda: fit_seq2seq_spec(build_corpus(train, rows)))

    def get_batch_tokens(self) -> int | None:
        if self.hparams["batch_size"] or self.hparams["batch_tokens"]:
            return self.hparams["batch_tokens"]
        train = self.datasets["train"]
        assert train.lengths is not None
        token_count = train.lengths[train.row_indices].sum()
        step_count = max(MIN_STEPS_PER_EPOCH, self.model_defaults.min_steps_per_epoch)
        return int(np.clip(token_count // step_count, MIN_BATCH_TOKENS, MAX_BATCH_TOKENS))

    def create_loader(self, dataset: EncodedDataset) -> BatchLoader:
        loader, target = super().create_loader(dataset), self.data_spec.target
        if self.hparams["batch_size"] or not isinstance(target, PretrainedTextTarget):
            return loader
        return replace(loader, batch_size=target.generation_batch_size * loader.world_size)

    def val_dataloader(self) -> BatchLoader | list:
        """Return the validation batches. While a pretrained model trains, a large set is subsampled."""
        is_fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        loader = super().val_dataloader()
        if isinstance(loader, list) or not (is_fitting and isinstance(self.data_spec.target, PretrainedTextTarget)):
            return loader
        return replace(loader, dataset=loader.dataset.subsample(count_validation_samples(self.datasets["train"])))


def count_validation_samples(train: EncodedDataset) -> int:
    """Return the most samples that validate a pretrained model in training. Each costs as much as a training sample."""
    return max(MIN_FIT_VALIDATION_SAMPLES, len(train) // 8)


def build_corpus(raw_dataset: RawDataset, rows: np.ndarray) -> Corpus:
    """Return the texts of `rows`, or of a subsample if there are very many."""
    inputs, target = raw_dataset.inputs, raw_dataset.target
    assert isinstance(inputs, Text) and isinstance(target, TextTarget)
    table, rows = subsample_table(raw_dataset.table, rows)
    table = table.take(rows)
    return Corpus(inputs, target, inputs.get_previews(table), target.get_previews(table))


def measure_lengths(source: Text, target: Text, corpus: Corpus) -> tuple[Any, Any]:
    """Return the token counts of the sources and of the targets, for up to 5,000 pairs of `corpus`."""
    stride = 1 + len(corpus.source_texts) // 5000
    return source.tokenize(corpus.source_texts[::stride]).lengths, target.tokenize(
        corpus.target_texts[::stride]
    ).lengths


def compute_max_length_ratio(source_lengths: np.ndarray, target_lengths: np.ndarray, min_ratio: float = 2.0) -> float:
    """Return the `max_length_ratio` with which every target could be generated, and at least `min_ratio`."""
    return max(min_ratio, float(np.max((target_lengths - EXTRA_OUTPUT_TOKENS) / source_lengths)))


def fit_seq2seq_spec(corpus: Corpus) -> DataSpec:
    """Train both tokenizers, and measure the maximum ratio of target length to source length."""
    inputs, target = corpus.source, corpus.target
    if inputs.style == target.style:  # one shared vocabulary; `fit_tokenizer` keeps a trained tokenizer
        inputs = inputs.fit_tokenizer([*corpus.source_texts, *corpus.target_texts])
        target = replace(target, tokenizer_json=inputs.tokenizer_json)
    inputs, target = inputs.fit_tokenizer(corpus.source_texts), target.fit_tokenizer(corpus.target_texts)
    max_length_ratio = compute_max_length_ratio(*measure_lengths(inputs, target, corpus))
    return DataSpec(inputs, replace(target, max_length_ratio=max_length_ratio))


def fit_pretrained_spec(corpus: Corpus, backbone: str, prefix: str | None) -> DataSpec:
    """Load the tokenizers of `backbone`, and set the limits of generation from the lengths of the texts."""
    inputs, target = fit_pretrained_texts(backbone, prefix, corpus)
    source_lengths, target_lengths = measure_lengths(inputs, target, corpus)
    is_summary = bool(target_lengths.sum() < MAX_SUMMARY_LENGTH_RATIO * source_lengths.sum())
    min_ratio = min(2.0, 1.5 * float(np.max(target_lengths / source_lengths))) if is_summary else 2.0
    pair_length = np.quantile(source_lengths + target_lengths, 0.99)
    target = replace(
        target,
        max_length_ratio=compute_max_length_ratio(source_lengths, target_lengths, min_ratio),
        is_summary=is_summary,
        generation_batch_size=int(np.clip(GENERATION_BATCH_TOKENS // pair_length, 1, MAX_GENERATION_BATCH_SIZE)),
    )
    return DataSpec(inputs, target)
