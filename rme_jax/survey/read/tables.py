"""A table whose cells stay text until a column is asked for as numbers, so that it can be written back unchanged."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from rme_jax.errors import InputError
from rme_jax.files import StrPath, atomic_write

MISSING = ("", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "na", "n/a", "#n/a", "nan", "null", "none", "-inf")
# The phrase must begin a word, as "Unlimited Network" is an operator. "<-140" is a level below the receiver's range.
NO_SERVICE = (
    r"(?i)(?:.*[\W_])?"
    r"(?:(?:no|out[\W_]*of|limited)[\W_]*(?:service|signal|network|coverage|cell)|emergency.*only|searching).*"
    r"|not heard|<=? *-[0-9].*"
)
HEAD_ROWS = 100  # the header and the decimal mark are looked for among these
_UNIT = r"(?i)\s*(?:dbm|db|[kmg]?hz|m|°)$"
_ANGLE = r"^([-NSEW]?) *{0} *° *(?:{0} *['\u2019\u2032] *(?:{0} *[\"'\u2019\u201d\u2032]*)?)? *([NSEW]?)$"


def name_key(name: str) -> str:
    """What two spellings of one column name share: no case, punctuation or unit.

    >>> name_key(" RSRP (dBm)"), name_key("Cell_ID")
    ('rsrp', 'cellid')
    """
    return re.sub(r"[\W_]", "", re.sub(r"(?i)(?<=.)[(\[](?:dbm|db|m|deg|degrees|°)[)\]]\s*$", "", name)).casefold()


def are_few(bad: int, lines: int) -> bool:
    """Whether the bad lines are few enough to skip. More of them mean that the file's layout was misread."""
    return bad <= max(3, lines // 20) and 2 * bad < max(lines, 1)


@dataclasses.dataclass(frozen=True)
class Table:
    """The rows of one file or sheet."""

    cells: pa.Table  # text, with no nulls
    lines: Int[np.ndarray, "rows"]  # where each row stands in the file
    source: str  # names the file in messages
    separator: str = ","
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)  # lines that are no rows, by reason
    headed: bool = True  # False if the columns are named by their numbers
    part: str = ""  # the name of its file or sheet, among others

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The header, as written."""
        return self.cells.column_names

    def rows(self, chosen: np.ndarray) -> "Table":
        """The rows with these indices."""
        return dataclasses.replace(self, cells=self.cells.take(chosen), lines=self.lines[chosen])

    def with_column(self, name: str, text: str) -> "Table":
        """With one more column of this text, unless it has one of that name."""
        if name_key(name) in self._by_key or not self.headed:
            return self
        return dataclasses.replace(self, cells=self.cells.append_column(name, pa.repeat(pa.scalar(text), len(self))))

    def frame(self, without: Iterable[str | None] = ()) -> pd.DataFrame:
        """The cells as text."""
        left_out = set(without)
        kept = [index for index, column in enumerate(self.columns) if column not in left_out]
        frame = pd.DataFrame({index: self.cells[index].to_pandas() for index in kept}, index=range(len(self)))
        return frame.set_axis([self.columns[index] for index in kept], axis=1)

    def find(self, name: str) -> str | None:
        """The column of that name, in any spelling."""
        found = [self.columns[index] for index in self._by_key.get(name_key(name), [])]
        if len(found) > 1 and found.count(name) != 1:
            raise InputError(f"{self.source} has {len(found)} columns called {name!r}: rename all but one")
        return name if name in found else next(iter(found), None)

    def pick(self, named: str, flag: str) -> list[str]:
        """The columns that a flag gives: by name, by number from 1, by a pattern with `*`, or several with commas."""
        if "*" in named and named not in self.columns:
            found = [column for column in self.columns if fnmatch.fnmatchcase(column.lower(), named.lower())]
        elif "," in named and named not in self.columns:
            found = [column for part in named.split(",") for column in self.pick(part.strip(), flag)]
        else:
            numbered = self.columns[int(named) - 1 : int(named)] if named.isdecimal() else []
            found = [column] if (column := self.find(named)) is not None else numbered
        if not found:
            raise InputError(
                f"{self.source} has no column called {named!r} for --{flag} (it has {listed(self.columns)})"
            )
        return found

    def labels(self, column: str) -> pd.Categorical:
        """A column as names, null where missing. Spreadsheets turn 101 into 101.0, which is undone."""
        codes, distinct = self._distinct(column)
        return recoded(codes, distinct.str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True).mask(distinct == ""))

    def numbers(self, column: str) -> tuple[Float[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
        """As `parse`, but more than a few cells of other text are an error."""
        values, other = self.parse(column)
        if other.any() and not are_few(int(other.sum()), len(self)):
            raise self._error(column, other, f"is not a number ({other.sum():,} of {len(self):,} cells are not)")
        return values, other

    def parse(self, column: str) -> tuple[Float[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
        """A column as finite numbers or NaN, and which of the NaNs stand for other text than a missing value."""
        cells = self._cells(column)
        if self.decimal != ",":
            try:
                blank = pc.is_in(cells, pa.array(MISSING))
                plain = pc.if_else(blank, None, cells).cast(pa.float64()).to_numpy()
                if not np.isinf(plain).any():
                    return plain.copy(), np.zeros(len(self), bool)
            except pa.ArrowInvalid:
                pass  # spaces, units, words or another decimal mark

        codes, distinct = self._distinct(column)
        point, comma = _by_either_mark(distinct)
        mark = _evident_mark(point, comma) or self.decimal
        first, second = (comma, point) if mark == "," else (point, comma)
        values = np.where(np.isnan(first), second, first)
        if mark is None:
            doubtful = (abs(point - comma) > 0) & distinct.str.contains(",").to_numpy(bool)
            # Semicolons are what spreadsheets write where the comma is the decimal mark.
            if doubtful.any() and self.separator != ";":
                why = "may have a decimal comma or a thousands separator: save it with a decimal point"
                raise self._error(column, doubtful[codes], why)
            values = np.where(doubtful, comma, values)
        if (angles := np.isnan(values) & distinct.str.contains("°").to_numpy(bool)).any():
            values[angles] = _degrees(distinct[angles])
        other = np.isnan(values) & ((distinct != "") & ~distinct.str.fullmatch(NO_SERVICE)).to_numpy(bool)
        return values[codes], other[codes]

    @functools.cached_property
    def decimal(self) -> str | None:
        """The decimal mark that the first rows show beyond doubt, if any."""
        chunks = [chunk for column in self.cells.slice(0, HEAD_ROWS).columns for chunk in column.chunks]
        cells = pc.utf8_trim_whitespace(pa.chunked_array(chunks, pa.string()).unique())
        if not pc.any(pc.match_substring(cells, ",")).as_py():
            return "." if pc.any(pc.match_substring_regex(cells, r"^[-+]?\d*\.(\d{1,2}|\d{4,})$")).as_py() else None
        return _evident_mark(*_by_either_mark(cells.to_pandas()))

    @functools.cached_property
    def _by_key(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, column in enumerate(self.columns):
            indices.setdefault(name_key(column), []).append(index)
        return indices

    def _cells(self, column: str) -> pa.ChunkedArray:
        indices = [index for index in self._by_key[name_key(column)] if self.columns[index] == column]
        if any(not self.cells[index].equals(self.cells[indices[0]]) for index in indices[1:]):
            raise InputError(f"{self.source} has {len(indices)} columns called {column!r}: rename all but one")
        return self.cells[indices[0]]

    def _distinct(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Each row's index into the column's distinct cells, so that a repeated cell is parsed once."""
        encoded = self._cells(column).combine_chunks().dictionary_encode()
        distinct = pc.utf8_trim_whitespace(pc.utf8_normalize(encoded.dictionary, "NFKC"))
        distinct = pc.if_else(pc.is_in(pc.utf8_lower(distinct), pa.array(MISSING)), "", distinct)
        return encoded.indices.to_numpy(), distinct.to_pandas()

    def _error(self, column: str, wrong: np.ndarray, why: str) -> InputError:
        row = int(wrong.argmax())
        cell = self._cells(column)[row].as_py()[:40]
        return InputError(f"{self.source}, line {self.lines[row]}: {cell!r} in column {column!r} {why}")


