"""Text generation."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from zoo.networks.pretrained.encoder_decoder import to_backbone_ids
from zoo.networks.transformer import select_scored_tokens
from zoo.objectives.base import BatchOutputs, ForwardFn, LossOptions, Objective, Scorer, to_numpy
from zoo.objectives.extra_metrics import MetricInputs, MetricTask
from zoo.preprocessing import PredictionOptions, PretrainedTextTarget, TextTarget
from zoo.preprocessing.features.text import PAD
from zoo.preprocessing.targets.beam_search import Decoder, ReduceAll
from zoo.readers.parsing import words
from zoo.utils import compat

LOSS_CHUNK_SIZE = 128  # tokens
IGNORED_LABEL = -100
ROUGE_NAMES = ("rouge1", "rouge2", "rougeL")
HAN_PATTERN = re.compile(f"[{words.HAN}]")
OTHER_UNSPACED_PATTERN = re.compile(f"[{words.KANA}{words.OTHER_UNSPACED}]")


def select_bleu_tokenizer(references: Sequence[str]) -> str:
    """Return the sacreBLEU tokenizer for the script of `references`. The default, 13a, needs spaces between words."""
    text = " ".join(references)
    han_count, other_count = len(HAN_PATTERN.findall(text)), len(OTHER_UNSPACED_PATTERN.findall(text))
    if han_count + other_count <= len(text.split()) / 4:  # allows for a few proper names in an unspaced script
        return "13a"
    return "zh" if other_count < han_count / 20 else "char"


def compute_rouge(hypothesis: str, reference: str) -> list[float]:
    """Return the F1 score, from 0 to 100, of each of ROUGE_NAMES, on lowercase words of any script."""
    from torchmetrics.functional.text import rouge_score

    scores = rouge_score(hypothesis, reference, normalizer=str.lower, tokenizer=split_words, rouge_keys=ROUGE_NAMES)
    return [100 * float(scores[f"{name}_fmeasure"]) for name in ROUGE_NAMES]


def split_words(text: str) -> list[str]:
    """Return the words of `text`. Apostrophes separate words, as in the original ROUGE."""
    return words.WORD_PATTERN.findall(re.sub("['’_]", " ", text))


def compute_token_losses(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return the cross-entropy, (tokens,), of `logits`, (tokens, vocabulary), for `labels`, (tokens,)."""
    chunk_size = LOSS_CHUNK_SIZE if logits.is_cpu else len(logits)  # keeps the float32 copies in the CPU cache
    chunks = zip(logits.split(chunk_size), labels.split(chunk_size), strict=True)
    loss_fn = partial(cross_entropy, ignore_index=IGNORED_LABEL, reduction="none", label_smoothing=label_smoothing)
    return torch.cat([loss_fn(chunk_logits.float(), chunk_labels) for chunk_logits, chunk_labels in chunks])


