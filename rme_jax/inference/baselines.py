"""The predictors that need no training."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from rme_jax.data.maps import Maps
from rme_jax.errors import InputError
from rme_jax.inference.network import Network
from rme_jax.nets.model import ModelSpec
from rme_jax.ops.interpolation import METHODS
from rme_jax.units import Output


@runtime_checkable
class Predictor(Protocol):
    """Both methods take checked, pre-sampled maps whose `db` is NaN outside the samples."""

    reads: tuple[str, ...]  # the inputs that it reads beside the samples and the buildings

    def check(self, maps: Maps, indices: Int[np.ndarray, "maps"]) -> None: ...

    def __call__(self, maps: Maps) -> Output: ...


class KrigingBaseline:
    """Ordinary kriging of each map, blind to buildings."""

    reads: tuple[str, ...] = ()

    def check(self, maps: Maps, indices: Int[np.ndarray, "maps"]) -> None:
        if (empty := ~maps.arrays()["sampled"].any((1, 2))).any():
            raise InputError(f"map {indices[empty.argmax()]}: there are no samples, and kriging needs some")

    def __call__(self, maps: Maps) -> Output:
        from rme_jax import kriging

        cells, sampled = np.indices(maps.shape).reshape(2, -1).T, maps.arrays()["sampled"]

        def run(index: int) -> np.ndarray:
            xy, known = cells * float(maps.cell_m[index]), sampled[index].ravel()
            fitted = kriging.fit(xy[known], maps.db[index].ravel()[known].astype(float))
            return np.array(fitted.predict(xy), np.float32).reshape(2, *maps.shape)

        mean, std = np.stack([run(index) for index in range(len(maps))], axis=1)
        return Output(mean, std_db=std)


def _stage1(name: str, **settings: Any) -> Network:
    """A model's first stage alone, which must be one without weights."""
    return Network(ModelSpec.of(name, **settings), {}, refine=False)


BASELINES: dict[str, Callable[[], Predictor]] = {
    **{method: functools.partial(_stage1, "interpolation_unet", method=method) for method in METHODS},
    "kriging": KrigingBaseline,
    "propagation": functools.partial(_stage1, "propagation_unet"),
}
