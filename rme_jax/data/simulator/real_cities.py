"""RadioMapSeer's cities as buildings to simulate in. Only its training split is used, so the others stay unseen."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from rme_jax.errors import InputError
from rme_jax.files import open_npz


class RealCities(NamedTuple):
    """Building masks with pixels of 1 m."""

    city: Int[np.ndarray, "cities"]
    building: Bool[np.ndarray, "cities rows columns"]

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.city.tobytes() + np.packbits(self.building).tobytes()).hexdigest()

    def choice(self, seed: int, number: Any) -> Any:
        """Which city a simulation takes for its city of this `number`: each in turn, in an order set by the seed."""
        return np.random.default_rng(seed).permutation(len(self.city))[number % len(self.city)]

    def mask(self, seed: int, number: Any, shape: tuple[int, ...], pixel_m: float) -> Bool[np.ndarray, "height width"]:
        """The middle of that city, mirrored at its edges where the map is larger."""
        building = self.building[self.choice(seed, number)]
        metres = (
            np.floor((np.arange(count) + 0.5 - count / 2) * pixel_m + side / 2).astype(int) % (2 * side)
            for count, side in zip(shape, building.shape, strict=True)
        )
        return np.pad(building, [(0, side) for side in building.shape], "symmetric")[np.ix_(*metres)]


def open_cities(path: str, leave_out: Sequence[int]) -> RealCities:
    """From RadioMapSeer's zip or folder, or from an `.npz` of its `city` numbers and bit-packed `building` masks."""
    from rme_jax.data.sources.radiomapseer import PIXELS, decode_buildings, open_archive, split_of_cities

    source = Path(path).expanduser()
    splits = split_of_cities()
    if unknown := set(leave_out) - {0, *splits}:
        raise InputError(f"leave_out names {min(unknown)}, which is no city of RadioMapSeer")
    wanted = {city for city, split in splits.items() if split == "train"} - set(leave_out)
    if source.suffix.lower() == ".npz":
        with open_npz(source, "a file of cities") as file:
            city, packed = np.asarray(file.get("city", ())), np.asarray(file.get("building", ()))
            if city.ndim != 1 or packed.dtype != np.uint8 or packed.shape != (len(city), PIXELS, PIXELS // 8):
                raise InputError(f"it needs `city`, and `building` from np.packbits of {PIXELS}x{PIXELS} masks")
            masks = dict(zip(city.tolist(), np.unpackbits(packed, axis=-1).view(bool), strict=True))
    else:
        with open_archive(source, "DPM") as archive:
            masks = {city: decode_buildings(archive.buildings(city)) for city in wanted & archive.cities.keys()}
    if not (cities := sorted(wanted & masks.keys())):
        raise InputError(f"{source} has no city of RadioMapSeer's training split that is not left out")
    return RealCities(np.array(cities, np.int64), np.stack([masks[city] for city in cities]))
