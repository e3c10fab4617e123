"""The maps file: an `.npz` of the arrays of `Maps`."""

import difflib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rme_jax.data.checks import checked_maps
from rme_jax.data.maps import FIELDS, Maps, require_layers
from rme_jax.errors import InputError
from rme_jax.files import StrPath, atomic_write, migrate, open_npz

_MIGRATIONS: list[Callable[[dict[str, Any]], dict[str, Any]]] = []
FORMAT_VERSION = len(_MIGRATIONS) + 1  # files that users write may leave it out
_REQUIRED = ("db", "building")
_KNOWN = (*FIELDS, "format_version")


def load_maps(path: StrPath, layers: Sequence[str] = ()) -> Maps:
    """Read and check a maps file. Of its other arrays, only these `layers` are read."""
    with open_npz(path, "a maps file") as file:
        require_layers(layers, file)
        _check_names([name for name in file if name not in layers])
        arrays = {name: file[name] for name in FIELDS if name in file}
        arrays = migrate(arrays, np.asarray(file.get("format_version", 1)).tolist(), _MIGRATIONS)
        return checked_maps(**arrays, layers={name: file[name] for name in layers})


def save_maps(path: StrPath, maps: Maps) -> None:
    """Write a maps file, whole or not at all."""
    arrays: dict[str, Any] = {**maps.arrays(), "format_version": FORMAT_VERSION}
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)


def _check_names(names: list[str]) -> None:
    """Users may keep arrays of their own in the file, but a mistyped `sampled` would silently change the task."""
    for name in _REQUIRED:
        if name not in names:
            raise InputError(f"it has no array named {name} (it has {', '.join(map(repr, names[:10])) or 'none'})")
    absent = [name for name in _KNOWN if name not in names]
    for name in sorted(set(names) - set(_KNOWN)):
        if meant := difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.8):
            raise InputError(f"it has an array named {name!r}: rename it to {meant[0]}, or to something unlike it")
