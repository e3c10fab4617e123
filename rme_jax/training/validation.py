"""Scores on the validation maps, whose samples are the same at every step and in every run."""

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from rme_jax.data.batching import distribute
from rme_jax.data.maps import Maps
from rme_jax.data.tokens import observe
from rme_jax.evaluation import scores
from rme_jax.nets.model import ModelSpec
from rme_jax.scene import BATCH_AXIS
from rme_jax.training.state import TrainState
from rme_jax.training.step import make_predict_step
from rme_jax.units import Output


class Validator:
    """Keeps the maps' observations on the devices, in batches of one shape."""

    def __init__(self, config: ConfigDict, spec: ModelSpec, maps: Maps, mesh: Mesh, state_shapes: TrainState) -> None:
        self.maps, self._all_cells = maps, not config.loss.free_space_only
        self._scale, self._gives_map = spec.scale, spec.stage1.traits.gives_map
        told = spec.transmitter_channel != "none" and config.train.known_transmitter_share == 1  # it knows no other way
        empty = ~maps.arrays()["sampled"].any((1, 2))
        observation = observe(maps.telling(empty | told, empty | (config.train.known_power_share == 1)), self._scale)
        size = -(-min(config.train.batch_size, len(maps)) // mesh.size) * mesh.size
        self._batches = [
            jax.tree.map(lambda x, rows=rows: distribute(x[rows], mesh, BATCH_AXIS), observation)
            for rows in np.resize(np.arange(len(maps)), (-(-len(maps) // size), size))
        ]
        self._predict = make_predict_step(config, spec, mesh).lower(state_shapes, self._batches[0]).compile()

    def __call__(self, state: TrainState) -> tuple[dict[str, float], Output]:
        """The scores, named as in the metrics file, and the predictions."""
        predictions = [self._predict(state, batch) for batch in self._batches]
        parts = [
            Output.from_unit(self._scale, p.final, p.dense if self._gives_map else None, p.std, p.transmitter, None)
            for p in predictions
        ]
        output = Output.join(parts)[: len(self.maps)]
        summary = scores.summarize(scores.measure(output, self.maps, self._all_cells))
        return {f"val_{name}": value for name, value in summary.items()}, output
