"""Checks on users' arrays, whether they come from a file or go to `predict`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from rme_jax.data.maps import DEFAULT_CELL_M, Maps, require_layers
from rme_jax.data.reduce import reduce_mask
from rme_jax.errors import InputError

MAX_SOURCES = 16  # known transmitters in one map
_FARTHEST_CELLS = 100_000  # a transmitter beyond this was probably given in projected metres, such as UTM
_FREQUENCIES_MHZ = (30.0, 100_000.0)
MAX_SPAN_DB = 500.0  # no radio map spans this much, but placeholders such as -999 do
_SURELY_SCALED = 8  # this many distinct readings of one map between 0 and 1 are no coincidence

Names = Sequence[str] | None  # what messages call each map; by default "map 0", "map 1", ...


def checked_maps(
    db: Any,
    building: Any,
    *,
    sampled: Any = None,
    measured: Any = None,
    transmitter: Any = None,
    cell_m: Any = None,
    city: Any = None,
    power_db: Any = None,
    frequency_mhz: Any = None,
    fine_building: Any = None,
    layers: Mapping[str, Any] | None = None,
    names: Names = None,
) -> Maps:
    """`Maps` from the arrays of a maps file, each (N, H, W) or, for one map, (H, W).

    One mask, layer, `cell_m`, `transmitter`, power or frequency may stand for all maps. Without `city`, maps with the
    same building mask share a city.
    """
    one_map, db = _numbers("db", db).ndim == 2, _stack("db", db)
    sampled = None if sampled is None else _mask("sampled", sampled, db.shape, names)
    building, fine_building = _buildings(building, fine_building, sampled, db.shape, names)
    radio = _radio(transmitter, power_db, frequency_mhz, len(db), one_map, names)
    db = _checked_levels("db", db, ~building, names)
    _refuse((building | np.isnan(db)).all((1, 2)), names, "no free cell has a value (building is True in buildings)")
    if measured is not None:
        measured = _checked_levels("measured", _stack("measured", measured, db.shape), ~building, names)
    if sampled is not None:
        _check_samples(db if measured is None else measured, sampled, building, radio["transmitter"], names)
    return Maps(
        db=db,
        building=building,
        cell_m=_cell_m(cell_m, len(db), names),
        city=_cities_by_mask(building) if city is None else _city(city, len(db)),
        sampled=sampled,
        measured=measured,
        layers=_layers(layers or {}, db.shape, names),
        fine_building=fine_building,
        **radio,
    )


def checked_readings(
    db: Any,
    sampled: Any,
    building: Any,
    cell_m: Any = None,
    transmitter: Any = None,
    power_db: Any = None,
    frequency_mhz: Any = None,
    layers: Mapping[str, Any] | None = None,
    indoors: bool = False,
) -> Maps:
    """Pre-sampled `Maps` from the arguments of `predict`. Only sampled cells of `db` are read; the rest become NaN.

    `indoors` allows samples inside buildings.
    """
    one_map, db = _numbers("db", db).ndim == 2, _stack("db", db)
    sampled = _mask("sampled", sampled, db.shape, None)
    building, fine_building = _buildings(building, None, sampled, db.shape, None)
    radio = _radio(transmitter, power_db, frequency_mhz, len(db), one_map, None)
    _check_samples(db, sampled, building & (not indoors), radio["transmitter"], None)
    return Maps(
        db=_checked_levels("db", np.where(sampled, db, np.float32("nan")), sampled, None),
        building=building,
        cell_m=_cell_m(cell_m, len(db), None),
        city=np.arange(len(db)),
        sampled=sampled,
        layers=_layers(layers or {}, db.shape, None),
        fine_building=fine_building,
        **radio,
    )


def _refuse(bad: Bool[np.ndarray, "maps *cells"], names: Names, cause: str) -> None:
    """Raise for the first map, or the first cell, at which `bad` holds."""
    if bad.any():
        index, *cell = map(int, np.unravel_index(np.argmax(bad), bad.shape))
        place = f", row {cell[0]}, column {cell[1]}" if cell else ""
        raise InputError(f"{f'map {index}' if names is None else names[index]}{place}: {cause}")


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is ragged: all maps must have one shape") from error
    if not np.can_cast(array.dtype, np.longdouble):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _stack(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Float[np.ndarray, "maps height width"]:
    array = _numbers(name, value)
    if array.ndim not in (2, 3) or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}: expected (maps, height, width) or (height, width)")
    if array.dtype == bool:
        raise InputError(f"{name} is a boolean mask, where levels in dB are expected")
    with np.errstate(over="ignore"):  # becomes infinite, which is refused wherever it would be read
        array = array.astype(np.float32, copy=False).reshape(-1, *array.shape[-2:])
    if np.ma.isMaskedArray(value):
        array = np.where(np.ma.getmaskarray(value), np.float32("nan"), array)
    if shape is not None and array.shape != shape:
        raise InputError(f"{name} has shape {array.shape}, but db has {shape}")
    return array


def _mask(
    name: str, value: Any, shape: tuple[int, ...], names: Names, finer: bool = False
) -> Bool[np.ndarray, "maps height width"]:
    mask = _numbers(name, value)
    factor = max(mask.shape[-1] // shape[2], 1) if finer and mask.ndim else 1
    sides = (factor * shape[1], factor * shape[2])
    if mask.shape not in (sides, (shape[0], *sides)):
        hint = " (it may be finer by a whole factor)" * finer
        raise InputError(f"{name} has shape {mask.shape}, but db has {shape[1:] if shape[0] == 1 else shape}{hint}")
    mask = mask if mask.ndim == 3 else np.repeat(mask[None], shape[0], axis=0)
    if mask.dtype != bool:
        _refuse((mask != 0) & (mask != 1) & (mask != 255), names, f"{name} must be boolean (or 0 and 1, or 0 and 255)")
    return mask.astype(bool, copy=False)


def _buildings(
    building: Any, fine: Any, sampled: np.ndarray | None, shape: tuple[int, ...], names: Names
) -> tuple[Bool[np.ndarray, "maps height width"], Bool[np.ndarray, "maps rows columns"] | None]:
    """The building mask on the map's grid, and the finer one if any. A sampled cell is free if any part of it is."""
    building = _mask("building", building, shape, names, finer=fine is None)
    if building.shape != shape:
        factor = building.shape[1] // shape[1]
        cells = reduce_mask(building, factor)
        return cells if sampled is None else cells & ~(sampled & ~reduce_mask(building, factor, 1.0)), building
    fine = None if fine is None else _mask("fine_building", fine, shape, names, finer=True)
    if fine is None or fine.shape == shape:
        return building, None
    # The masks may differ on a partly built cell. A clash is a cell that is all building in one and none in the other.
    factor = fine.shape[1] // shape[1]
    solid, touched = (reduce_mask(fine, factor, share) for share in (1.0, 0.5 / factor**2))
    clashes = ((solid & ~building) | (building & ~touched)).sum((1, 2))
    cause = "fine_building shows other buildings than building does (is it flipped or inverted?)"
    _refuse(clashes > 0.25 * (solid | building).sum((1, 2)), names, cause)
    return building, fine


