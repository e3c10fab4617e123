"""Turn pre-sampled maps into what a model sees, on the host."""

import numpy as np

from rme_jax.data.maps import Maps
from rme_jax.data.sampling import readings
from rme_jax.scene import Observation, Samples
from rme_jax.units import Scale

_FEWEST_TOKENS = 32
_COARSE_BUCKETS = (2**10, 2**15, 2**20, 2**24)


def token_bucket(count: int, coarse: bool = False) -> int:
    """Round a sample count up to 32, 64, 96, 128, 192, 256, 384, ..., which bounds both compilations and padding.

    `coarse` is for a stage whose cost hardly grows with the tokens, and which takes longer to compile than to run.

    >>> [token_bucket(count) for count in (1, 33, 64, 65, 97, 129, 1600)]
    [32, 64, 64, 96, 128, 192, 2048]
    """
    if coarse:
        return min(size for size in _COARSE_BUCKETS if size >= count)
    step = max(_FEWEST_TOKENS, 2 ** (count - 1).bit_length() // 4)
    return max(-(-count // step), 1) * step


def observe(maps: Maps, scale: Scale, tokens: int | None = None) -> Observation:
    """An observation of NumPy arrays, which reads sampled cells only. Samples come in row-major order.

    They are padded to `tokens`, by default the most that a map has.
    """
    assert maps.sampled is not None
    counts = maps.sampled.sum((1, 2))
    valid = np.arange(tokens or max(counts.max(), 1)) < counts[:, None]
    cell, value = np.zeros((*valid.shape, 2), np.int32), np.zeros(valid.shape, np.float32)
    cell[valid] = np.argwhere(maps.sampled)[:, 1:]
    value[valid] = scale.to_unit(readings(maps)[maps.sampled])
    return Observation.of(Samples(cell, value, valid), maps.arrays(), tuple(maps.layers))  # type: ignore[arg-type]
