"""Find a table's header, and split CSV into rows and rejected lines. PyArrow does the splitting."""

import collections
import csv
import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rme_jax.errors import InputError
from rme_jax.survey.read.tables import HEAD_ROWS, Table, are_few, name_key

MAX_COLUMNS = 20_000
Known = Callable[[str], bool]  # whether a cell is the name of a column that the caller looks for

_MEASUREMENT = re.compile(r"\s*(?:-[0-9]+(?:[.,][0-9]*)?|[0-9]+[.,][0-9]+)\s*")
_TOO_FEW, _TOO_MANY = "fewer cells than the header", "more cells than the header"


def find_header(rows: Sequence[Sequence[str]], known: Known) -> tuple[tuple[int, int], int, bool]:
    """A score for these first rows, the row where the table starts, and whether that row is a header.

    The score is the header's number of known names, then of filled cells. It picks the separator and the sheet.
    """
    best, start, headed = (0, 0), 0, False
    widest = max((sum(bool(cell.strip()) for cell in row) for row in rows), default=0)
    for index, row in enumerate(rows):
        cells = {cell.strip() for cell in row} - {""}
        wanted = sum(map(known, cells))
        if wanted < max(2, len(cells) / 2) and any(map(_MEASUREMENT.fullmatch, cells)) and 2 * len(row) > widest > 1:
            if not best[0] and 2 * best[1] <= widest:  # only titles stand above the first measurements
                return (0, widest), index, False
            if best[0] > 1:
                break
        elif (score := (wanted, sum(not cell.isdigit() for cell in cells))) > best:
            best, start, headed = score, index, True
    return best, start, headed


def read_delimited(text: str, source: str, known: Known) -> Table:
    """The table in a text with commas, semicolons, tabs or bars between its cells."""
    if "\0" in text[:16]:
        raise InputError(f'{source} is not UTF-8 text: save it as "CSV UTF-8" or as .xlsx')
    *head, rest = [*text.split("\n", HEAD_ROWS), ""][: HEAD_ROWS + 1]
    heads = {mark: [_cells(line, mark) for line in head] for mark in ",;\t|" if mark == "," or mark in "".join(head)}
    headers = {mark: find_header(rows, known) for mark, rows in heads.items()}
    separator = max(reversed(headers), key=lambda mark: headers[mark][0])  # a comma loses ties: it may be decimal
    (_, filled), start, headed = headers[separator]
    if not filled:
        raise InputError(f"{source} is empty")
    rows = heads[separator][start:]
    widths = collections.Counter(len(row) for row in rows[headed:] if any(row))
    usual = max(widths, key=widths.__getitem__, default=0)
    header = rows[0] if headed else [str(number + 1) for number in range(usual)]
    if max(len(header), usual) > MAX_COLUMNS:
        raise InputError(f"{source} is past the limit of {MAX_COLUMNS:,} columns")

    body = "\n".join([*head[start + headed :], *[rest] * (text.count("\n") >= HEAD_ROWS)]).rstrip("\n") + "\n"
    body = _without_stray_quotes(body, separator, len(header)) if '"' in body else body
    cells, index, faults = _split(body, separator, len(header), max(usual, len(header)))
    lines = index + start + headed + 1
    table = tidy(Table(cells, lines, source, separator, headed=headed), header)
    ends_the_file = len(table) and table.lines[-1] == lines[-1] and index[-1] > max(faults, default=-1)
    if ends_the_file and not text.endswith("\n") and _ends_early(table):
        faults[int(index[-1])], table = "last line cut short", table.rows(np.arange(len(table) - 1))
    if not are_few(len(faults), len(table) + len(faults)):
        first = min(faults)
        raise InputError(
            f"{source}, line {first + start + headed + 1}: {faults[first]}, which has {len(header)} "
            f"({len(faults):,} of {len(table) + len(faults):,} lines cannot be read)"
        )
    return dataclasses.replace(table, skipped=table.skipped | collections.Counter(faults.values()))


def tidy(table: Table, header: Sequence[str]) -> Table:
    """Name the columns, and leave out blank rows, blank columns and repeats of the header."""
    header, cells = [name.strip() for name in header], table.cells
    keys = [name_key(name) for name in header]
    first = next((index for index, key in enumerate(keys) if key), 0)
    repeats = np.zeros(len(table), bool)
    if table.headed:
        lead = pc.utf8_lower(pc.utf8_trim(cells[first], " \ufeff"))
        for row in np.flatnonzero(pc.is_in(lead, pa.array([name.lower() for name in header if name], pa.string()))):
            again = [name_key(column[row].as_py()) for column in cells.columns]
            repeats[row] = again == keys
            if again != keys and 2 * len(set(again) & set(keys) - {""}) > len(keys) > 1:
                raise InputError(f"{table.source}, line {table.lines[row]}: other columns begin here: split the file")
    blank = np.arange(len(table))
    for column in cells.columns:  # few rows survive the first, so a wide table costs no more than a narrow one
        if len(blank):
            blank = blank[_is_blank(column.take(blank))]
    kept = [index for index, name in enumerate(header) if name or not _is_blank(cells[index]).all()]
    table = dataclasses.replace(
        table,
        cells=cells.select(kept).rename_columns([header[index] for index in kept]),
        skipped={"repeated header": int(repeats.sum())} if repeats.any() else {},
    )
    repeats[blank] = True
    return table.rows(np.flatnonzero(~repeats)) if repeats.any() else table


