"""From format 3 to 4, which renames fields, weights and class paths.

The fields that format 4 adds have defaults that give format 3's behavior.
"""

import re
from typing import Any

CLASS_PATHS = {
    "zoo.models.MuonAdamW": "zoo.optim.MuonAdamW",
    "zoo.models.optimization.ReduceLROnPlateau": "zoo.optim.ReduceLROnPlateau",
}
SPLIT_FIELDS = {"trained_on": "train_keys", "inherited": "inherited_keys"}
TEXT_FIELDS = {"most_tokens": "max_vocab_size", "rarest": "min_frequency"}
NUMBER_FORMAT_FIELDS = {"largest_share": "max_fraction"}
FIELDS = {  # by type name
    "Columns": {
        "na_codes": "na_category_columns",
        "missing_shares": "missing_fractions",
        "usual_ranges": "quantile_ranges",
        "rows": "row_count",
    },
    "Labels": {"samples": "sample_count"},
    "Number": {"largest": "max_value", "ranges": "intervals"},
    "Text": TEXT_FIELDS,
    "PretrainedText": TEXT_FIELDS,
    "OutputText": TEXT_FIELDS | {"stretch": "max_length_ratio"},
}
# Patterns of weight names, by an option that identifies the models, and subclasses, that have them.
WEIGHT_NAMES = {
    "backbone_lr_factor": {
        r"encoder\.((?!body)\w+\.)?body\.": r"encoder.\2backbone.",
        r"encoder\.table\.head\.shares$": "encoder.table.head.group_logits",
    },
    "members": {r"head\.shares$": "head.group_logits"},
    "word_dropout": {
        r"bag\.rarity$": "bag.idf",
        r"bag\.share$": "bag.blend_weight",
        r"blocks\.(\d+)\.onwards\.": r"blocks.\2.forward_rnn.",
        r"blocks\.(\d+)\.backwards\.": r"blocks.\2.reverse_rnn.",
    },
}


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Migrate a format 3 checkpoint in place."""
    entry = checkpoint["zoo"]
    entry["split"] = _rename_keys(entry["split"], SPLIT_FIELDS)
    entry["description"] = {role: _rename_fields(stored) for role, stored in entry["description"].items()}
    for option in checkpoint["hyper_parameters"].keys() & WEIGHT_NAMES.keys():
        _rename_weights(checkpoint, WEIGHT_NAMES[option])


def migrate_config(config: dict[str, Any]) -> None:
    """Migrate a format 3 run config in place."""
    for section in ("optimizer", "lr_scheduler"):
        if isinstance(spec := config.get(section), dict) and spec.get("class_path") in CLASS_PATHS:
            spec["class_path"] = CLASS_PATHS[spec["class_path"]]


def _rename_keys(fields: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _rename_fields(stored: dict[str, Any]) -> dict[str, Any]:
    """Return features or targets, given as {type name: fields}, with format 4's field names."""
    renamed = {name: _rename_keys(fields, FIELDS.get(name, {})) for name, fields in stored.items()}
    for type_name, fields in renamed.items():
        if type_name == "Mixed":
            fields["parts"] = _rename_fields(fields["parts"])
        elif type_name == "Joined":
            fields["members"] = list(map(_rename_fields, fields["members"]))
        elif type_name == "Number":
            fields["format"] = _rename_keys(fields["format"], NUMBER_FORMAT_FIELDS)
        elif type_name == "Columns":
            fields["formats"] = {
                column: _rename_keys(column_format, NUMBER_FORMAT_FIELDS)
                for column, column_format in fields["formats"].items()
            }
    return renamed


def _rename_weights(checkpoint: dict[str, Any], patterns: dict[str, str]) -> None:
    def rename(name: str) -> str:
        for pattern, replacement in patterns.items():
            name = re.sub(rf"^(network\.)?{pattern}", rf"\g<1>{replacement}", name)
        return name

    # Weight averaging stores the second.
    for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
        checkpoint[key] = {rename(name): weight for name, weight in checkpoint[key].items()}
    for state in checkpoint.get("optimizer_states", []):
        for group in state["param_groups"]:
            if "param_names" in group:  # an optimizer matches its state by the order of the names
                pairs = sorted(zip(map(rename, group["param_names"]), group["params"], strict=True))
                group["param_names"] = [name for name, _ in pairs]
                group["params"] = [index for _, index in pairs]
