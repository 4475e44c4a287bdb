"""Loading a timm backbone from timm's registry, a hub repository or a directory.

timm is imported inside functions, so that the models that do not use it start faster.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from zoo.errors import ZooError
from zoo.storage.hub import ModelRepository, format_error_cause, get_gated_repo_hint, wrap_load_errors
from zoo.utils.formatting import format_list, format_suggestion

REPOSITORY_NAME_PATTERN = re.compile(r"(?:hf[-_]hub|local-dir):(.+)")
# A repository or a checkpoint may be untrusted, so no key or argument that names a URL or a file reaches timm.
PRETRAINED_CFG_KEYS = {
    "input_size",
    "fixed_input_size",
    "mean",
    "std",
    "license",
    "num_classes",
    "first_conv",
    "classifier",
}
LOADER_ARGUMENT_PATTERN = re.compile(r"pretrained.*|model_name|checkpoint_path|cache_dir|features_only")


@dataclass(frozen=True)
class BackboneSource:
    """The metadata that rebuilds a backbone offline. A checkpoint stores it as `zoo.backbone`."""

    name: str
    revision: str | None = None  # the commit hash, if the weights came from the hub
    config: dict[str, Any] | None = None  # from config.json; None for a name in timm's registry

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Return the source for a `model.backbone` value. For a repository, download its config.json."""
        if not (match := REPOSITORY_NAME_PATTERN.fullmatch(name)):
            return cls(name)
        hint = "The repository must contain a timm config.json and weights."
        with wrap_load_errors(f"`model.backbone`: could not load {name}", hint):
            repository = ModelRepository.resolve(match[1])
            return cls(name, repository.revision, parse_timm_config(repository.read_config()))

    @classmethod
    def from_record(cls, name: str, record: dict[str, Any] | None) -> Self:
        """Return the source that a checkpoint's `record` describes, without any download."""
        if not record or record["name"] != name:
            return cls(name)
        return cls(name, record["revision"], record["config"] and parse_timm_config(record["config"]))

    @property
    def architecture(self) -> str:
        """The name in timm's registry."""
        import timm

        name = self.config["architecture"] if self.config else self.name
        with suppress(RuntimeError):  # raised for an unknown architecture or tag
            if re.fullmatch(r"[\w.-]+", name):
                timm.get_pretrained_cfg(name, allow_unregistered=False)
                return name
        hint = format_suggestion(name, timm.list_models(include_tags=True))
        hint = f" For a hub repository, use hf-hub:{name}." if re.match(r"[^:]+/", name) else hint
        raise ZooError(f"`model.backbone`: timm has no model {name}.{hint}")

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The weights' input size, normalization and license."""
        from timm.models import PretrainedCfg, get_pretrained_cfg

        if self.config:
            return PretrainedCfg(**self.config["pretrained_cfg"]).to_dict()
        return (get_pretrained_cfg(self.architecture) or PretrainedCfg()).to_dict()

    @property
    def model_args(self) -> dict[str, Any]:
        return self.config["model_args"] if self.config else {}

    @property
    def image_size(self) -> int:
        size = self.model_args.get("img_size") or self.pretrained_cfg["input_size"]
        return size if isinstance(size, int) else size[-1]

    @property
    def license(self) -> str:
        """The weights' license, which also applies to models fine-tuned from them."""
        fallback = "see the repository's model card" if self.config else "not in timm's record"
        return self.pretrained_cfg.get("license") or fallback

    @property
    def repository_name(self) -> str | None:
        """The hub repository or directory of the weights, or None if timm has only a URL for them."""
        match = REPOSITORY_NAME_PATTERN.fullmatch(self.name)
        return match[1] if match else self.pretrained_cfg.get("hf_hub_id")

    def fetch_weights(self) -> tuple[Self, Path | None]:
        """Return this source with the weights' revision, and the downloaded file (None without a repository)."""
        if not (name := self.repository_name):
            return self, None
        filename = self.pretrained_cfg.get("hf_hub_filename") or "pytorch_model.bin"
        filenames = [re.sub(r"(pytorch_)?model\.bin$", "model.safetensors", filename), filename]
        pinned_name = f"{name.partition('@')[0]}@{self.revision}" if self.revision else name
        repository = ModelRepository.resolve(pinned_name, filenames)
        return replace(self, revision=repository.revision), repository.fetch_file(*filenames)

    def create_model(self, size: int, **kwargs: Any) -> nn.Module:
        """Build the backbone without its classifier, for RGB images of `size` × `size` pixels."""
        import timm

        config = self.pretrained_cfg
        if len(config["mean"]) != 3 or self.model_args.get("in_chans", 3) != 3:
            raise ZooError(f"`model.backbone={self.name}` does not take RGB images. Choose another backbone.")
        kwargs = self.model_args | kwargs | {"num_classes": 0}
        if config["fixed_input_size"] or "img_size" in kwargs:
            kwargs["img_size"] = size
        if self.config:
            kwargs["pretrained_cfg"] = config
        try:
            return timm.create_model(self.architecture, **kwargs)
        except TypeError as error:
            if "drop_path_rate" not in str(error):
                raise
            raise ZooError(f"`model.backbone={self.name}` has no stochastic depth. Set `model.drop_path=0`") from error

    def load_pretrained(self, size: int, weights_path: str | None, **kwargs: Any) -> tuple[Self, nn.Module]:
        """Return this source with the weights' revision, and the backbone with the local or downloaded weights."""
        if weights_path and not Path(weights_path).is_file():
            raise ZooError(f"`model.weights`: there is no file {weights_path}.")
        try:
            if weights_path:
                return replace(self, revision=None), self._load_file(size, weights_path, check_keys=True, **kwargs)
            source, path = self.fetch_weights()
            if path is None:
                return source, source.create_model(size, pretrained=True, **kwargs)
            return source, source._load_file(size, str(path), check_keys=source.config is not None, **kwargs)
        except ZooError:
            raise
        except Exception as error:  # from torch, safetensors or huggingface_hub
            if weights_path:
                cause = str(error).partition("\n")[0][:200]
                raise ZooError(f"`model.weights`: {weights_path} has no weights for {self.name}: {cause}") from error
            repository = (self.repository_name or f"timm/{self.name}").rstrip("/")
            raise ZooError(
                f"Could not download the weights of {self.name} (license: {self.license}): "
                f"{format_error_cause(error)}\n{get_gated_repo_hint(error) or 'Check the connection.'} Or download "
                f"model.safetensors from huggingface.co/{repository} and pass it as `model.weights`."
            ) from error

    def _load_file(self, size: int, path: str, check_keys: bool, **kwargs: Any) -> nn.Module:
        """Build the backbone with the weights in `path`. With `check_keys`, every parameter must be in the file."""
        from timm.models import load_state_dict

        overlay = {"file": path, "custom_load": False}
        backbone = self.create_model(size, pretrained=True, pretrained_cfg_overlay=overlay, **kwargs)
        # timm only logs missing keys, and leaves those parameters random.
        if check_keys and (missing_keys := dict(backbone.named_parameters()).keys() - load_state_dict(path)):
            raise ValueError(f"missing keys {format_list(sorted(missing_keys), 3)}")
        return backbone


def parse_timm_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a timm config.json that define the network and its inputs."""
    if "architecture" not in config:
        raise ZooError("Its config.json has no `architecture`, so it is not a timm model.")
    metadata = config.get("pretrained_cfg", config)  # older config.json files are flat
    if "num_classes" in config:
        metadata = metadata | {"num_classes": config["num_classes"]}
    model_args = config.get("model_args") or {}
    return {
        "architecture": config["architecture"],
        "pretrained_cfg": {key: value for key, value in metadata.items() if key in PRETRAINED_CFG_KEYS},
        "model_args": {key: value for key, value in model_args.items() if not LOADER_ARGUMENT_PATTERN.fullmatch(key)},
    }