def recoded(codes: np.ndarray, names: Iterable) -> pd.Categorical:
    """Labels whose `codes` (-1 for none) index `names`, which may repeat or be null."""
    merged, distinct = pd.factorize(np.array(list(names), object))
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], pd.Index(distinct, object), validate=False)


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names for a message."""
    names = list(names)
    return ", ".join(repr(name[:40]) for name in names[:most]) + (", ..." if len(names) > most else "")


def _by_either_mark(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's value with a decimal point, and with a decimal comma; NaN where it cannot be read that way."""
    cells = cells.str.replace(_UNIT, "", regex=True).str.replace("[\N{MINUS SIGN}\N{EN DASH}]", "-", regex=True)
    readings = np.full((2, len(cells)), np.nan)
    for reading, (mark, other) in zip(readings, [(".", ","), (",", ".")], strict=True):
        group = f"[{other} '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"
        whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)"
        number = f"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]{{1,2}})?"
        fits = cells.str.fullmatch(number).to_numpy(bool)
        reading[fits] = cells[fits].str.replace(group, "", regex=True).str.replace(",", ".").astype(float)
    return readings[0], readings[1]


def _degrees(cells: pd.Series) -> np.ndarray:
    """Decimal degrees from degrees, minutes, seconds and a hemisphere, as in 47°18'36"N."""
    parts = cells.astype(object).str.replace(",", ".").str.extract(_ANGLE.format(r"([0-9]+(?:\.[0-9]+)?)"))
    degrees = parts[1].astype(float) + parts[[2, 3]].astype(float).fillna(0) @ [1 / 60, 1 / 3600]
    return np.where(parts[[0, 4]].isin(["-", "S", "W"]).any(axis=1), -degrees, degrees)


