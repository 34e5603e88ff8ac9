"""The cells of an Excel workbook, as the text that Excel shows."""

import datetime
import io
import re
import warnings
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

from abreast.core.errors import ConfigError, one_line
from abreast.evaluate.extras import need

Records = list[tuple[int, list[str]]]
"""The rows that are not blank, each with its number."""
_DIGITS = re.compile(r"(?:#,##)?(0+)(?:\.(0+))?(%?)")


def read_sheets(name: str, data: bytes) -> dict[str, Records]:
    """Those that are not hidden, by title."""
    library = need("openpyxl", f"Reading {name}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions that it does not read
            book = library.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return {sheet.title: _records(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except Exception as error:  # from the archive, the XML parser or the library
        raise ConfigError(
            f"{name} is no .xlsx workbook, or is damaged ({one_line(error, 120)}). Save it as .xlsx or as CSV UTF-8."
        ) from None


def _records(sheet: Any) -> Records:
    sheet.reset_dimensions()  # some programs write wrong ones
    rows = enumerate(([_text(cell) for cell in row] for row in sheet.iter_rows()), 1)
    return [(number, cells) for number, cells in rows if any(cell.strip() for cell in cells)]


def _text(cell: Any) -> str:
    """A cell with an error, such as #N/A, is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(Decimal(f"{value:.15g}" if isinstance(value, float) else value), cell.number_format or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value).replace("_x000D_", "\r").replace("\r\n", "\n")


def _number(value: Decimal, pattern: str) -> str:
    """Leading zeros, decimal places and percentages are kept. Any other format gives the plain number."""
    if not (shown := _DIGITS.fullmatch(re.split("[;_]", pattern)[0])):
        return f"{value:f}"
    digits, places, percent = len(shown[1]), len(shown[2] or ""), shown[3]
    rounded = value.scaleb(2 if percent else 0).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP, Context(prec=400))
    return f"{rounded:0{digits + (places and places + 1)}f}{percent}"
