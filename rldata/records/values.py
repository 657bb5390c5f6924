"""Cell values as pandas, Arrow and JSON writers leave them."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from rldata.errors import RowError


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes NaN


def is_empty(value: Any) -> bool:
    if isinstance(value, (str, bytes, list, tuple)):
        return not value
    return all(map(is_empty, value.values())) if isinstance(value, dict) else is_null(value)


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not is_null(value)}


def shown(value: Any) -> str:
    """A value for a message: short, and with control characters escaped."""
    return "binary data" if isinstance(value, bytes) else reprlib.repr(value)


def from_json_text(value: Any, what: str) -> Any:
    """A structure, which may have been stored as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        cause = f"{what} is text, but not valid JSON ({error})"
        raise RowError(cause, "Store the structure itself, or json.dumps of it", "bad value") from None


def checked_text(text: str, what: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer, log or file name takes."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            cause = f"{what} holds half of a Unicode character ({text[error.start]!a})"
            raise RowError(cause, "Restore or remove the character", "bad text") from None
    return text


def check_json(value: Any, what: str) -> None:
    """For values that a chat template will write as JSON."""
    try:
        checked_text(json.dumps(value, ensure_ascii=False), what)
    except (TypeError, ValueError, RecursionError) as error:
        raise RowError(f"{what} cannot be written as JSON ({error})", "Use plain values", "bad value") from None
