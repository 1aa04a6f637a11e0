"""Plain-text formatting of query results and numbers. Every command imports it, so it is light."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

from rich.cells import cell_len

from orchestrator.output_files import format_csv

_CONTROL_ESCAPES = {
    code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)
}


def escape_control_characters(text: str) -> str:
    """Replace control characters and line separators by their Python escape sequences."""
    return text if text.isprintable() else text.translate(_CONTROL_ESCAPES)


def format_rows(style: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format rows of arbitrary values.

    Args:
        style: "csv", "json", or "table" for aligned text in which each row is one whole line.
        columns: The column names.
        rows: One value for each column.
    """
    if style == "json":
        records = [dict(zip(columns, map(_convert_to_json, row), strict=True)) for row in rows]
        return json.dumps(records, default=str) + "\n"
    return format_csv(columns, rows) if style == "csv" else _align_rows(columns, rows)


def format_percent(accuracy: float | None) -> str:
    """Format an accuracy from 0 to 1 as a percentage without the sign, and None as a dash."""
    return "-" if accuracy is None else f"{100 * accuracy:.2f}"


def format_duration(seconds: float | None) -> str:
    """Format a duration as H:MM:SS, and None as "unknown"."""
    return "unknown" if seconds is None else str(timedelta(seconds=round(seconds)))


def format_searched_values(row: Mapping[str, Any], space: Iterable[str]) -> str:
    """Format the values in `row` of the parameters in `space` as name=value pairs."""
    return " ".join(f"{name}={_format_parameter_value(row[name])}" for name in space)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun in the singular or plural: "1 run", "2,000 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _align_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    # Query results can be large, and `tabulate` takes several times as long on them.
    padded_columns = []
    for values in zip(columns, *rows, strict=True):
        texts = list(map(_format_value, values))
        widths = [len(text) if text.isascii() else cell_len(text) for text in texts]
        max_width = max(widths)
        cells = [
            text + " " * (max_width - width) for text, width in zip(texts, widths, strict=True)
        ]
        padded_columns.append([cells[0], "-" * max_width, *cells[1:]])
    return "".join("  ".join(cells).rstrip() + "\n" for cells in zip(*padded_columns, strict=True))


def _format_parameter_value(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value).lower()


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else escape_control_characters(str(value))


def _convert_to_json(value: Any) -> Any:
    """Return `value` with strings as keys, and with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    return value
