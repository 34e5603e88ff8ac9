"""Rows from CSV, TSV, JSON lines, Parquet and Excel, however they were saved. Every cell stays text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from abreast.core.errors import ConfigError, brief, one_line
from abreast.core.notices import notice
from abreast.evaluate.extras import need
from abreast.evaluate.workbooks import Records, read_sheets
from abreast.system.files import decode_user_text

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20
_SAMPLE = 1 << 16
_MAX_CELL_LENGTH = 2**31 - 1
_XLSX, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b"))
_CHINESE = {"问题": "question", "题目": "question", "题干": "question", "答案": "answer", "正确答案": "answer"}
_OPTION = re.compile(r"(?:选项 ?|(?:option|choice|answer)(?:[ _]|(?=[a-j1-9]$)))?\(?([a-z]|(?<=.)[1-9])[.)]?(?:选项)?")


class Source(NamedTuple):
    name: str
    """As messages give it."""
    data: bytes

    def text(self) -> str:
        if self.data.startswith((_XLSX, _XLS)):
            raise ConfigError(
                f"{self.name} is an archive, or an old or encrypted workbook. Save it as .xlsx without a password, or "
                "as CSV UTF-8."
            )
        return decode_user_text(self.data, self.name)


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]
    """By ``column_name``. Each is a string, or in JSON and Parquet also a list."""


def column_name(header: str) -> str:
    """Lower case, but for an option's letter."""
    name = unicodedata.normalize("NFKC", header).translate(_INVISIBLE).strip().lower()
    if option := _OPTION.fullmatch(name):
        return ascii_uppercase[int(option[1]) - 1] if option[1].isdigit() else option[1].upper()
    return _CHINESE.get(name, name)


def read_rows(source: Source, wanted: Collection[str], columns: Sequence[str] = (), tidy: bool = False) -> list[Row]:
    """The header is the first row with a ``wanted`` column. ``tidy`` strips cells; a benchmark's stay as they are."""
    if source.data.startswith(b"PAR1"):
        rows = list(_parquet(source))
    elif source.data.startswith(_XLSX):
        rows = list(_workbook(source, wanted, columns))
    else:
        text = source.text()
        is_json = Path(source.name).suffix.lower() in (".json", ".jsonl", ".ndjson")
        if is_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
            rows = list(_json(source.name, text))
        else:
            rows = list(_delimited(source.name, text.rstrip("\x1a"), wanted, columns, tidy))
    if not rows:
        raise ConfigError(f"{source.name} holds no rows of data. Check that it is the right file, and is whole.")
    if tidy:
        for row in rows:
            row.cells.update({key: cell.strip() for key, cell in row.cells.items() if isinstance(cell, str)})
    return rows


def _cell(value: Any) -> Any:
    if isinstance(value, list):
        return [each if isinstance(each, str) else json.dumps(each, default=str) for each in value]
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise ConfigError(f'{where}: {brief(record)} is not an object. Write it like {{"question": "...", ...}}.')
    cells = {column_name(key): _cell(value) for key, value in record.items()}
    if len(cells) < len(record):
        raise ConfigError(f"{where}: two of the keys {brief(list(record))} name one column. Keep one.")
    try:
        json.dumps(cells, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"{where}: {error.object[error.start]!r} is half a character. Fix the text.") from None
    return Row(where, cells)


def _parquet(source: Source) -> Iterator[Row]:
    parquet = need("pyarrow.parquet", f"Reading {source.name}")
    try:
        records = parquet.ParquetFile(io.BytesIO(source.data)).read(use_threads=False).to_pylist()
    except (ValueError, OSError) as error:
        raise ConfigError(f"{source.name} is damaged ({one_line(error)}). Delete it, and fetch it again.") from None
    return (_row(f"{source.name}, row {number}", record) for number, record in enumerate(records, 1))


