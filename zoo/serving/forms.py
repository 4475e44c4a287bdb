"""Converting a multipart form to the equivalent JSON request body."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request

from zoo.preprocessing.features.column_types import ID_NAME_PATTERN
from zoo.readers import fold_name
from zoo.readers.table import MAX_COLUMNS
from zoo.serving.protocol import OPTION_TYPES, RequestError, RequestParser, parse_option
from zoo.utils.formatting import format_suggestion

FormField = tuple[str, str | bytes]  # a name, and a text value or an uploaded file's contents
NAME_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A"})  # applied by browsers and curl


async def read_form(request: Request, body: bytes, max_inputs: int) -> list[FormField]:
    """Return the fields of the multipart `body`, in order."""

    async def receive_body() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, receive_body).form(
            max_files=max_inputs + 1, max_fields=max_inputs + MAX_COLUMNS, max_part_size=len(body)
        ) as form:
            return [
                (name, value if isinstance(value, str) else await value.read()) for name, value in form.multi_items()
            ]
    except (HTTPException, ValueError) as error:
        raise RequestError(400, f"is not a valid form: {error}", "body") from error


class FormConverter:
    """Classifies each form field as an input or an option, and rejects any other field."""

    def __init__(self, parser: RequestParser, target_columns: list[str]) -> None:
        self.parser = parser
        self.target_keys = set(map(fold_name, target_columns))
        self.columns_by_key = {
            fold_name(spelling): column
            for column in parser.column_kinds
            for spelling in (column, column.translate(NAME_ESCAPES))
        }
        if column := parser.scalar_column:
            aliases = ("inputs", "files", parser.column_kinds[column])
            self.columns_by_key |= dict.fromkeys(aliases, column)

    def build_body(self, fields: list[FormField]) -> dict[str, Any]:
        """Return one row or, for a single text or image column, one input per field."""
        options: dict[str, Any] = {}
        row: dict[str, str | bytes] = {}
        inputs: list[str | bytes] = []
        for name, value in fields:
            column = self._find_column(name, value)
            if column in row or name in options:
                raise RequestError(422, "occurs more than once in the form.", name)
            if column is None:
                if name in OPTION_TYPES:
                    options[name] = parse_option(value) if isinstance(value, str) else value
                elif not self._is_row_metadata(name, value):
                    suggestion = format_suggestion(name[:80], [*self.parser.column_kinds, *OPTION_TYPES])
                    raise RequestError(422, f"is neither an input nor an option.{suggestion}", name[:80])
            elif isinstance(value, bytes) and column not in self.parser.image_columns:
                raise RequestError(422, "must be a text field, not a file.", name)
            elif self.parser.scalar_column:
                inputs.append(value)
            else:
                row[column] = value
        if self.parser.scalar_column and not inputs:
            raise RequestError(400, f"is a form with no {self.parser.scalar_column!r} field.", "body")
        return {"inputs": inputs or [row], **options}

    def _find_column(self, name: str, value: str | bytes) -> str | None:
        """Return the model's column for a field. An image model accepts files under any name."""
        if name in self.parser.column_kinds:
            return name
        if isinstance(value, bytes) and self.parser.scalar_column in self.parser.image_columns:
            return self.parser.scalar_column
        return self.columns_by_key.get(fold_name(name))

    def _is_row_metadata(self, name: str, value: str | bytes) -> bool:
        """Return whether a field is the row's identifier or target, which no model reads."""
        return isinstance(value, str) and bool(ID_NAME_PATTERN.search(name) or fold_name(name) in self.target_keys)
