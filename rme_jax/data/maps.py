"""Maps in memory, in dB, and what any source of maps offers."""

import dataclasses
import hashlib
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from rme_jax.errors import InputError
from rme_jax.units import Scale

DEFAULT_CELL_M = 4.0  # RadioMapSeer at the published 64x64
DB_RANGE = (Scale.db_min, Scale.db_max)  # black and white in RadioMapSeer, and 0 and 1 in the original's pickles


@dataclasses.dataclass(frozen=True)
class Maps:
    """The arrays of a maps file."""

    db: Float[np.ndarray, "maps height width"]  # the truth; NaN is unknown and not scored
    building: Bool[np.ndarray, "maps height width"]
    cell_m: Float[np.ndarray, "maps"]
    city: Int[np.ndarray, "maps"]  # training and validation never share one
    sampled: Bool[np.ndarray, "maps height width"] | None = None  # makes the maps pre-sampled
    measured: Float[np.ndarray, "maps height width"] | None = None  # readings, if not `db`; NaN where none can be had
    transmitter: Float[np.ndarray, "maps *sources 2"] | None = None  # (row, column) in cells; NaN if unknown
    layers: Mapping[str, Float[np.ndarray, "maps height width"]] = dataclasses.field(default_factory=dict)
    power_db: Float[np.ndarray, "maps *powers"] | None = None  # what a path loss of 0 dB would read; NaN if unknown
    frequency_mhz: Float[np.ndarray, "maps"] | None = None
    fine_building: Bool[np.ndarray, "maps rows columns"] | None = None  # finer than the cells by a whole factor

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Maps":
        """The reverse of `arrays`."""
        fields: dict[str, Any] = {name: arrays[name] for name in FIELDS if name in arrays}
        return cls(**fields, layers={name: arrays[name] for name in arrays if name not in FIELDS})

    def __len__(self) -> int:
        return len(self.db)

    @property
    def shape(self) -> tuple[int, ...]:
        """Height and width."""
        return self.db.shape[1:]

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are present, layers among them, by name."""
        return {name: array for name in FIELDS if (array := getattr(self, name)) is not None} | dict(self.layers)

    def with_layers(self, names: Sequence[str]) -> "Maps":
        """With these layers and no others."""
        require_layers(names, self.layers)
        return dataclasses.replace(self, layers={name: self.layers[name] for name in names})

    def without(self, *names: str) -> "Maps":
        """Without these optional arrays."""
        return Maps.of({name: array for name, array in self.arrays().items() if name not in names})

    def telling(self, transmitter: Any, power_db: Any) -> "Maps":
        """Hide the transmitters and the power as NaN where their flag is False. A flag is one for all maps, or each."""
        arrays = self.arrays()
        for name, told in (("transmitter", transmitter), ("power_db", power_db)):
            if name in arrays:
                arrays[name] = np.where(told, arrays[name].T, np.float32("nan")).T
        return Maps.of(arrays)

    def sources(self) -> Float[np.ndarray, "maps sources 2"]:
        """The position of each transmitter, or NaN."""
        position = np.full((len(self), 2), np.nan, np.float32) if self.transmitter is None else self.transmitter
        return position.reshape(len(self), -1, 2)

    def optional_inputs(self) -> list[str]:
        """The inputs present beside the samples, the buildings and the cell size, named as in a model's `reads`."""
        located = np.isfinite(self.sources()[..., 0])
        told = {"transmitter": located.any(), "sources": located[:, 1:].any()}
        for name in ("power_db", "frequency_mhz", "fine_building"):
            told[name] = name in self.arrays() and not np.isnan(self.arrays()[name]).all()
        return [*self.layers, *(name for name in told if told[name])]

    def read(self, indices: Int[np.ndarray, "chosen"]) -> "Maps":
        """The maps at `indices`."""
        return Maps.of({name: array[indices] for name, array in self.arrays().items()})

    def fingerprint(self) -> str:
        """A digest of the content but for the power and the frequency, which stored fingerprints leave out."""
        digest = hashlib.sha256()
        for name, array in self.without("power_db", "frequency_mhz").arrays().items():
            digest.update(f"{name}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]


FIELDS = tuple(field.name for field in dataclasses.fields(Maps) if field.name != "layers")


def require_layers(names: Iterable[str], present: Container[str]) -> None:
    """Refuse a layer that the maps lack, or whose name has another meaning."""
    for name in names:
        if name in (*FIELDS, "format_version"):
            raise InputError(f"a layer cannot be named {name}")
        if name not in present:
            raise InputError(f"the model reads the layer {name!r}, which was not given with these maps")


@runtime_checkable
class MapSource(Protocol):
    """Maps of one shape with random access, whether in memory (`Maps`) or on disk."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def city(self) -> Int[np.ndarray, "maps"]: ...

    def __len__(self) -> int: ...

    def read(self, indices: Int[np.ndarray, "chosen"]) -> Maps: ...

    def fingerprint(self) -> str: ...
