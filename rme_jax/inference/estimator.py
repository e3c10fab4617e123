"""Load a model or a baseline, and predict with it."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from rme_jax.data.checks import checked_readings
from rme_jax.data.maps import Maps
from rme_jax.data.tokens import observe
from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.inference.baselines import BASELINES, Predictor
from rme_jax.inference.network import Network
from rme_jax.nets.stages import Prediction
from rme_jax.scene import Observation
from rme_jax.storage.saved import load_trained, run_of
from rme_jax.storage.shipped import shipped_name
from rme_jax.storage.weights import TrainedModel
from rme_jax.units import Output

MAX_CELLS = 4096**2  # of one map
MAX_PIXELS = 16384**2  # of its finer building mask


@dataclasses.dataclass(frozen=True)
class Estimator:
    """A trained model or a baseline. `load` makes one."""

    name: str
    predictor: Predictor = dataclasses.field(repr=False)
    trained: TrainedModel | None = dataclasses.field(default=None, repr=False)  # None for a baseline
    workdir: Path | None = None  # if it comes from a run

    @classmethod
    def of(cls, trained: TrainedModel, name: str = "", workdir: Path | None = None) -> "Estimator":
        """The estimator of a model in memory."""
        return cls(name or trained.spec.name, Network(trained.spec, trained.variables), trained, workdir)

    @property
    def predicts_buildings(self) -> bool:
        """Whether it was trained to predict inside buildings."""
        return self.trained is not None and not self.trained.config.get("loss", {}).get("free_space_only", True)

    @property
    def reads(self) -> tuple[str, ...]:
        """The inputs that it reads beside the samples and the buildings, such as "transmitter" and its layers."""
        return self.predictor.reads

    def predict(
        self,
        db: Any,
        sampled: Any,
        building: Any,
        cell_m: Any = None,
        transmitter: Any = None,
        power_db: Any = None,
        frequency_mhz: Any = None,
        *,
        layers: Mapping[str, Any] | None = None,
    ) -> Output:
        """The level in every cell, from the readings in the `sampled` cells of `db`.

        Args:
            db: Levels in dB, (height, width) or (maps, height, width). It is read only where `sampled` is True.
            sampled: True where there is a reading. With `transmitter` and `power_db` there may be none.
            building: True inside buildings. One mask may serve all maps. It may be finer than `db` by a whole factor.
            cell_m: The side of a cell in metres, for all maps or for each. The default is 4, and 1 for a `walls` model.
            transmitter: Its (row, column) in cells, if known, for all maps or for each, with NaN where it is not.
                Several whose signals add up are (sources, 2) for one map, and (maps, sources, 2) padded with NaN.
            power_db: The level that a path loss of 0 dB would read, if known: the EIRP for readings in dBm, and 0 for
                gains. For all maps, for each, or for each source, with NaN where it is unknown.
            frequency_mhz: For all maps or for each. The default is 5900.
            layers: Further maps by name, such as "height".

        A transmitter, power, frequency or layer that is not in `reads` is refused.

        Returns:
            Arrays shaped like `db`, which are NaN in buildings unless the model was trained to predict there.
        """
        maps = self._checked(db, sampled, building, cell_m, transmitter, power_db, frequency_mhz, layers)
        output = self.predict_all_cells(maps, np.arange(len(maps)))
        if not self.predicts_buildings:
            output = output.without(maps.building)
        return output[0] if np.ndim(db) == 2 else output

    def observe(self, *arguments: Any, **keywords: Any) -> Observation:
        """The arguments of `predict` as the networks take them: a batch, on the 0..1 scale."""
        maps, network = self._checked(*arguments, **keywords), self._network()
        network.check(maps, np.arange(len(maps)))
        return jax.device_put(observe(network.inputs(maps), network.spec.scale))

    def apply(self, observation: Observation) -> Prediction:
        """The model as a pure function, for `jax.jit` and `jax.grad`. Its maps are on the 0..1 scale."""
        return self._network().apply(observation)

    def _network(self) -> Network:
        if not isinstance(self.predictor, Network):
            raise InputError(f"{self.name} does not run in JAX")
        return self.predictor

    def _checked(self, db: Any, sampled: Any, building: Any, cell_m: Any = None, *rest: Any, **keywords: Any) -> Maps:
        if self.trained and self.trained.spec.stage1.traits.radiomapseer:
            cell_m, keywords["indoors"] = 1.0 if cell_m is None else cell_m, True
        maps = checked_readings(db, sampled, building, cell_m, *rest, **keywords)
        for name in maps.optional_inputs():
            if name not in (*self.reads, "fine_building"):  # that has given the cells' own mask
                key = "train.known_transmitter_share" if name == "transmitter" else "model.layers"
                advice = f"train a model with {key}" if name in ("transmitter", *maps.layers) else "use pretrained"
                what = "positions of several transmitters" if name == "sources" else name
                raise InputError(f"{self.name} does not read the {what}: leave it out, or {advice}")
        return maps

    def predict_all_cells(self, maps: Maps, indices: Int[np.ndarray, "maps"]) -> Output:
        """As `predict`, buildings included, for checked maps that are NaN outside their samples.

        `indices` are the maps' numbers, for messages.
        """
        if math.prod(maps.shape) > MAX_CELLS:
            raise InputError(
                f"a map may have {MAX_CELLS:,} cells, not {maps.shape[0]}x{maps.shape[1]}: use larger ones"
            )
        if maps.fine_building is not None and maps.fine_building[0].size > MAX_PIXELS:
            raise InputError(
                f"a finer building mask may have {MAX_PIXELS:,} pixels, not {maps.fine_building[0].size:,}"
            )
        self.predictor.check(maps, indices)
        output = self.predictor(maps)
        if (broken := ~np.isfinite(output.db).all((1, 2))).any():
            raise InputError(f"map {indices[broken.argmax()]}: {self.name} predicts NaN for it")
        return output


def load(model: StrPath = "pretrained") -> Estimator:
    """A model by the same names as `--model`.

    That is `pretrained`, `radiomapseer` or a version such as `pretrained-1`; a run's folder (its best checkpoint), one
    checkpoint's folder or a weights file; or a baseline: `nearest`, `linear`, `cubic`, `kriging` or `propagation`.

    >>> sampled = np.array([[True, False, False, True]])
    >>> load("nearest").predict([[-60, 0, 0, -90]], sampled, np.zeros_like(sampled)).db.round()
    array([[-60., -60., -90., -90.]], dtype=float32)
    """
    if isinstance(model, str) and model in BASELINES:
        return Estimator(model, BASELINES[model]())
    path, shipped = Path(model).expanduser(), shipped_name(model)
    if not shipped and not path.exists():
        names = ", ".join(["pretrained", "radiomapseer", *BASELINES])
        raise InputError(f"{model}: no such run or weights file, nor one of {names}")
    workdir = run_of(path) if not shipped and path.is_dir() else None
    return Estimator.of(load_trained(model), str(model), workdir)