class GenerationObjective(Objective):
    """Token-level cross-entropy, beam search decoding and corpus-level metrics."""

    target: TextTarget
    baseline_name = "copying the source"
    metric_names: tuple[str, ...] = ("bleu", "chrf", "exact_match", "loss")

    def __init__(self, target: TextTarget, options: LossOptions) -> None:
        super().__init__(target, options, target.vocabulary_size)
        options.validate_no_class_options("a text")
        if target.style == "char":  # BLEU counts word 4-grams, which single-word outputs lack
            self.metric_names = ("chrf", "exact_match", "bleu", "loss")
        self.reduce_all: ReduceAll = bool  # under FSDP, a logical AND over all processes

    def select_positions(self, values: Tensor, targets: Tensor) -> Tensor:
        """Return `values`, (batch, length), at the positions for which the network returns logits: (tokens,)."""
        return select_scored_tokens(values, targets)

    def to_logit_indices(self, tokens: Tensor) -> Tensor:
        """Return the index of each of `tokens` in the network's logits."""
        return tokens

    def build_labels(self, targets: Tensor) -> Tensor:
        """Return the label of each row of the network's logits: (tokens,)."""
        tokens = self.select_positions(targets, targets)
        return self.to_logit_indices(tokens).masked_fill(tokens == PAD, IGNORED_LABEL)

    def compute_loss(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> Tensor:
        return self.compute_cross_entropy(network(*inputs, targets), targets)

    def compute_disagreement(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean symmetric KL divergence between the two halves of a batch that holds each pair twice."""
        first, second = logits.float().log_softmax(1).chunk(2)
        is_token = self.select_positions(targets, targets)[: len(first)] != PAD
        return (((first.exp() - second.exp()) * (first - second)).sum(1) * is_token).sum() / is_token.sum()

    def compute_cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean training loss of the tokens of `targets`."""
        losses = compute_token_losses(logits, self.build_labels(targets), self.options.label_smoothing)
        return losses.sum() / (targets != PAD).sum()

    def predict(self, network: ForwardFn, inputs: Sequence[Tensor], options: PredictionOptions) -> np.ndarray:
        source = to_numpy(inputs[0])

        @torch.compiler.disable  # its shapes change at every step
        def run_search(decoder: Decoder) -> Tensor:
            return torch.from_numpy(self.target.generate_tokens(decoder, source, options.beam_size, self.reduce_all))

        return self.target.decode(network(*inputs, search=run_search).numpy())

    def evaluate_batch(self, network: ForwardFn, inputs: Sequence[Tensor], targets: Tensor) -> BatchOutputs:
        texts = self.predict(network, inputs, self.prediction_options)
        token_losses = compute_token_losses(network(*inputs, targets), self.build_labels(targets))
        # Scatter the token losses back to (batch, length), to sum them per sample.
        indices = self.select_positions(torch.arange(targets.numel(), device=targets.device).view_as(targets), targets)
        losses = token_losses.new_zeros(targets.numel()).index_copy(0, indices, token_losses).view_as(targets).sum(1)
        return {"output": texts, "loss": to_numpy(losses), "tokens": to_numpy((targets != PAD).sum(1))}

    def get_metric_task(self) -> MetricTask:
        return MetricTask("text")

    def get_metric_inputs(self, outputs: BatchOutputs) -> MetricInputs:
        return MetricInputs(outputs["output"], outputs["output"], outputs["reference"])

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        from sacrebleu import BLEU, CHRF  # a slow import that prediction does not need

        hypotheses, references = outputs["output"].tolist(), outputs["reference"].tolist()
        # `force` silences the warning about text that looks tokenized.
        metrics = {"bleu": BLEU(force=True, tokenize=select_bleu_tokenizer(references)), "chrf": CHRF()}
        statistics = {
            name: np.array(compat.extract_corpus_statistics(metric, hypotheses, references), float)
            for name, metric in metrics.items()
        }
        self.metric_notes = {"bleu_signature": str(metrics["bleu"].get_signature())}
        pairs = zip(hypotheses, references, strict=True)
        is_exact = np.array([hypothesis.split() == reference.split() for hypothesis, reference in pairs])

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            totals = {name: (counts @ statistics[name]).astype(int).tolist() for name in metrics}
            return {
                **{name: compat.compute_corpus_score(metric, totals[name]) for name, metric in metrics.items()},
                "exact_match": float(np.average(is_exact, weights=counts)),
                "loss": float(counts @ outputs["loss"] / (counts @ outputs["tokens"])),
            }

        return compute_metrics

    def get_baseline_outputs(self, outputs: BatchOutputs) -> BatchOutputs:
        return outputs | {"output": outputs["source"], "loss": outputs["loss"] * np.nan}


class PretrainedGenerationObjective(GenerationObjective):
    """The objective of a pretrained encoder-decoder, whose logits follow its own token ids. It also reports ROUGE."""

    target: PretrainedTextTarget

    def __init__(self, target: PretrainedTextTarget, options: LossOptions) -> None:
        super().__init__(target, options)
        main_name = "rougeL" if target.is_summary else "bleu"
        self.metric_names = tuple(dict.fromkeys([main_name, "bleu", "chrf", *ROUGE_NAMES, "exact_match", "loss"]))

    def select_positions(self, values: Tensor, targets: Tensor) -> Tensor:
        return values.flatten()

    def to_logit_indices(self, tokens: Tensor) -> Tensor:
        return to_backbone_ids(tokens, self.target.end_id)

    def build_default_scorer(self, outputs: BatchOutputs) -> Scorer:
        compute_corpus_metrics = super().build_default_scorer(outputs)
        rouge_scores = np.array(list(map(compute_rouge, outputs["output"], outputs["reference"])))  # (samples, 3)

        def compute_metrics(counts: np.ndarray) -> dict[str, float]:
            means = np.average(rouge_scores, 0, counts).tolist()
            scores = compute_corpus_metrics(counts) | dict(zip(ROUGE_NAMES, means, strict=True))
            return {name: scores[name] for name in self.metric_names if name in scores}

        return compute_metrics
