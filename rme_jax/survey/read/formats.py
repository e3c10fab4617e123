"""Open any supported file as tables: CSV, the sheets of a workbook, or the points of GPX, KML and GeoJSON."""

import contextlib
import dataclasses
import gzip
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyproj

from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.read.delimited import Known, find_header, read_delimited, tidy
from rme_jax.survey.read.names import LEVELS, is_known, name_of
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.read.tables import HEAD_ROWS, Table, listed

MAX_ROWS = 5_000_000
MAX_BYTES = 1 << 30  # unpacked
_POINTS = (".gpx", ".kml", ".kmz", ".geojson", ".json", ".geojsonl", ".gpkg", ".shp")


def read_tables(path: StrPath, known: Known = is_known, sheet: str | None = None) -> list[Table]:
    """A file's table, or those of the sheets named. Title lines and blank rows are left out."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path}: save it as .xlsx or CSV")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(part.file_size for part in archive.infolist()))
        _check_size(path, path.stat().st_size)
        if suffix == ".xlsx":
            tables = _read_workbook(path, known, sheet)
        elif suffix in _POINTS:
            tables = [_read_points(path)]
        else:
            opener = gzip.open if suffix == ".gz" else open
            with opener(path, "rt", encoding="utf-8-sig", errors="backslashreplace") as file:
                text = file.read(MAX_BYTES + 1)
            _check_size(path, len(text), text.count("\n") - 1)
            tables = [read_delimited(text, str(path), known)]
    except (pa.ArrowInvalid, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a table: {' '.join(str(error).split())}") from error
    for table in tables:
        if not len(table):
            raise InputError(f"{table.source} has no rows below its header")
    return [dataclasses.replace(table, part=table.part or path.name) for table in tables]


def _check_size(path: Path, size: int, rows: int = 0) -> None:
    if size > MAX_BYTES or rows > MAX_ROWS:
        raise InputError(f"{path} is past the limit of {MAX_ROWS:,} rows and 1 GB: split it by area or by transmitter")


def _as_text(frame: pd.DataFrame) -> pa.Table:
    columns = [frame[name].astype(str).where(frame[name].notna(), "").tolist() for name in frame]
    return pa.table([pa.array(column, pa.string()) for column in columns], [str(name) for name in frame])


def _read_workbook(path: Path, known: Known, named: str | None) -> list[Table]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions, which are not read
        try:
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
        except (KeyError, ValueError, SyntaxError) as error:
            raise InputError(f"{path} is not a readable .xlsx workbook: {error}") from error
    headers = {
        name: find_header(sheet.head(HEAD_ROWS).fillna("").to_numpy().tolist(), known) for name, sheet in sheets.items()
    }
    if named is None:
        best = max(headers, key=lambda name: headers[name][0])
        chosen = [name for name in headers if name == best or headers[name][0][0] >= min(headers[best][0][0], 3) > 0]
        with_levels = [
            name
            for name in chosen
            if len(sheets[name])
            and any(name_of(str(cell)).role in LEVELS for cell in sheets[name].iloc[headers[name][1]])
        ]
        if len(chosen := with_levels or chosen) > 1:
            raise InputError(
                f"{path} has such a table on the sheets {listed(chosen)}: choose with --sheet={chosen[0]}, "
                f"or join them with --sheet={','.join(chosen[:2])}"
            )
    else:
        by_key = {name.strip().casefold(): name for name in sheets}
        wanted = [part.strip().casefold() for part in ([named] if named.casefold() in by_key else named.split(","))]
        if not set(wanted) <= set(by_key):
            raise InputError(f"{path} has no sheet called {named!r} (it has {listed(sheets)})")
        chosen = [by_key[key] for key in wanted]

    tables = []
    for name in chosen:
        ((_, filled), start, headed), sheet = headers[name], sheets[name].fillna("")
        source = f"{path}, sheet {name!r}" if len(sheets) > 1 else str(path)
        if not filled:
            raise InputError(f"{source} is empty")
        header = sheet.iloc[start].tolist() if headed else [str(number + 1) for number in range(sheet.shape[1])]
        rows = sheet.iloc[start + headed :]
        table = tidy(Table(_as_text(rows), rows.index.to_numpy() + 1, source, headed=headed, part=name), header)
        tables.append(table.with_column("floor", name) if len(chosen) > 1 and name_of(name).role == "floor" else table)
    return tables


@contextlib.contextmanager
def gdal_errors(path: Path) -> Iterator[None]:
    """Turn what GDAL's vector drivers raise into one line."""
    import pyogrio

    with path.open("rb") as file:  # GDAL goes by content, and these formats point to other files and to servers
        if re.search(
            rb"(?i)<OGRVRTDataSource|<OGRWFSDataSource|WFS_Capabilities|gdal_streamed_alg", file.read(1 << 14)
        ):
            raise InputError(f"{path} only points to other data: save the data itself")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about unclosed rings and repeated ids, which do no harm
        try:
            yield
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise InputError(f"{path} cannot be read: {' '.join(str(error).split()).split(';')[0]}") from error


def _read_points(path: Path) -> Table:
    """A row for each point of every layer: its fields, then its longitude and latitude."""
    import pyogrio
    import shapely

    source: Path | bytes = path
    if path.suffix.lower() == ".gpx" and b"xmlns:ogr=" not in (content := path.read_bytes()):
        # GDAL reads the extensions of track points only where its own namespace is declared.
        source = content.replace(b"<gpx", b'<gpx xmlns:ogr="http://osgeo.org/gdal"', 1)
    frames, others = [], 0
    with gdal_errors(path):
        for layer, kind in pyogrio.list_layers(source).tolist():
            if kind and ("Point" in kind or kind == "Unknown"):
                meta, _, shapes, fields = pyogrio.raw.read(source, layer, force_2d=True, datetime_as_string=True)
                shapes = shapely.from_wkb(shapes, on_invalid="ignore")
                xy = np.column_stack([shapely.get_x(shapes), shapely.get_y(shapes)])
                crs = pyproj.CRS(meta["crs"]) if meta["crs"] else None
                local = crs is None or (crs.is_geographic and (np.abs(xy) > 360).any())
                names, xy = (("x", "y"), xy) if local else (("longitude", "latitude"), convert(xy, crs, WGS84))
                own = {
                    name: values
                    for name, values in zip(meta["fields"], fields, strict=True)
                    if not (name_of(name).plain and name_of(name).role in names)
                }
                frame = pd.DataFrame({"layer": layer} | own | dict(zip(names, xy.T, strict=True)))
                frames.append(frame[shapely.get_type_id(shapes) <= shapely.GeometryType.POINT])  # or no geometry
                others += len(xy) - len(frames[-1])
    if not sum(map(len, frames)):
        raise InputError(f"{path} has no points")
    frame = pd.concat([frame.dropna(axis=1, how="all") for frame in frames if len(frame)])
    return Table(
        _as_text(frame), np.arange(len(frame)) + 1, str(path), skipped={"not a point": others} if others else {}
    )