def _json(name: str, text: str) -> Iterator[Row]:
    """One object a line, objects that were printed over several lines, or a list of them."""
    decoder = json.JSONDecoder(strict=False, parse_float=str, parse_int=str, parse_constant=lambda _: None)
    gap, place, line = re.compile(r"[\s\ufeff,\x1a]*"), 0, 1
    while (start := gap.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", place, start)
        try:
            value, place = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "it nests too deeply"
            line = getattr(error, "lineno", line) if text[start] == "[" else line
            raise ConfigError(
                f"{name}, line {line}: this is not JSON ({cause}). Fix it, so that it is one whole object."
            ) from None
        if isinstance(value, list):
            yield from (_row(f"{name}, entry {number}", each) for number, each in enumerate(value, 1))
        else:
            yield _row(f"{name}, line {line}", value)
        line += text.count("\n", start, place)


def _records(text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with the line on which it starts. A fault's message is that line."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _find_header(name: str, text: str, wanted: Collection[str]) -> tuple[int, str]:
    """Its line and delimiter. Title rows may come before it, and Excel's ``sep=;``."""
    best, lines = (0, 0, ","), text[:_SAMPLE].split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + ' "')]
    for number, line in filled[:_TITLE_ROWS]:
        for delimiter in _DELIMITERS:
            names = {column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
            best = max(best, (len(names & set(wanted)), number, delimiter), key=lambda found: found[0])
    if not best[0]:
        start = (
            f"line {filled[0][0]}: it starts with {brief(filled[0][1])}, and" if filled else "line 1: it is empty, so"
        )
        raise ConfigError(f"{name}, {start} no row names the columns. Add a header with {', '.join(wanted)}.")
    return best[1:]


def _delimited(name: str, text: str, wanted: Collection[str], columns: Sequence[str], tidy: bool) -> Iterator[Row]:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{name}, line {line}: it holds a zero byte, so it is damaged or not text. Save it as CSV.")
    csv.field_size_limit(_MAX_CELL_LENGTH)
    first, delimiter = (1, "\t" if name.endswith(".tsv") else ",") if columns else _find_header(name, text, wanted)
    text = "\n" * (first - 1) + text.split("\n", first - 1)[-1]
    try:
        try:
            records = list(_records(text, delimiter, strict=True, skipinitialspace=tidy))
            tabs = [line.count("\t") for line in text.split("\n") if line.strip()]
            if delimiter == "\t" and len(set(tabs)) == 1 and len(records) < len(tabs):
                raise csv.Error  # each line is a whole row, so what joined some was no quoting
        except csv.Error:
            if delimiter != "\t":
                raise
            records = list(_records(text, delimiter, quoting=csv.QUOTE_NONE))  # many programs never quote in TSV
    except csv.Error as error:
        raise ConfigError(
            f'{name}, line {error}: a quotation mark is not closed, or text follows it. Inside quotes, write " as "".'
        ) from None
    yield from _table(f"{name}, line", records, columns, f"Put quotes around a cell that holds {delimiter!r}.")


def _workbook(source: Source, wanted: Collection[str], columns: Sequence[str]) -> Iterator[Row]:
    """The first sheet that has the most of the ``wanted`` columns."""
    found = []
    for title, records in read_sheets(source.name, source.data).items():
        counts = [len({*map(column_name, cells)} & {*wanted}) for _, cells in records[:_TITLE_ROWS]]
        if counts and (columns or max(counts)):
            found.append((0, title, records) if columns else (max(counts), title, records[counts.index(max(counts)) :]))
    if not found:
        raise ConfigError(f"In {source.name}, no row names the columns. Add a header with {', '.join(wanted)}.")
    most, title, records = max(found, key=lambda sheet: sheet[0])
    if others := [other for count, other, _ in found if count == most and other != title]:
        notice(f"only the sheet {title!r} of {source.name} is read, not {brief(others)}. Give each a file of its own.")
    return _table(f"{source.name}, sheet {title!r}, row", records, columns, "Name the column, or empty the cell.")


def _table(place: str, records: Records, columns: Sequence[str], fix: str) -> Iterator[Row]:
    """Without ``columns``, the first record is the header."""
    first, header = (1, columns) if columns else records.pop(0)
    names = [column_name(cell) for cell in header]
    if twice := [each for each in names if each and names.count(each) > 1]:
        raise ConfigError(f"{place} {first}: the column {twice[0]!r} is there twice. Rename one.")
    while names and not names[-1]:
        names.pop()
    for line, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise ConfigError(f"{place} {line}: it has {len(cells)} cells for {len(names)} columns. {fix}")
        if [column_name(cell[:64]) for cell in cells[: len(names)]] != names:  # joined files repeat their header
            yield Row(f"{place} {line}", dict(zip(names, cells + [""] * len(names), strict=False)))