def _check_samples(
    readings: Float[np.ndarray, "maps height width"],
    sampled: Bool[np.ndarray, "maps height width"],
    building: Bool[np.ndarray, "maps height width"],
    transmitter: Float[np.ndarray, "maps *sources 2"] | None,
    names: Names,
) -> None:
    located = False if transmitter is None else np.isfinite(transmitter).reshape(len(sampled), -1)[:, 0]
    cause = "there are no samples (sampled is False everywhere), and the transmitter is not given"
    _refuse(np.logical_not(sampled.any((1, 2)) | located), names, cause)
    _refuse(sampled & building, names, "a sample lies inside a building (building must be True in buildings)")
    _refuse(sampled & ~np.isfinite(readings), names, "a sample is NaN or infinite")


def _checked_levels(
    name: str,
    levels: Float[np.ndarray, "maps height width"],
    read: Bool[np.ndarray, "maps height width"],
    names: Names,
) -> Float[np.ndarray, "maps height width"]:
    """Check that the `read` cells look like dB. Any offset is valid (gain, dBm, SNR), so only the spread is judged."""
    infinite = np.isinf(levels)
    if infinite.any():
        _refuse(infinite & read, names, f"{name} is infinite (use NaN for an unknown level)")
        levels = np.where(infinite, np.float32("nan"), levels)  # 10 log10(0), inside buildings
    low = np.fmin.reduce(levels, (1, 2), where=read, initial=np.inf)
    high = np.fmax.reduce(levels, (1, 2), where=read, initial=-np.inf)
    _refuse(high > low + MAX_SPAN_DB, names, f"{name} spans over {MAX_SPAN_DB:.0f} dB (use NaN for an unknown level)")
    # A few true levels can fall between 0 and 1 dB by chance, so a map is judged alone only if it has many.
    suspect = (low >= 0) & (high <= 1) & (low <= high)
    for index in np.flatnonzero(suspect):
        values = np.unique(levels[index][read[index]])
        values = values[~np.isnan(values)]
        if len(values) >= (2 if suspect.all() else _SURELY_SCALED) and (values % 1).any():
            _refuse(np.arange(len(levels)) == index, names, f"{name} is on the 0..1 scale, where dB is expected")
    return levels


