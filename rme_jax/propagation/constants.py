"""All that the propagation stage's result depends on, and the versions of it that were released."""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from rme_jax.propagation.gaussian_process import Regime
from rme_jax.propagation.locate import RayModel
from rme_jax.propagation.path_loss import Physics


class Averaging(NamedTuple):
    """How the first version weighs its four candidates."""

    evidence: Array  # power on the process's likelihood
    redundancy: Array  # readings at which that power is halved
    mass: Array  # power on the search's weight
    position_std: Array  # a candidate's deviation: in cells, and more per cell of the posterior's radius
    spread: Array  # factors on the variance within and between candidates


class Ensemble(NamedTuple):
    """The traces of later versions, and when they are spent."""

    members: Array  # by group and member: the grid's shift in rows and columns, and the built share that blocks a cell
    doubt: Array  # the radius of the position's posterior from which it is in doubt, in cells and in metres
    clean: Array  # the misfit of a reading, up to which the traces explain a map well enough to count its transmitters
    position_std: Array  # as in `Averaging`
    hedge: Array  # for processes on single members: the power on their evidence, and the most that they weigh


class Constants(NamedTuple):
    """`python -m benchmarks.fit_stage` fits all but the physics. Exactly one of the last two is given."""

    physics: Physics
    rays: RayModel
    regimes: Regime
    averaging: Averaging | None = None
    ensemble: Ensemble | None = None

    @classmethod
    def of(cls, parts: Mapping[str, Mapping[str, Any]]) -> "Constants":
        """From the form in which a model stores them."""
        kinds: dict[str, Any] = {"rays": RayModel, "regimes": Regime, "averaging": Averaging, "ensemble": Ensemble}
        fitted = {
            name: kinds[name](**{key: np.array(x, np.float32) for key, x in parts[name].items()})
            for name in parts.keys() - {"physics"}
        }
        return cls(Physics(**parts["physics"]), **fitted)


def released_stage(version: int = 2) -> dict[str, Any]:
    """The `constants` and `channels` of a released version of the stage, by default the newest.

    A released file never changes, since weights of format 1 rest on the first without holding it.
    """
    return json.loads(resources.files(__package__).joinpath(f"stage-{version}.json").read_text())
