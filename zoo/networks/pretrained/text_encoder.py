"""A Hugging Face transformer as a text encoder."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from zoo.errors import ZooError
from zoo.networks.pretrained.encoder import Encoder
from zoo.networks.pretrained.transformers_models import (
    create_transformers_config,
    create_transformers_model,
    sample_embedding_rows,
)
from zoo.preprocessing import PretrainedText
from zoo.preprocessing.features.text import END, PAD, SPECIAL_TOKEN_COUNT
from zoo.storage.hub import ModelRepository, suppress_transformers_logs, wrap_load_errors
from zoo.utils.log import log_warning

# These accept a 4D additive mask. Given the 2D mask, transformers synchronizes with the GPU to check it for padding.
ADDITIVE_MASK_MODEL_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "mpnet")


class TextEncoder(Encoder):
    """A transformer's last hidden states, averaged over each text's tokens.

    If the texts have an auxiliary encoder, its features follow those of the backbone. It is never trained.
    """

    has_uniform_feature_scale = True

    def __init__(self, text: PretrainedText, pretrained: bool, /, dropout: float, **_: object) -> None:
        super().__init__()
        if not isinstance(text, PretrainedText):
            raise ZooError(
                "The checkpoint of `model.init_from` has its own tokenizer, not a pretrained encoder's. "
                "Choose a checkpoint of this model."
            )
        self.backbone = create_text_backbone(text, pretrained, dropout)
        append_token_embeddings(self.backbone, text.added_token_count)
        self.output_size = self.backbone.config.hidden_size
        self.pad_token_id = self.backbone.config.pad_token_id or 0
        special_ids = text.tokenizer.encode("").ids
        if len(special_ids) not in (1, 2):
            raise ZooError(
                f"The tokenizer of {text.encoder} must add one end token and at most one start token to each text."
            )
        *self.start_token_ids, self.end_token_id = special_ids
        self.auxiliary = TextEncoder(text.auxiliary_text, pretrained, 0.0) if text.auxiliary_text else None
        if self.auxiliary:
            self.output_size += self.auxiliary.output_size
        if pretrained:
            self._validate_forward(text.encoder)

    def repeated_blocks(self) -> list[nn.Module]:
        module_lists = [module for module in self.backbone.modules() if isinstance(module, nn.ModuleList)]
        return list(max(module_lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters())))

    def unfreeze_top_blocks(self, fraction: float) -> None:
        # The embeddings stay frozen: they are most of the parameters, and each occurs in few texts.
        self.requires_grad_(False)
        blocks = self.repeated_blocks()
        block_count = max(1, round(fraction * len(blocks))) if fraction else 0  # ALBERT has one shared block
        for block in blocks[len(blocks) - block_count :]:
            block.requires_grad_(True)

    def forward(self, tokens: Tensor) -> Tensor:
        # Convert zoo's token IDs to the backbone's. With a start token, (batch, length) becomes (batch, 1 + length).
        input_ids = torch.where(tokens == END, self.end_token_id, tokens - SPECIAL_TOKEN_COUNT)
        input_ids = torch.where(tokens == PAD, self.pad_token_id, input_ids)
        mask = (tokens != PAD).long()
        for token_id in self.start_token_ids:
            input_ids, mask = pad(input_ids, (1, 0), value=token_id), pad(mask, (1, 0), value=1)
        attention_mask = mask
        if self.backbone.config.model_type in ADDITIVE_MASK_MODEL_TYPES:
            dtype = self.backbone.dtype
            attention_mask = (1 - mask[:, None, None].to(dtype)) * torch.finfo(dtype).min
        x = self.backbone(input_ids=input_ids, attention_mask=attention_mask)[0]  # (batch, 1 + length, width)
        mean_weights = (mask / mask.sum(1, keepdim=True)).to(x.dtype)
        features = (mean_weights[:, None] @ x).squeeze(1)  # (batch, width)
        return torch.cat([features, self.auxiliary(tokens)], 1) if self.auxiliary else features

    @torch.no_grad()
    def _validate_forward(self, name: str) -> None:
        """Raise if the backbone cannot run on token IDs alone, and warn if its outputs depend on the padding."""
        tokens = torch.tensor([[*range(SPECIAL_TOKEN_COUNT, SPECIAL_TOKEN_COUNT + 4), END]])
        self.eval()
        failure = f"`model.backbone`: {name} cannot encode a text from its token IDs alone"
        with wrap_load_errors(failure, "Choose another model."), suppress_transformers_logs():
            features, padded_features = self(tokens), self(pad(tokens, (0, 3), value=PAD))
        self.train()
        if not torch.allclose(features, padded_features, atol=1e-3):
            log_warning("Encoder", f"{name} does not fully mask padding, so its predictions depend on the batch")


def create_text_backbone(text: PretrainedText, pretrained: bool, dropout: float) -> Any:
    """Build the encoder that `text.config` describes, and load its weights if `pretrained`."""
    config = create_transformers_config(text.encoder, text.config, dropout)
    import transformers

    repository = ModelRepository(text.encoder, text.revision) if pretrained else None
    if config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:  # T5, whose encoder also runs alone
            return create_transformers_model(transformers.AutoModelForTextEncoding, config, repository)
        kind = "an encoder-decoder"
    elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        model_class = transformers.MODEL_MAPPING[type(config)]  # a tuple for Funnel
        has_pooler_option = callable(model_class) and "add_pooling_layer" in inspect.signature(model_class).parameters
        options = {"add_pooling_layer": False} if has_pooler_option else {}
        return create_transformers_model(transformers.AutoModel, config, repository, **options)
    else:
        kind = "a decoder-only model" if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else "a model"
    raise ZooError(
        f"`model.backbone`: {text.encoder} is {kind} of type {config.model_type}, and not a text encoder. "
        "Choose a model such as BERT, RoBERTa, DeBERTa or ModernBERT."
    )


def append_token_embeddings(backbone: Any, token_count: int) -> None:
    """Add embeddings for the `token_count` token IDs beyond the backbone's `vocab_size`."""
    if token_count:
        weight = backbone.get_input_embeddings().weight.detach()
        embedding = backbone.resize_token_embeddings(len(weight) + token_count, mean_resizing=False)
        embedding.weight.data[-token_count:] = sample_embedding_rows(weight, token_count)
