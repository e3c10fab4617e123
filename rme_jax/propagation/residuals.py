"""What the Gaussian process leaves: the samples that it did not take, and whether a sample is exact or noisy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rme_jax.ops.numerics import root

_QUIET = 0.2, 0.2533  # this share of a normal variable lies within so many deviations of its mean
_ROUGH_DB = 0.45  # what exact samples of a map with sharp shadows show as noise, between neighbours
_MISFIT_DB = 2.0  # and to the process, which can hardly tell noise from what its physics lacks
_FEW_PAIRS, _FEW_READINGS = 20.0, 20.0


def block_sums(grids: Float[Array, "grids height width"], side: int) -> Float[Array, "grids height width"]:
    """The sums over blocks of `side` cells, interpolated back to each cell."""
    count, height, width = grids.shape
    grids = jnp.pad(grids, ((0, 0), (0, -height % side), (0, -width % side)))
    blocks = grids.reshape(count, -1, side, grids.shape[2] // side, side).sum((2, 4))
    for axis, length in ((1, height), (2, width)):
        low, high, share = _between(length, side)
        share = share.reshape(-1, *[1] * (2 - axis))
        blocks = blocks.take(low, axis) * (1 - share) + blocks.take(high, axis) * share
    return blocks


def _between(length: int, side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each cell of a row: the blocks whose centres it lies between, and its share of the way to the second."""
    place = np.clip((np.arange(length) + 0.5) / side - 0.5, 0, (length - 1) // side)
    return np.floor(place).astype(int), np.ceil(place).astype(int), (place % 1).astype(np.float32)


def noise_db(
    db: Float[Array, "height width"],
    fitted_db: Float[Array, "height width"],
    sampled: Bool[Array, "height width"],
    cell: Array,
    fading_db: Array,
) -> Float[Array, ""]:
    """The deviation of a reading from its cell's level, and 0 unless the samples show some.

    Noise sets every sample apart from its neighbours, and shadows only some, so the quietest pairs tell. Where few
    samples have a neighbour, the process's `fading_db` stands in. `cell` lists the samples, and NaN for padding.
    """
    grids = jnp.stack([sampled, db, db - fitted_db]) * sampled
    around = jax.lax.reduce_window(grids, 0.0, jax.lax.add, (1, 3, 3), (1, 1, 1), "SAME") - grids
    row, column = jnp.nan_to_num(cell).astype(int).T
    (_, *own), (count, *others) = grids[:, row, column], around[:, row, column]
    paired, count = (count > 0) & jnp.isfinite(cell[:, 0]), jnp.maximum(count, 1)
    apart = jnp.abs(jnp.stack(own) - jnp.stack(others) / count) / jnp.sqrt(1 + 1 / count)
    quiet = jnp.sort(jnp.where(paired, apart, 1e3))[:, (_QUIET[0] * paired.sum()).astype(int)].min() / _QUIET[1]
    by_pairs = jnp.maximum(quiet**2 - _ROUGH_DB**2, 0)
    by_process = jnp.maximum((fading_db / (1 + (_FEW_READINGS / (sampled.sum() + 1)) ** 2)) ** 2 - _MISFIT_DB**2, 0)
    trust = jnp.clip(paired.sum() / _FEW_PAIRS - 1, 0, 1)
    return root(trust * by_pairs + (1 - trust) * by_process)


def follow(
    residual_db: Float[Array, "height width"],
    rest: Bool[Array, "height width"],
    var: Float[Array, "height width"],
    noise_db: Array,
    readings: int,
) -> tuple[Float[Array, "height width"], Float[Array, "height width"]]:
    """What the `rest` of the samples add to the map of a process with so many `readings`, and the new variance.

    Local means of the residuals are added, from blocks twice as wide as those readings' spacing down to two cells.
    Each counts as far as it predicts the samples that are left out of it, one at a time, so noise is not followed. What
    it explains there is taken from the variance.
    """
    std_db = jnp.sqrt(var + 0.3 * (var * rest).sum() / rest.sum())
    weight = rest / (1 + (noise_db / std_db) ** 2)

    def mean(values: Array) -> Array:
        return (weight * values).sum() / weight.sum()

    left = jnp.where(rest, residual_db / std_db, 0.0)
    left = jnp.clip(left, -4 * root(mean(left**2)), 4 * root(mean(left**2)))
    total = jnp.maximum(mean(left**2 - (noise_db / std_db) ** 2), 0.05 * mean(left**2))
    added, explained = jnp.zeros_like(var), jnp.zeros_like(var)
    for side in (2**power for power in range(math.ceil(math.log2(max(var.size / readings, 1)) / 2) + 1, 0, -1)):
        shares = (_between(length, side)[2] for length in var.shape)
        own = weight * np.outer(*(np.maximum(share, 1 - share) for share in shares))
        sums, mass = block_sums(jnp.stack([weight * left, weight]), side)
        slack = 0.3 * mean(weight)
        guess, support = (sums - own * left) / (mass - own + slack), (mass - own) / (mass - own + slack)
        gain = jnp.clip(mean(guess * left) / (mean(guess**2) + 1e-9), 0, 1.2)
        explained += mean(left**2 - (left - gain * guess) ** 2) * mass / (mass + slack) / (mean(support) + 0.05)
        added, left = added + gain * sums / (mass + slack), left - gain * guess
    # Where noise is most of the residuals, the rest is a small difference of large numbers, and may come out as none.
    noisy = mean(noise_db**2 / (noise_db**2 + std_db**2))
    followed = std_db**2 * jnp.maximum(total - explained, jnp.maximum(0.05 * total, 0.35 * noisy))
    trust = rest.sum() / (rest.sum() + 32)
    return trust * added * std_db, var + trust * (followed - var)
