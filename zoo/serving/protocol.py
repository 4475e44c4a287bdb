"""Parsing and validating a request to /predict. No value in a request is ever opened as a path or a URL."""

import base64
import io
import itertools
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from zoo.errors import ZooError
from zoo.preprocessing import DataSpec, PredictionOptions
from zoo.preprocessing.chunks import MAX_OUTPUT_CELLS
from zoo.preprocessing.features import image_decoding
from zoo.readers import fold_name
from zoo.utils.formatting import format_suggestion
from zoo.utils.options import get_options

JSON_TYPES = {float: "number", int: "integer", bool: "boolean", str: "string"}
ACCEPTED_PYTHON_TYPES = {"number": (int, float), "integer": (int,), "boolean": (bool,), "string": (str,)}
# The JSON type of each option. The server handles `drift_counts` itself.
OPTION_TYPES = {name: JSON_TYPES[option.value_type] for name, option in get_options(PredictionOptions).items()}
OPTION_TYPES["drift_counts"] = "boolean"
MAX_EXPLAINED_INPUTS = 100  # each explanation takes dozens of forward passes
DATA_URL_PREFIX = re.compile(r"data:[^,]{0,100};base64,")
Row = dict[str, Any]  # a value for each of the model's columns; an image is its file's bytes


@dataclass(frozen=True)
class Limits:
    """The server's resource limits, which are the `max_*` options of `zoo serve`.

    Args:
        megabytes: The maximum size of a request body.
        inputs: The maximum number of inputs in a request.
        megapixels: The maximum total size of a request's images.
        queue: The maximum number of requests in flight.
    """

    megabytes: float = 10
    inputs: int = 1000
    megapixels: float = 64
    queue: int = 256

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise ZooError(f"`max_{name}` must be above 0, not {value}.")


