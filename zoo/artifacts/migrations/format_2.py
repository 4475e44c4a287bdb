"""From format 2 to 3, which stores how columns are parsed and nests backbones in an encoder."""

import re
from typing import Any

FINETUNING_DEFAULTS = {
    "finetune": "auto",
    "backbone_lr_factor": 0.1,
    "input_size": None,
    "freeze_batchnorm": True,
    "two_stages": False,
    "small_grey": True,
}
SCRATCH_VIT_DEFAULTS = {
    "patch_size": None,
    "width": 96,
    "depth": 2,
    "heads": 3,
    "mlp_ratio": 2.0,
    "dropout": 0.0,
    "stem": [32, 64],
}
LAST_YEAR = 2076  # of two-digit years, as dateutil parsed them under formats 1 and 2
BACKBONE_KEY = re.compile(r"^(network\.)?(?=(body|normalise)\.)")


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate a format 2 checkpoint in place."""
    entry, model_args = checkpoint["zoo"], checkpoint["hyper_parameters"]
    _add_model_args(model_args)
    for stored in entry["description"].values():
        for type_name, fields in stored.items():
            _add_parsing_rules(type_name, fields, checkpoint["datamodule_hyper_parameters"])
    entry["split"] |= dict.fromkeys(["signatures", "groups"], entry["split"]["inherited"][:0])
    if model_args.get("backbone"):
        _move_backbone_into_encoder(checkpoint)


def migrate_config(config: dict[str, Any]) -> None:
    """Migrate a format 2 run config in place."""
    _add_model_args(config["model"]["init_args"])


def _add_model_args(model_args: dict[str, Any]) -> None:
    """Set each added option to format 2's behavior, and reset the options that had no effect."""
    added: dict[str, Any] = {"metrics": None}
    if "ratios" in model_args:
        added["extrapolate"] = False
    if "word_dropout" in model_args:
        added |= {"bag_of_words": False, "pooling": "mean"}
    if "backbone" in model_args:
        added["small_grey"] = False
    if "patch_size" in model_args and model_args.get("backbone"):
        model_args |= SCRATCH_VIT_DEFAULTS
    elif "patch_size" in model_args:
        model_args |= FINETUNING_DEFAULTS
        model_args["epochs_per_10k"] = model_args.get("epochs_per_10k") or 23
    model_args |= added | model_args


def _add_parsing_rules(type_name: str, fields: dict[str, Any], data_args: dict[str, Any]) -> None:
    number_format = {"decimal": data_args.get("decimal"), "has_thousands": True, "percent": 1, "largest_share": None}
    if type_name in ("Columns", "Images", "Text", "OutputText"):
        fields["reader_version"] = 2
    if type_name == "Columns":
        kinds, categories = fields["kinds"], fields["categories"]
        fields["formats"] = {name: number_format for name in kinds if kinds[name] == "number"}
        for name, day_first in fields.pop("day_first").items():
            fields["formats"][name] = {"day_first": day_first, "last_year": LAST_YEAR}
        fields["na_codes"] = [name for name in categories if "NA" in categories[name]]
        fields["usual_ranges"] = [[edges[0], edges[-1]] for edges in fields["edges"]]
    elif type_name == "Number":
        fields["format"] = number_format
    elif type_name == "Labels":
        fields["separator"] = data_args.get("label_separator")
        has_brackets = any(name.startswith("[") for name in fields["names"])
        fields["brackets"] = "text" if has_brackets else "names"


def _move_backbone_into_encoder(checkpoint: dict[str, Any]) -> None:
    def rename_key(key: str) -> str:
        return BACKBONE_KEY.sub(r"\1encoder.", key)

    # Weight averaging stores the second.
    for name in checkpoint.keys() & {"state_dict", "current_model_state"}:
        checkpoint[name] = {rename_key(key): value for key, value in checkpoint[name].items()}
    for state in checkpoint.get("optimizer_states", []):
        for group in state["param_groups"]:
            if "param_names" in group:
                group["param_names"] = list(map(rename_key, group["param_names"]))