def _is_blank(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""), bool)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # one enormous cell: this is not the separator
        return []


def _without_stray_quotes(body: str, separator: str, width: int) -> str:
    """Remove quotes that open a cell and would swallow whole rows before they close. A note of several lines stays."""
    lines = pc.split_pattern(pa.array([body], pa.large_string()), "\n").flatten()
    opens = pc.match_substring_regex(lines, rf'(?:^|[{separator}]) *"(?:[^"]|"")*$').to_numpy(False)
    odd = np.flatnonzero(pc.count_substring(lines, '"').to_numpy() % 2)
    if not opens[odd].any():
        return body
    whole = np.append(pc.count_substring(lines, separator).to_numpy() >= width - 1, False)
    stray, closed = np.zeros(len(lines), bool), -1
    for line, end in zip(odd, [*odd[1:], -1], strict=True):
        if line > closed and opens[line]:
            stray[line] = end < 0 or whole[line : end + 1].sum() > 1
            closed = closed if stray[line] else end
    return "\n".join(pc.if_else(stray, pc.replace_substring(lines, '"', ""), lines).to_pylist())


def _split(body: str, separator: str, named: int, width: int) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
    """The rows, cut or padded to `named` cells; their indices among the lines; and why others were rejected."""
    rejects: dict[int, list[str]] = {}

    def reject(row: pyarrow.csv.InvalidRow) -> str:
        rejects[row.number - 1] = _cells(row.text, separator)
        return "skip"

    names = [str(index) for index in range(width)]
    cells = pyarrow.csv.read_csv(
        pa.BufferReader(body.replace(f'{separator} "', f'{separator}"').encode()),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 25),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=reject
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    index = np.delete(np.arange(len(cells) + len(rejects)), list(rejects))
    spilt = np.zeros(len(cells), bool)
    for column in cells.columns[named:]:
        spilt |= ~_is_blank(column)
    faults = dict.fromkeys(index[spilt].tolist(), _TOO_MANY)
    cells, index = cells.select(range(named)).filter(~spilt) if width > named else cells, index[~spilt]

    # Some writers leave out a row's last cells if they are blank. A line that lacks a cell which is always filled
    # was cut short.
    rejects = {line: row for line, row in rejects.items() if "".join(row).strip()}
    short = collections.Counter(len(row) for row in rejects.values())
    needed = named
    while rejects and needed > 1 and (_is_blank(cells[needed - 1]) > _is_blank(cells[0])).any():
        needed -= 1
    needed = min([needed, *(size for size, count in short.items() if size > 2 and not are_few(count, len(index)))])
    faults |= {line: _TOO_FEW for line, row in rejects.items() if len(row) < needed}
    faults |= {line: _TOO_MANY for line, row in rejects.items() if "".join(row[named:]).strip()}
    if needed < named and are_few(sum(len(row) > width for row in rejects.values()), len(index)):
        # A stray separator has pushed a cell into a last column that is otherwise blank.
        faults |= {line: _TOO_MANY for line, row in rejects.items() if len(row) > width and row[named - 1].strip()}
    if padded := {line: (row + [""] * named)[:named] for line, row in rejects.items() if line not in faults}:
        more = pa.table([pa.array(column) for column in zip(*padded.values(), strict=True)], names[:named])
        order = np.argsort(index := np.append(index, list(padded)))
        cells, index = pa.concat_tables([cells, more]).take(order), index[order]
    return cells, index, faults


def _ends_early(table: Table) -> bool:
    """Whether the file's last cell is the start of a number like those above it, as a power cut leaves one."""
    *above, last = (cell.strip() for cell in table.cells[-1][-1000:].to_pylist())
    whole, shortest = (min(map(size, above), default=0) for size in (lambda cell: len(cell.partition(".")[0]), len))
    if len(above) < 10 or not re.fullmatch(r"-|-?[0-9.]+", last) or not all(map(_MEASUREMENT.fullmatch, above)):
        return False
    strongest = min(abs(float(cell.replace(",", "."))) for cell in above)
    lost_digit = re.fullmatch(r"-[0-9]+", last) is not None and -int(last) < min(15, strongest / 2)
    return lost_digit or len(last) < max(whole, shortest - 2)