class RequestError(Exception):
    """An error response, with its HTTP status and the request field that caused it."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status, self.field = status, field


@dataclass(frozen=True)
class PredictRequest:
    """The validated contents of a request to /predict."""

    rows: list[Row]
    prediction_options: PredictionOptions
    returns_drift_counts: bool


class RequestParser:
    """Validates request bodies against a model's input schema and the server's limits."""

    def __init__(self, data_spec: DataSpec, limits: Limits) -> None:
        self.data_spec, self.limits = data_spec, limits
        self.column_kinds = {name: column.kind for name, column in data_spec.inputs.schema.items()}
        self.image_columns = [name for name, kind in self.column_kinds.items() if kind == "image"]
        # If the model reads only one text or image column, an input may be a string instead of an object.
        self.scalar_column = next(iter(self.column_kinds)) if data_spec.inputs.scalar_kind else None
        # For a forecast it limits the series, and only the size of the body limits their rows.
        self.max_sample_count = min(limits.inputs, max(1, MAX_OUTPUT_CELLS // data_spec.target.output_size))

    def format_field_path(self, index: int, column: str) -> str:
        """Return the path of a value in the request body, such as "inputs[1].area"."""
        return f"inputs[{index}]" if self.scalar_column else f"inputs[{index}].{column}"

    def parse_request(self, body: Any, query: Mapping[str, str]) -> PredictRequest:
        """Return the validated request, or raise RequestError. Options in `body` override those in `query`."""
        if not (isinstance(body, dict) and isinstance(inputs := body.get("inputs"), list)):
            raise RequestError(422, 'is required, and must be a list: {"inputs": [...]}', "inputs")
        fields = {name: parse_option(value) for name, value in query.items()} | body
        options = self._parse_options({name: value for name, value in fields.items() if name != "inputs"})
        max_inputs = self.max_sample_count if self.data_spec.inputs.has_independent_rows else math.inf
        if options.explain:
            max_inputs = min(max_inputs, MAX_EXPLAINED_INPUTS)
        if len(inputs) > max_inputs:
            raise RequestError(413, f"has {len(inputs):,} items. The limit is {max_inputs:,}.", "inputs")
        rows = [self._parse_row(index, item) for index, item in enumerate(inputs)]
        self._validate_images(rows)
        return PredictRequest(rows, options, bool(fields.get("drift_counts")))

    def _parse_options(self, fields: dict[str, Any]) -> PredictionOptions:
        options = {name: value for name, value in fields.items() if value is not None}
        for name, value in options.items():
            if name not in OPTION_TYPES:
                raise RequestError(422, f"is not an option.{format_suggestion(name[:80], OPTION_TYPES)}", name[:80])
            if type(value) not in ACCEPTED_PYTHON_TYPES[OPTION_TYPES[name]]:
                raise RequestError(422, f"must be of type {OPTION_TYPES[name]}.", name)
        options.pop("drift_counts", None)
        for name, value in options.items():  # one at a time, so that the error can name its field
            try:
                self.data_spec.target.validate_options(PredictionOptions(**{name: value}))
            except ZooError as error:
                raise RequestError(422, str(error).removeprefix(f"`{name}` "), name) from error
        return PredictionOptions(**options)

    def _parse_row(self, index: int, item: Any) -> Row:
        if self.scalar_column and isinstance(item, str | bytes):
            item = {self.scalar_column: item}
        if not isinstance(item, dict):
            expected = "a string" if self.scalar_column else "an object with a value for each column"
            raise RequestError(422, f"must be {expected}.", f"inputs[{index}]")
        if not self.column_kinds.keys() <= item.keys():  # match names ignoring case and spacing, as in a file
            folded = {fold_name(name): value for name, value in item.items()}
            item = {name: folded[fold_name(name)] for name in self.column_kinds if fold_name(name) in folded} | item
        row = {}
        for name in self.column_kinds:
            try:
                row[name] = self._parse_cell(item, name)
            except ValueError as error:
                message = "is not valid Unicode." if isinstance(error, UnicodeError) else str(error)
                raise RequestError(422, message, self.format_field_path(index, name)) from error
        return row

    def _parse_cell(self, item: Row, name: str) -> Any:
        """Return the value of column `name`, or raise ValueError."""
        if name not in item:
            raise ValueError("is required. Send null for a missing value.")
        value = item[name]
        is_image = self.column_kinds[name] == "image"
        if is_image and (value or self.scalar_column):
            return value if isinstance(value, bytes) else _decode_base64(value)
        if isinstance(value, dict | list | bytes):
            raise ValueError("must be a string, a number, true, false or null.")
        if isinstance(value, str) and not value.isascii():
            value.encode()  # raises UnicodeError for a lone surrogate, which JSON can escape
        return None if is_image else value

    def _validate_images(self, rows: list[Row]) -> None:
        """Raise RequestError if an image header is invalid or the images exceed the pixel limit. Decode nothing."""
        max_pixels = self.limits.megapixels * 1e6
        pixel_count = 0.0
        for index, name in itertools.product(range(len(rows)), self.image_columns):
            if rows[index][name] is None:
                continue
            field = self.format_field_path(index, name)
            try:
                with image_decoding.open_image(io.BytesIO(rows[index][name])) as image:
                    assert isinstance(image, Image.Image)
                    pixel_count += image.width * image.height
            except image_decoding.ImageDecodeError as error:
                if not isinstance(error.__cause__, Image.DecompressionBombError):
                    raise RequestError(422, f"{error}.", field) from error
                pixel_count = math.inf
            if pixel_count > max_pixels:
                raise RequestError(413, f"exceeds the request's limit of {max_pixels:,.0f} pixels.", field)


def parse_option(value: str) -> Any:
    """Parse a query or form value as a number or boolean; return any other value unchanged."""
    try:
        return json.loads(value.lower())
    except (ValueError, RecursionError):
        return value


def _decode_base64(value: object) -> bytes:
    """Return the bytes of a base64 string or `data:` URL, or raise ValueError."""
    if isinstance(value, str):
        prefix = DATA_URL_PREFIX.match(value)
        with suppress(ValueError):
            return base64.b64decode("".join(value[prefix.end() if prefix else 0 :].split()), validate=True)
    raise ValueError("must be an image file's contents in base64, not its path or URL.")
