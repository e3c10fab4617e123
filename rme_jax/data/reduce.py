"""Coarser maps from finer ones."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

from rme_jax.data.maps import Maps
from rme_jax.errors import InputError


def reduce_maps(maps: Maps, factor: int) -> Maps:
    """Merge squares of `factor` by `factor` pixels into cells.

    A cell is free when at least half of its pixels are, and its value is the mean in dB of its free pixels (of its
    building pixels, in a building). Unknown pixels stay out of the mean. The pixels become `fine_building`.
    """
    if factor < 1 or any(side % factor for side in maps.shape):
        raise InputError(f"maps of shape {maps.shape} cannot be reduced by a factor of {factor}")
    if factor == 1:
        return maps
    if maps.sampled is not None:
        raise InputError("pre-sampled maps cannot be reduced: reduce the complete maps, then sample them")
    building = reduce_mask(maps.building, factor)
    return Maps(
        db=_block_means(maps.db, maps.building, building, factor),
        building=building,
        cell_m=maps.cell_m * factor,
        city=maps.city,
        measured=None if maps.measured is None else _block_means(maps.measured, maps.building, building, factor),
        # Cell centres are whole numbers, so the map's edge lies at -0.5 on both grids.
        transmitter=None if maps.transmitter is None else (maps.transmitter + 0.5) / factor - 0.5,
        layers={name: _block_means(grid, maps.building, building, factor) for name, grid in maps.layers.items()},
        power_db=maps.power_db,
        frequency_mhz=maps.frequency_mhz,
        fine_building=maps.building if maps.fine_building is None else maps.fine_building,
    )


def reduce_mask(
    building: Bool[np.ndarray, "maps rows columns"], factor: int, share: float | None = None
) -> Bool[np.ndarray, "maps height width"]:
    """The cells that have at least this `share` of their pixels in buildings, by default more than half."""
    return _block_sums(building, factor) >= (factor**2 // 2 + 1 if share is None else share * factor**2)


def _block_sums(pixels: Shaped[np.ndarray, "*maps rows columns"], factor: int) -> Float[np.ndarray, "*maps _ _"]:
    """Sums of slices, rows first: several times faster than one reduction over two short axes."""
    rows = pixels[..., ::factor, :].astype(np.float32)
    for offset in range(1, factor):
        rows += pixels[..., offset::factor, :]
    return sum((rows[..., offset::factor] for offset in range(1, factor)), rows[..., ::factor])


def _block_means(
    levels: Float[np.ndarray, "maps rows columns"],
    pixel_building: Bool[np.ndarray, "maps rows columns"],
    cell_building: Bool[np.ndarray, "maps height width"],
    factor: int,
) -> Float[np.ndarray, "maps height width"]:
    means = np.full(cell_building.shape, np.nan, np.float32)
    for level, pixel, cell, mean in zip(levels, pixel_building, cell_building, means, strict=True):  # stays in cache
        counted = (pixel == cell.repeat(factor, 1).repeat(factor, 0)) & ~np.isnan(level)
        counts = _block_sums(counted, factor)
        np.divide(_block_sums(np.where(counted, level, 0), factor), counts, out=mean, where=counts > 0)
    return means
