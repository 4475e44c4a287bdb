"""From format 4 to 5, which adds options and fields. Their defaults give format 4's behavior."""

from typing import Any


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate a format 4 checkpoint in place."""
    _disable_linear_stage(checkpoint["hyper_parameters"])
    for optimizer_state in checkpoint.get("optimizer_states", []):
        _remove_group_logits(optimizer_state)
    _keep_stretching(checkpoint.get("datamodule_hyper_parameters", {}))


def migrate_config(config: dict[str, Any]) -> None:
    """Migrate a format 4 run config in place."""
    _disable_linear_stage(config["model"]["init_args"])
    if isinstance(data := config.get("data"), dict):
        _keep_stretching(data.get("init_args") or {})


def _keep_stretching(data_options: dict[str, Any]) -> None:
    if "image_size" in data_options and "channels" in data_options:  # an ImageFolderDataModule
        data_options.setdefault("resize", "stretch")


def _disable_linear_stage(model_args: dict[str, Any]) -> None:
    if "image_backbone" in model_args:  # a multimodal model
        model_args.setdefault("linear_stage", False)


def _remove_group_logits(optimizer_state: dict[str, Any]) -> None:
    """Remove a tabular ensemble's group logits, which are now a buffer, and renumber the other parameters."""
    groups = optimizer_state["param_groups"]
    for group in groups:
        if "head.group_logits" in group.get("param_names", ()):
            position = group["param_names"].index("head.group_logits")
            del group["param_names"][position], group["params"][position]
            indices = {old: new for new, old in enumerate(index for x in groups for index in x["params"])}
            state = optimizer_state["state"]
            optimizer_state["state"] = {new: state[old] for old, new in indices.items() if old in state}
            for x in groups:
                x["params"] = [indices[old] for old in x["params"]]
