"""The OpenAPI document of a model's server."""

from typing import Any

from zoo import __version__
from zoo.errors import ZooError
from zoo.inference import TrainedModel
from zoo.preprocessing import ColumnSchema, PredictionOptions, Target
from zoo.serving.protocol import OPTION_TYPES, RequestParser
from zoo.utils.formatting import format_list

Schema = dict[str, Any]

MAX_CATEGORY_EXAMPLES = 200  # per column
STRING_SCHEMA = {"type": "string"}
FILE_SCHEMA = STRING_SCHEMA | {"format": "binary"}
COLUMN_SCHEMAS: dict[str, Schema] = {
    "number": {"type": ["number", "string", "null"]},
    "category": {"type": ["string", "number", "boolean", "null"]},
    "boolean": {"type": ["boolean", "string", "number", "null"]},
    "date": {"type": ["string", "null"], "description": "Such as 2024-01-31T18:30"},
    "time": {"type": ["string", "null"], "description": "Such as 18:30"},
    "text": {"type": ["string", "null"]},
    "image": {"type": ["string", "null"], "contentEncoding": "base64"},
}
ERROR_DESCRIPTIONS = {
    "400": "The body cannot be parsed",
    "401": "The token is missing or wrong",
    "408": "The body did not arrive within the timeout",
    "413": "The request exceeds a limit",
    "422": "An input or an option is invalid",
    "503": "The request queue is full",
}


def build_openapi_schema(model: TrainedModel, parser: RequestParser, has_token: bool) -> Schema:
    """Return the document that /openapi.json serves."""
    feature, target = model.data_spec.inputs, model.data_spec.target
    decimal = model.read_options.decimal
    columns = {name: _build_column_schema(column, decimal) for name, column in feature.schema.items()}
    outputs = target.get_output_schemas()
    prediction_names = [f"{prefix}prediction" for prefix in target.column_prefixes]
    for name in prediction_names:
        outputs[name] = outputs[name] | {"title": name.rpartition("_")[0] or format_list(model.target_columns)}
    if "explain" in target.supported_options:
        outputs["explanation"] = STRING_SCHEMA
    if _supports_option(target, "embeddings"):
        outputs["embedding"] = {"type": "array", "items": {"type": "number"}}
    schemas = {
        "Input": columns[parser.scalar_column] | STRING_SCHEMA if parser.scalar_column else _build_object(columns),
        "Prediction": _build_object(outputs, required=prediction_names),
        "DriftCount": _build_object({"column": STRING_SCHEMA, "kind": STRING_SCHEMA, "count": {"type": "integer"}}),
        "Error": _build_object({"error": STRING_SCHEMA, "field": {"type": ["string", "null"]}}, required=["error"]),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": model.name, "version": __version__, "description": f"From {feature} to {target}"},
        "security": [{"token": []}] if has_token else [],
        "paths": {
            "/predict": {"post": _build_predict_operation(parser, columns)},
            "/health": {"get": {"responses": {"200": {"description": "The model is ready"}}, "security": []}},
            "/metrics": {"get": {"responses": {"200": {"description": "Metrics in the Prometheus text format"}}}},
        },
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": schemas},
    }


def _build_predict_operation(parser: RequestParser, columns: dict[str, Schema]) -> Schema:
    target = parser.data_spec.target
    has_independent_rows = parser.data_spec.inputs.has_independent_rows
    options = {name: {"type": json_type} for name, json_type in OPTION_TYPES.items() if _supports_option(target, name)}
    inputs = _build_array("Input") | ({"maxItems": parser.limits.inputs} if has_independent_rows else {})
    request_content = _build_json_content(_build_object({"inputs": inputs, **options}, required=["inputs"]))
    if parser.image_columns:
        files = {"files": {"type": "array", "items": FILE_SCHEMA}}
        form = files if parser.scalar_column else columns | dict.fromkeys(parser.image_columns, FILE_SCHEMA)
        request_content["multipart/form-data"] = {"schema": _build_object(form | options, required=list(form))}
    response_properties = {"predictions": _build_array("Prediction"), "drift_counts": _build_array("DriftCount")}
    response_content = _build_json_content(_build_object(response_properties, required=["predictions"]))
    error_content = _build_json_content({"$ref": "#/components/schemas/Error"})
    errors = {status: {"description": text, "content": error_content} for status, text in ERROR_DESCRIPTIONS.items()}
    return {
        "summary": "A prediction for each input, in order" if has_independent_rows else "Each series' future steps",
        "parameters": [{"name": name, "in": "query", "schema": schema} for name, schema in options.items()],
        "requestBody": {"required": True, "content": request_content},
        "responses": {"200": {"description": "The rows of zoo predict", "content": response_content}, **errors},
    }


def _build_column_schema(column: ColumnSchema, decimal: str | None) -> Schema:
    """Return a column's schema. Categories are `examples`, not an `enum`, because unseen ones are valid."""
    examples = list(column.choices[:MAX_CATEGORY_EXAMPLES])
    if not examples and column.example is not None:
        examples = [column.example]
    schema = COLUMN_SCHEMAS[column.kind] | {"x-kind": column.kind, "examples": examples}
    if column.kind == "number":  # the decimal mark for string values
        schema["x-decimal"] = decimal or column.decimal or "."
    return schema


def _supports_option(target: Target, name: str) -> bool:
    """Return whether this fitted target accepts a typical value for the option. `threshold` needs two classes."""
    if name not in (*target.supported_options, "embeddings"):
        return name == "drift_counts"
    typical_value: Any = 0.9 if OPTION_TYPES[name] == "number" else 1
    try:
        target.validate_options(PredictionOptions(**{name: typical_value}))
    except ZooError:
        return False
    return True


def _build_object(properties: Schema, required: list[str] | None = None) -> Schema:
    """Return the schema of an object. By default all its properties are required."""
    return {"type": "object", "properties": properties, "required": required or list(properties)}


def _build_array(component_name: str) -> Schema:
    return {"type": "array", "items": {"$ref": f"#/components/schemas/{component_name}"}}


def _build_json_content(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