def _per_map(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = _numbers(name, value)
    if array.shape not in (shape, shape[1:], (1, *shape[1:])):
        raise InputError(f"{name} has shape {array.shape}: expected {shape}, or {shape[1:]} for all maps alike")
    return np.broadcast_to(array, shape).astype(np.float32)


def _cell_m(value: Any, count: int, names: Names) -> Float[np.ndarray, "maps"]:
    cell_m = _per_map("cell_m", DEFAULT_CELL_M if value is None else value, (count,))
    _refuse(~(np.isfinite(cell_m) & (cell_m > 0)), names, "cell_m must be a positive length in metres")
    return cell_m


def _radio(position: Any, power_db: Any, mhz: Any, count: int, one_map: bool, names: Names) -> dict[str, Any]:
    """The transmitters, their power and the frequency, each None if not given."""
    sources: tuple[int, ...] = ()
    if position is not None:
        position = _numbers("transmitter", position)
        if position.ndim == 3 or (position.ndim == 2 and count == 1 and (one_map or len(position) > 1)):
            sources = position.shape[-2:-1]
        if sources and not 0 < sources[0] <= MAX_SOURCES:
            raise InputError(f"a map may have 1 to {MAX_SOURCES} transmitters, not {sources[0]}")
        position = _per_map("transmitter", position, (count, *sources, 2))
        usable = (np.isfinite(position).all(-1) | np.isnan(position).all(-1)).reshape(count, -1).all(1)
        _refuse(~usable, names, "transmitter must be a finite (row, column), or both NaN if unknown")
        far = (np.abs(position) > _FARTHEST_CELLS).reshape(count, -1).any(1)
        _refuse(far, names, f"transmitter is over {_FARTHEST_CELLS:,} cells away: give it as a row and a column")
    if power_db is not None:
        power_db = _numbers("power_db", power_db)
        each = sources if power_db.ndim == 2 or (power_db.ndim == 1 and count == 1) else ()
        if power_db.size == 1:
            power_db, each = power_db.reshape(()), ()
        elif position is None and power_db.shape != (count,):
            raise InputError(f"power_db has shape {power_db.shape}: without transmitter, give one level for a map")
        power_db = _per_map("power_db", power_db, (count, *each))
        wild = (np.abs(power_db) > MAX_SPAN_DB).reshape(count, -1).any(1)
        _refuse(wild, names, "power_db must be a level in dB, or NaN if unknown")
    if sources:  # padding goes last
        order = np.argsort(np.isnan(position[..., 0]), axis=1, kind="stable")
        position = np.take_along_axis(position, order[..., None], 1)
        power_db = power_db if np.ndim(power_db) < 2 else np.take_along_axis(power_db, order, 1)
    if mhz is not None:
        mhz, (low, high) = _per_map("frequency_mhz", mhz, (count,)), _FREQUENCIES_MHZ
        _refuse(~((mhz >= low) & (mhz <= high)), names, f"frequency_mhz must be {low:g} to {high:,g} MHz")
    return {"transmitter": position, "power_db": power_db, "frequency_mhz": mhz}


def _layers(layers: Mapping[str, Any], shape: tuple[int, ...], names: Names) -> dict[str, np.ndarray]:
    if not isinstance(layers, Mapping):
        raise InputError("layers must map each name to its array, as in {'height': height}")
    require_layers(layers, layers)
    with np.errstate(over="ignore"):
        grids = {
            name: _per_map(name, np.where(value.mask, np.nan, value.data) if np.ma.is_masked(value) else value, shape)
            for name, value in layers.items()
        }
    for name, grid in grids.items():
        _refuse(~np.isfinite(grid), names, f"the layer {name} is NaN or infinite (give it a value in every cell)")
    return grids


def _city(value: Any, count: int) -> Int[np.ndarray, "maps"]:
    city = np.atleast_1d(value)
    if city.shape != (count,):
        raise InputError(f"city has shape {city.shape}: expected ({count},), a number or a name for each map")
    return (city if city.dtype.kind in "iu" else np.unique(city, return_inverse=True)[1]).astype(np.int64)


def _cities_by_mask(building: Bool[np.ndarray, "maps height width"]) -> Int[np.ndarray, "maps"]:
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(np.packbits(mask).tobytes(), len(seen)) for mask in building], np.int64)