def _evident_mark(point: np.ndarray, comma: np.ndarray) -> str | None:
    only_point, only_comma = (np.isnan(comma) > np.isnan(point)).any(), (np.isnan(point) > np.isnan(comma)).any()
    return None if only_point == only_comma else "." if only_point else ","


def _inert(cells: pd.Series) -> pd.Series:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Signed numbers are not formulas."""
    text = cells.astype(object).where(cells.notna(), "").astype(str)
    harmless = text.str.fullmatch(r"\s*(?:-+|[-+][0-9.,' ]+(?:[eE][-+]?[0-9]+)?(?i:dbm|db|m|°)?)\s*")
    return text.mask(text.str.match(r"\s*[-+=@]") & ~harmless, "'" + text)


def write_table(path: StrPath, frame: pd.DataFrame, like: Table | None = None) -> None:
    """Write CSV, gzipped CSV or XLSX, by suffix; `like` lends its separator and decimal mark. Text stays text."""
    path = Path(path)
    safe = frame.set_axis(range(frame.shape[1]), axis=1)
    for index in safe.select_dtypes(exclude=["number", "bool"]):
        safe[index] = _inert(safe[index])
    safe.columns = _inert(pd.Series(frame.columns))
    with atomic_write(path) as draft:
        if path.suffix.lower() == ".xlsx":
            control = r"[\x00-\x08\x0b\x0c\x0e-\x1f]"  # a workbook cannot hold these
            with draft.open("wb") as file:
                safe.replace(control, "\N{REPLACEMENT CHARACTER}", regex=True).to_excel(file, index=False)
        else:
            separator, decimal = (like.separator, like.decimal or ".") if like else (",", ".")
            safe.to_csv(draft, index=False, sep=separator, decimal=decimal)
