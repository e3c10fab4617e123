"""RadioMapSeer's files, in the downloaded zip or its folder (Yapar, Levie, Kutyniok and Caire; CC BY 4.0)."""

import contextlib
import dataclasses
import io
import json
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image
from scipy import ndimage

from rme_jax.data.maps import DB_RANGE, Maps
from rme_jax.data.reduce import reduce_maps
from rme_jax.errors import InputError
from rme_jax.propagation.path_loss import REFERENCE_MHZ

PIXELS = 256  # on each side, 1 m each
SIZES = (32, 64, 128, 256)
SPLITS = ("train", "validation", "test", "unassigned")
_GAIN = re.compile(r"(?P<root>(?:.*/)?)gain/(?P<simulation>[^/]+)/(?P<city>[0-9]{1,6})_(?P<number>[0-9]{1,3})\.png")
_DB_OF_GREY = np.linspace(*DB_RANGE, 256).astype(np.float32)
_MAX_FILE_BYTES = 2**22  # an uncompressed colour image is a sixteenth of this


def split_of_cities() -> dict[int, str]:
    """RadioUNet's split of cities 1 to 700 (Levie, Yapar, Kutyniok and Caire, 2021). Others are `unassigned`."""
    cities = np.random.RandomState(42).permutation(700) + 1
    return dict(zip(cities.tolist(), ["train"] * 501 + ["validation"] * 100 + ["test"] * 99, strict=True))


class File(NamedTuple):
    """Undecoded content, with its name for error messages."""

    name: str
    content: bytes


class CityFiles(NamedTuple):
    """All that a worker needs to decode a city, so that only one process holds the zip's large table of contents."""

    city: int
    buildings: File
    antennas: File | None
    gains: dict[int, File]  # by transmitter


@dataclasses.dataclass
class Archive:
    """One simulation of a whole or partial copy."""

    cities: dict[int, dict[int, str]]  # the names of the gain files, by city and transmitter
    without_buildings: list[int]  # cities that are left out
    without_antennas: list[int]  # cities whose transmitters are unknown
    root: str
    read: Callable[[str], File]

    def buildings(self, city: int) -> File:
        return self.read(_buildings_name(self.root, city))

    def files(self, city: int) -> CityFiles:
        return CityFiles(
            city,
            self.buildings(city),
            None if city in self.without_antennas else self.read(_antennas_name(self.root, city)),
            {number: self.read(name) for number, name in sorted(self.cities[city].items())},
        )


@contextlib.contextmanager
def open_archive(path: Path, simulation: str) -> Iterator[Archive]:
    """List the maps of `simulation` at `path`: the zip, the dataset's folder, or the folder above that."""
    if path.is_dir():
        roots = [gain.parent for pattern in ("gain/", "*/gain/") for gain in path.glob(pattern)]
        patterns = ("gain/*/*.png", "png/buildings_complete/*.png", "antenna/*.json")
        start = len(path.parts)
        names = {"/".join(file.parts[start:]) for root in roots for kind in patterns for file in root.glob(kind)}
        yield _list(path, names, simulation, lambda name: (path / name).open("rb"))
        return
    try:
        archive = zipfile.ZipFile(path)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file or folder") from None
    except zipfile.BadZipFile:
        raise InputError(f"{path} is not a zip, or its download is incomplete") from None
    with archive:
        yield _list(path, set(archive.namelist()), simulation, archive.open)


def decode_city(files: CityFiles, size: int) -> Maps:
    """The city's maps on `size` by `size` cells, in the order of `files.gains`.

    The gains' grid lies half a pixel off the building image's, so some free pixels beside a building are black because
    the simulation had its wall there. They have no level.
    """
    building = decode_buildings(files.buildings)
    if building.all():
        raise InputError(f"{files.buildings.name}: the whole map is one building")
    count = len(files.gains)
    db = np.empty((count, PIXELS, PIXELS), np.float32)
    beside = np.flatnonzero(ndimage.binary_dilation(building, np.ones((3, 3))) & ~building)
    for level, grey in zip(db, map(_grey, files.gains.values()), strict=True):
        _DB_OF_GREY.take(grey, out=level, mode="clip")
        level.flat[beside[grey.flat[beside] == 0]] = np.nan
    maps = Maps(
        db=db,
        building=np.broadcast_to(building, db.shape),
        cell_m=np.ones(count, np.float32),
        city=np.full(count, files.city),
        transmitter=_transmitters(files.antennas, list(files.gains)),
        power_db=np.zeros(count, np.float32),
        frequency_mhz=np.full(count, REFERENCE_MHZ, np.float32),
    )
    return reduce_maps(maps, PIXELS // size)


def decode_buildings(file: File) -> Bool[np.ndarray, "rows columns"]:
    return _grey(file) > 127


def _buildings_name(root: str, city: int) -> str:
    return f"{root}png/buildings_complete/{city}.png"


def _antennas_name(root: str, city: int) -> str:
    return f"{root}antenna/{city}.json"


def _list(path: Path, names: set[str], simulation: str, open_file: Callable) -> Archive:
    def read(name: str) -> File:
        try:
            with open_file(name) as file:
                return File(f"{path}/{name}", file.read(_MAX_FILE_BYTES))
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{path}/{name} is corrupt: {error}") from error

    gains = [match for match in map(_GAIN.fullmatch, names) if match]
    if not gains:
        raise InputError(f"{path} is not RadioMapSeer: it has no gain/<simulation>/<city>_<transmitter>.png")
    chosen = [match for match in gains if match["simulation"].lower() == simulation.lower()]
    if not chosen:
        found = ", ".join(sorted({match["simulation"] for match in gains}))
        raise InputError(f"{path} has no simulation {simulation}, only {found}")
    root, *others = sorted({match["root"] for match in chosen})
    if others:
        raise InputError(f"{path} holds several copies of RadioMapSeer ({root or '.'} and {others[0]}): name one")
    cities: dict[int, dict[int, str]] = defaultdict(dict)
    for match in chosen:
        cities[int(match["city"])][int(match["number"])] = match[0]
    usable = {city: cities[city] for city in sorted(cities) if _buildings_name(root, city) in names}
    if not usable:
        raise InputError(f"{path} has gain maps, but no png/buildings_complete/<city>.png for any of them")
    without_antennas = [city for city in usable if _antennas_name(root, city) not in names]
    return Archive(usable, sorted(cities.keys() - usable), without_antennas, root, read)


def _grey(file: File) -> UInt8[np.ndarray, "rows columns"]:
    try:
        with Image.open(io.BytesIO(file.content), formats=["PNG"]) as image:
            image.verify()  # decoding alone skips the checksums
        with Image.open(io.BytesIO(file.content), formats=["PNG"]) as image:
            if image.size == (PIXELS, PIXELS) and not image.mode.startswith("I"):
                return np.asarray(image if image.mode == "L" else image.convert("L"))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{file.name} is a corrupt PNG: get it again, or delete it to leave it out") from error
    raise InputError(f"{file.name} must be an 8-bit image of {PIXELS}x{PIXELS}, not {image.mode} of {image.size}")


def _transmitters(file: File | None, numbers: list[int]) -> Float[np.ndarray, "maps 2"]:
    if file is None:
        return np.full((len(numbers), 2), np.nan, np.float32)
    try:
        x, y = np.asarray_chkfinite(json.loads(file.content), np.float32)[numbers].T
        return np.stack([PIXELS - 1 - y, x], axis=1).reshape(len(numbers), 2)
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{file.name} must list [x, y] for each of {max(numbers) + 1} transmitters") from error
