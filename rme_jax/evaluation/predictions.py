"""The file of `eval.py --save`: every prediction and each map's scores, gathered on disk so that memory stays small."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rme_jax.files import StrPath, atomic_write

Keep = Callable[[tuple[Any, ...], Mapping[str, np.ndarray]], None]


@contextlib.contextmanager
def saving(path: StrPath, models: Sequence[str], seeds: Sequence[int], city: np.ndarray) -> Iterator[Keep]:
    """Yield `keep(place, arrays)`, where the place is (model, seed, maps) or (seed, maps). The file appears whole."""
    counts = (len(models), len(seeds), len(city))
    arrays: dict[str, Any] = {"model": np.array(models), "seed": np.array(seeds), "city": city, "format_version": 1}
    with atomic_write(Path(path).expanduser()) as draft:

        def keep(place: tuple[Any, ...], parts: Mapping[str, np.ndarray]) -> None:
            for name, part in parts.items():
                if name not in arrays:
                    shape, kind = (*counts[-len(place) :], *part.shape[1:]), "?" if part.dtype == bool else "f4"
                    arrays[name] = np.lib.format.open_memmap(draft.with_name(f"{draft.name}.{name}"), "w+", kind, shape)
                    arrays[name][:] = False if kind == "?" else np.nan  # for the models that lack it
                arrays[name][place] = part

        yield keep
        with draft.open("wb") as file:
            np.savez(file, **arrays)
