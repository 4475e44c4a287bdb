"""Building a model of the transformers library from a stored config, which may come from an untrusted checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch

from zoo.errors import ZooError
from zoo.storage.hub import ModelRepository, suppress_transformers_logs, wrap_load_errors
from zoo.utils.formatting import format_list

KERNEL_DOWNLOADING_MODEL_TYPES = ("mra", "rwkv", "yoso")  # their constructors fetch and run CUDA kernels from the hub
# Options that select code or change how a model runs, in addition to the attributes of `PreTrainedConfig`.
RUNTIME_OPTION_SUFFIXES = ("implementation", "gradient_checkpointing")
UNUSED_WEIGHT_PREFIX = "pooler."


def create_transformers_config(name: str, stored_config: Mapping[str, Any], dropout: float | None = None) -> Any:
    """Return the config of model `name` from the contents of its config.json, without the options that can load code.

    The config class comes from transformers' own registry. `dropout`, unless None, replaces every dropout probability.
    """
    try:
        from transformers import CONFIG_MAPPING, PreTrainedConfig
    except ImportError as error:
        raise ZooError("Pretrained text models require another package: pip install transformers") from error
    model_type = str(stored_config.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise ZooError(
            f"`model.backbone`: {name} has model type {model_type}, which the installed transformers does not "
            "include. zoo never runs a repository's code. Upgrade transformers, or choose another model."
        )
    config_class = CONFIG_MAPPING[model_type]
    if config_class.sub_configs or model_type in KERNEL_DOWNLOADING_MODEL_TYPES:
        raise ZooError(
            f"`model.backbone`: {name} has model type {model_type}, which loads other models or downloads code. "
            "Choose another model."
        )

    def is_architecture_option(key: str, value: Any) -> bool:
        if key.startswith("_") or key.endswith(RUNTIME_OPTION_SUFFIXES) or hasattr(PreTrainedConfig, key):
            return False
        # Models also read options that their class does not declare. A number or an identifier cannot be a repository.
        is_scalar = isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())
        return key in defaults or is_scalar

    with wrap_load_errors(f"The config of {name} is invalid", "Choose another model."), suppress_transformers_logs():
        defaults = config_class().to_dict()
        options = {key: value for key, value in stored_config.items() if is_architecture_option(key, value)}
        if dropout is not None:
            options |= {
                key: dropout
                for key, value in (defaults | options).items()
                if "dropout" in key and type(value) in (int, float)
            }
        return config_class(**options)


def create_transformers_model(auto_class: Any, config: Any, repository: ModelRepository | None, **options: Any) -> Any:
    """Build the model of `auto_class`, such as `AutoModel`, for `config`, in float32 and in training mode.

    It has the weights of `repository`. If that is None, it has random weights and nothing is downloaded.
    `options` are arguments of the model's constructor.
    """
    # On a CPU, the backward pass of fused attention is slower than two matmuls. None selects SDPA where it exists.
    options |= {"attn_implementation": None if torch.cuda.is_available() else "eager", "trust_remote_code": False}
    if repository is None:
        return auto_class.from_config(config, **options)
    hint = "Check the connection, or pass a local directory that contains them."
    with wrap_load_errors(f"Could not load the weights of {repository.name}", hint), suppress_transformers_logs():
        model, loading_info = auto_class.from_pretrained(
            repository.fetch_weights(),
            config=config,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            **options,
        )
        if missing_keys := [key for key in loading_info["missing_keys"] if not key.startswith(UNUSED_WEIGHT_PREFIX)]:
            raise ValueError(f"missing keys {format_list(sorted(missing_keys), 3)}")
    return model.train()


def sample_embedding_rows(weight: torch.Tensor, row_count: int) -> torch.Tensor:
    """Return distinct samples from the distribution of the rows of `weight`, as the embeddings of new tokens.

    The seed is fixed so that all processes, trials and folds agree.
    """
    noise = torch.randn(row_count, weight.size(1), generator=torch.Generator().manual_seed(0))
    return weight.mean(0) + weight.std(0) * noise.to(weight)
