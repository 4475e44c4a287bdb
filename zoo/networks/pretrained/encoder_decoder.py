"""A Hugging Face encoder-decoder, such as T5, BART or Marian."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from zoo.errors import ZooError
from zoo.networks.generative import GenerativeNetwork, TensorDecoder
from zoo.networks.pretrained import lora
from zoo.networks.pretrained.transformers_models import (
    create_transformers_config,
    create_transformers_model,
    sample_embedding_rows,
)
from zoo.preprocessing import PretrainedSourceText, PretrainedTextTarget
from zoo.preprocessing.features.text import END, PAD, SPECIAL_TOKEN_COUNT
from zoo.preprocessing.targets.beam_search import Decoder
from zoo.storage.hub import ModelRepository

T5_MODEL_TYPES = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
# These accept 4D additive masks. Given a 2D mask, transformers synchronizes with the GPU to check it for padding.
ADDITIVE_MASK_MODEL_TYPES = ("t5", "mt5", "bart", "mbart", "marian", "pegasus")
MASKED_LOG_PROBABILITY = -1e9  # finite, so that an export's outputs can be compared


def create_encoder_decoder_config(name: str, stored_config: Mapping[str, Any], dropout: float = 0.0) -> Any:
    """Return the config of model `name`, or raise ZooError if it is not an encoder-decoder for texts."""
    # LayerDrop would make the processes of a distributed run skip different blocks.
    stored_config = {key: 0.0 if key.endswith("layerdrop") else value for key, value in stored_config.items()}
    config = create_transformers_config(name, stored_config, dropout)
    from transformers import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    if not (config.is_encoder_decoder and type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING):
        raise ZooError(
            f"`model.backbone`: {name} has model type {config.model_type}, which is not a text encoder-decoder. "
            "Decoder-only and encoder-only models do not work. Choose one such as T5, FLAN-T5, BART or Marian."
        )
    return config


def to_backbone_ids(tokens: Tensor, end_id: int) -> Tensor:
    """Convert zoo's token ids to the backbone's. Padding, which is always masked, becomes `end_id`."""
    return torch.where(tokens < SPECIAL_TOKEN_COUNT, end_id, tokens - SPECIAL_TOKEN_COUNT)


class EncoderDecoder(GenerativeNetwork):
    """A model of `AutoModelForSeq2SeqLM` that takes zoo's token ids."""

    def __init__(
        self,
        source: PretrainedSourceText,
        target: PretrainedTextTarget,
        pretrained: bool,
        /,
        dropout: float = 0.0,
        **_: object,
    ) -> None:
        super().__init__()
        if not isinstance(source, PretrainedSourceText):
            raise ZooError("The checkpoint of `model.init_from` is not a pretrained encoder-decoder's. Choose another.")
        config = create_encoder_decoder_config(source.encoder, source.config, dropout)
        from transformers import AutoModelForSeq2SeqLM

        repository = ModelRepository(source.encoder, source.revision) if pretrained else None
        self.backbone = create_transformers_model(AutoModelForSeq2SeqLM, config, repository)
        if source.added_token_count:
            self._extend_vocabulary(source.added_token_count)
        # The embeddings are a large part of a step's cost, and most tokens do not occur in a small dataset.
        self.backbone.requires_grad_(False)
        for block in self.repeated_blocks():
            block.requires_grad_(True)
        self.trains_embeddings = bool(source.added_characters)
        self._unfreeze_new_embeddings()
        self.register_load_state_dict_pre_hook(lora.merge_adapters_on_load)
        self.register_load_state_dict_pre_hook(_untie_head)

        self.is_t5 = config.model_type in T5_MODEL_TYPES
        self.uses_additive_masks = config.model_type in ADDITIVE_MASK_MODEL_TYPES
        self.end_id = target.end_id
        self.leading_ids = _create_id_buffer(source.leading_ids)
        self.prompt_ids = _create_id_buffer(target.prompt_ids)
        self.masked_ids = _create_id_buffer([target.end_id, *target.suppressed_ids])
        self.prediction_batch_size = target.generation_batch_size
        parameters = inspect.signature(self.backbone.forward).parameters
        self.cache_argument = "cache" if "cache" in parameters else "past_key_values"  # renamed in transformers 5

    @property
    def head(self) -> nn.Linear:  # type: ignore[override]
        return self.backbone.get_output_embeddings()

    def repeated_blocks(self) -> list[nn.Module]:
        return [*_get_blocks(self.backbone.get_encoder()), *_get_blocks(self.backbone.get_decoder())]

    def _get_embedding_weights(self) -> set[Tensor]:
        return {self.backbone.get_input_embeddings().weight, self.head.weight}

    def _extend_vocabulary(self, token_count: int) -> None:
        """Append rows in place. `resize_token_embeddings` would tie FLAN-T5's head to its embeddings."""
        for weight in self._get_embedding_weights():
            weight.data = torch.cat([weight.data, sample_embedding_rows(weight.data, token_count)])
        for bias in (self.head.bias, getattr(self.backbone, "final_logits_bias", None)):
            if bias is not None:
                bias.data = pad(bias.data, (0, token_count))

    def _unfreeze_new_embeddings(self) -> None:
        for weight in self._get_embedding_weights():
            weight.requires_grad_(self.trains_embeddings)

    def add_adapters(self, rank: int) -> None:
        """Replace the training of the blocks with that of LoRA adapters, unless they have them already."""
        if not lora.has_adapters(self):
            lora.add_adapters(self.backbone, self.repeated_blocks(), rank)
            self._unfreeze_new_embeddings()

    def compute_source_mask(self, source: Tensor) -> Tensor:
        """Return the backbone's mask of the padding: (batch, leading tokens + length), or additive and 4D."""
        mask = pad((source != PAD).long(), (len(self.leading_ids), 0), value=1)
        return self._to_additive_mask(mask[:, None, None]) if self.uses_additive_masks else mask

    def _to_additive_mask(self, mask: Tensor) -> Tensor:
        dtype = self.head.weight.dtype
        return (1 - mask.to(dtype)) * torch.finfo(dtype).min

    def encode(self, source: Tensor) -> tuple[Any, Tensor]:
        """Return the encoder's output object, and the source mask."""
        input_ids = torch.cat([self.leading_ids.expand(source.size(0), -1), to_backbone_ids(source, self.end_id)], 1)
        source_mask = self.compute_source_mask(source)
        return self.backbone.get_encoder()(input_ids=input_ids, attention_mask=source_mask), source_mask

    def forward(
        self, source: Tensor, target: Tensor | None = None, search: Callable[[Decoder], Tensor] | None = None
    ) -> Tensor:
        """Return teacher-forced logits by the backbone's ids, (batch × length, vocabulary), or `search`'s result."""
        # T5's activations overflow float16, which is the default precision of a GPU without bfloat16.
        device_type = "cuda" if source.is_cuda else "cpu"
        would_overflow = self.is_t5 and torch.get_autocast_dtype(device_type) == torch.float16
        with torch.autocast(device_type, enabled=False) if would_overflow else nullcontext():
            encoded, source_mask = self.encode(source)
            if search:
                return search(BackboneDecoder(self, encoded, source_mask))
            assert target is not None
            return self._compute_target_logits(encoded, source_mask, target)

    def _compute_target_logits(self, encoded: Any, source_mask: Tensor, target: Tensor) -> Tensor:
        prompt = self.prompt_ids.expand(target.size(0), -1)
        input_ids = torch.cat([prompt, to_backbone_ids(target[:, :-1], self.end_id)], 1)
        causal_mask = input_ids.new_ones(1, 1, input_ids.size(1), input_ids.size(1)).tril()
        logits = self.backbone(
            encoder_outputs=encoded,
            attention_mask=source_mask,
            decoder_input_ids=input_ids,
            decoder_attention_mask=self._to_additive_mask(causal_mask) if self.uses_additive_masks else None,
            use_cache=False,
        ).logits
        return logits[:, prompt.size(1) - 1 :].flatten(0, 1)

    def compute_source_cache(self, source: Tensor) -> Tensor:
        decoder = BackboneDecoder(self, *self.encode(source))
        decoder.compute_log_probabilities(source[:, 0])  # the first step fills the cache, whatever its token
        return _stack_cache(decoder.cache.cross_attention_cache.layers)

    def decode_token(self, latest: Tensor, past: Tensor, source_cache: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        from transformers.modeling_outputs import BaseModelOutput

        source_mask = self.compute_source_mask(source)
        # With a filled cache, the decoder reads only the shape of the encoder's output.
        memory: Any = past.new_zeros(source.size(0), source_mask.size(-1), self.head.in_features)
        decoder = BackboneDecoder(self, BaseModelOutput(memory), source_mask)
        decoder.cache.self_attention_cache.layers = _unstack_cache(past)
        decoder.cache.cross_attention_cache.layers = _unstack_cache(source_cache)
        decoder.cache.is_updated = dict.fromkeys(range(len(past) // 2), True)
        return decoder.compute_log_probabilities(latest), _stack_cache(decoder.cache.self_attention_cache.layers)


class BackboneDecoder(TensorDecoder):
    """Incremental decoding with transformers' key-value cache, for beam search."""

    def __init__(self, network: EncoderDecoder, encoded: Any, source_mask: Tensor) -> None:
        from transformers import DynamicCache, EncoderDecoderCache

        self.network, self.encoded, self.source_mask = network, encoded, source_mask
        self.cache: Any = EncoderDecoderCache(DynamicCache(), DynamicCache())

    def compute_log_probabilities(self, tokens: Tensor) -> Tensor:
        network = self.network
        logits = network.backbone(
            encoder_outputs=self.encoded,
            attention_mask=self.source_mask,
            decoder_input_ids=to_backbone_ids(tokens[:, None], network.end_id),
            use_cache=True,
            **{network.cache_argument: self.cache},
        ).logits
        scores = logits[:, 0].float().log_softmax(1)
        # Convert to zoo's ids, in which END precedes the backbone's tokens.
        special_scores = pad(scores[:, network.end_id, None], (END, 0), value=MASKED_LOG_PROBABILITY)
        return torch.cat([special_scores, scores.index_fill_(1, network.masked_ids, MASKED_LOG_PROBABILITY)], 1)

    def reorder_cache(self, rows: np.ndarray, sentences: np.ndarray | None) -> None:
        """Keep the beams at the indices `rows`. A sentence's beams have equal copies of its source."""
        indices = self.to_tensor(rows)
        self.cache.self_attention_cache.reorder_cache(indices)
        if sentences is not None:
            self.cache.cross_attention_cache.reorder_cache(indices)
            self.encoded = type(self.encoded)(last_hidden_state=self.encoded.last_hidden_state[indices])
            self.source_mask = self.source_mask[indices]


def _create_id_buffer(token_ids: list[int]) -> Tensor:
    return nn.Buffer(torch.tensor(token_ids, dtype=torch.int64), persistent=False)


def _get_blocks(stack: nn.Module) -> list[nn.Module]:
    return list(next(module for module in stack.modules() if isinstance(module, nn.ModuleList)))


def _untie_head(network: EncoderDecoder, state_dict: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """Give the head its own weight if `state_dict` has one that differs from the embeddings.

    transformers ties the two in every T5 that it builds from a config, although FLAN-T5's differ.
    """
    head = network.head
    names = [name for name, weight in network.named_parameters(remove_duplicate=False) if weight is head.weight]
    weights = [state_dict[prefix + name] for name in names if prefix + name in state_dict]
    is_sharded = type(head.weight) is not nn.Parameter  # under fsdp, which follows an unsharded load
    if len(weights) > 1 and not is_sharded and not torch.equal(weights[0], weights[-1]):
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


def _stack_cache(layers: Iterable[Any]) -> Tensor:
    return torch.stack([tensor for layer in layers for tensor in (layer.keys, layer.values)])


def _unstack_cache(cache: Tensor) -> list[Any]:
    from transformers import DynamicLayer

    class FilledLayer(DynamicLayer):
        def __init__(self, keys: Tensor, values: Tensor) -> None:
            super().__init__()
            self.keys, self.values, self.is_initialized, self.device = keys, values, True, keys.device

        def get_seq_length(self) -> int:  # the original branches on a length of 0, which cannot be traced
            return self.keys.size(2)

    return [FilledLayer(cache[index], cache[index + 1]) for index in range(0, len(cache), 2)]
