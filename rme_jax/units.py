"""Conversion between dB, which users give and get, and the 0..1 scale of the networks."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from rme_jax.errors import InputError

Z90 = 1.645  # a normal variable lies within this many standard deviations of its mean 90% of the time
RADIOUNET_THRESHOLD = 0.2  # on the default 0..1 scale: RadioUNet counts anything weaker as no signal
_MARGIN = 0.1  # how far beyond 0..1 a level may lie before it counts as outside the scale
_STRAY_SHARE = 0.1  # the share of a map's levels that may lie outside, as deep fades do


@dataclasses.dataclass(frozen=True)
class Scale:
    """The levels that are 0 and 1 to a network, by default RadioMapSeer's range."""

    db_min: float = -147.0
    db_max: float = -47.84

    @property
    def span(self) -> float:
        return self.db_max - self.db_min

    def to_unit(self, db: Any) -> Any:
        return (db - self.db_min) / self.span

    def to_db(self, value: Any) -> Any:
        return value * self.span + self.db_min

    def check_reach(self, db: Float[np.ndarray, "maps height width"], indices: Any, label: str = "map") -> None:
        """Refuse levels far outside the scale, for which a sigmoid would give a wrong map that looks normal."""
        outside = np.abs(self.to_unit(db) - 0.5) > 0.5 + _MARGIN
        bad = outside.sum((1, 2)) > _STRAY_SHARE * np.isfinite(db).sum((1, 2))
        if bad.any():
            index = int(np.argmax(bad))
            raise InputError(
                f"{label} {indices[index]}: it has levels such as {db[index][outside[index]][0]:.4g} dB, "
                f"but this model only gives {self.db_min:g} to {self.db_max:g} dB: "
                "check the unit, or train with model.db_min and model.db_max set to cover them"
            )


@dataclasses.dataclass(frozen=True)
class Output:
    """What `predict` returns. A field is None where the model has no such output."""

    db: Float[np.ndarray, "*maps height width"]
    dense_db: Float[np.ndarray, "*maps height width"] | None = None  # stage 1's map
    std_db: Float[np.ndarray, "*maps height width"] | None = None
    transmitter: Float[np.ndarray, "*maps 2"] | None = None  # (row, column) in cells; of several, the strongest
    sources: Float[np.ndarray, "*maps sources 2"] | None = None  # all of them, padded with NaN

    @classmethod
    def from_unit(cls, scale: Scale, final: Any, dense: Any, std: Any, transmitter: Any, sources: Any) -> "Output":
        """From a network's outputs."""
        return cls(
            db=scale.to_db(np.asarray(final)),
            dense_db=None if dense is None else scale.to_db(np.asarray(dense)),
            std_db=None if std is None else scale.span * np.asarray(std),
            transmitter=None if transmitter is None else np.array(transmitter),
            sources=None if sources is None else np.array(sources),
        )

    @classmethod
    def join(cls, parts: list["Output"]) -> "Output":
        """The maps of several outputs in a row."""
        return cls(**{name: np.concatenate([vars(part)[name] for part in parts]) for name in parts[0].arrays()})

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are present, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    def without(self, cells: Bool[np.ndarray, "*maps height width"]) -> "Output":
        """With NaN in these cells."""
        grids = {name: array for name, array in self.arrays().items() if name.endswith("db")}
        return dataclasses.replace(self, **{name: np.where(cells, np.nan, array) for name, array in grids.items()})

    def __getitem__(self, index: Any) -> "Output":
        """Some of the maps."""
        return Output(**{name: array[index] for name, array in self.arrays().items()})
