"""Set up a model for training: its state on the devices, its input, and its compiled steps."""

import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from rme_jax.config import model_spec
from rme_jax.data.batching import Feed, Work, distribute
from rme_jax.data.drawing import Drawing
from rme_jax.data.maps import MapSource
from rme_jax.data.sampling import Sampling
from rme_jax.errors import InputError
from rme_jax.nets.model import ModelSpec, find_stages
from rme_jax.ops.memory import release_freed_memory
from rme_jax.storage.weights import TrainedModel, fill, named_leaves
from rme_jax.training import hosts
from rme_jax.training.datasets import Datasets, most_samples
from rme_jax.training.run import Resumed
from rme_jax.training.state import TrainState, create_state
from rme_jax.training.step import make_train_step
from rme_jax.training.validation import Validator
from rme_jax.training.window import spans, steps_per_call

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1


class Lane(NamedTuple):
    """One set of training maps."""

    feed: Feed
    train_step: Any  # (state, work) -> (state, metrics)
    cells: int  # in all its maps, which is its weight among the sets


@dataclasses.dataclass
class Trainer:
    config: ConfigDict
    spec: ModelSpec
    mesh: Mesh
    lanes: list[Lane]
    state: TrainState
    validate: Validator

    @classmethod
    def create(
        cls, config: ConfigDict, data: Datasets, resumed: Resumed | None = None, source: TrainedModel | None = None
    ) -> "Trainer":
        """Uploading the maps and the compilations (weights, training, validation) all run at once."""
        train, sampling = config.train, Sampling.of(config.train)
        spec = ModelSpec.from_record(resumed.record["model"]) if resumed else _new_spec(config, data, source)
        if spec.stage2.traits.bounded:
            levels = np.where(data.validation.building, np.nan, data.validation.db)
            spec.scale.check_reach(levels, range(len(levels)), "validation map")
        mesh = hosts.make_mesh(train.batch_size)
        shapes = jax.tree.map(
            lambda leaf: leaf.update(sharding=NamedSharding(mesh, PartitionSpec())),
            jax.eval_shape(lambda: create_state(config, spec)),
        )

        def lane(maps: MapSource) -> Lane:
            """Its batches have about as many cells as the first set's."""
            scaled = train.batch_size * math.prod(data.train.shape) / math.prod(maps.shape)
            feed = Feed(
                maps,
                sampling,
                mesh,
                batch_size=train.batch_size if maps is data.train else math.ceil(scaled / mesh.size) * mesh.size,
                steps_per_call=steps_per_call(train),
                seed=config.seed,
                device_bytes=None if config.data.device_gb is None else 1e9 * config.data.device_gb,
            )
            augment = train.augment and not spec.stage1.traits.radiomapseer
            shares = train.known_transmitter_share, train.known_power_share
            drawing = Drawing(sampling, spec.scale, most_samples(maps, sampling), augment, *shares)
            train_step = make_train_step(config, spec, drawing, mesh, feed.resident).lower(shapes, feed.work(range(1)))
            return Lane(feed, train_step.compile(), len(maps) * math.prod(maps.shape))

        state = fill(shapes, resumed.state, "the checkpoint") if resumed else None
        state = create_state(config, spec, source) if source and not resumed else state
        with ThreadPoolExecutor(2) as pool:
            starting = pool.submit(lambda: state or create_state(config, spec))
            validation = pool.submit(Validator, config, spec, data.validation, mesh, shapes)
            others = pool.map(lane, data.more)
            lanes = [lane(data.train), *others]
        state = jax.tree.map(lambda leaf: distribute(np.array(leaf), mesh), starting.result())
        release_freed_memory()
        return cls(config, spec, mesh, lanes, state, validation.result())

    def calls(self) -> Iterator[tuple[Any, range, Work]]:
        """Each remaining call, with its steps and its input. The sets take turns in an order fixed by the step."""
        edges = np.cumsum([lane.cells for lane in self.lanes])
        turns = [
            (span, np.searchsorted(edges, span.start * _GOLDEN % 1 * edges[-1], side="right"))
            for span in spans(self.config.train, int(self.state.step))
        ]
        feeds = [lane.feed.calls([span for span, turn in turns if turn == at]) for at, lane in enumerate(self.lanes)]
        return ((self.lanes[turn].train_step, *next(feeds[turn])) for _, turn in turns)

    def close(self) -> None:
        for lane in self.lanes:
            lane.feed.close()

    def describe(self) -> str:
        parameters = sum(leaf.size for leaf in jax.tree.leaves(self.state.trained))
        devices = f"{self.mesh.size} x {self.mesh.devices[0].device_kind}"
        maps = "kept on the device" if self.lanes[0].feed.resident else "streamed"
        return f"{self.spec.name}, {parameters:,} trained parameters, on {devices}, maps {maps}"

    def snapshot(self) -> dict[str, Any]:
        """What a checkpoint holds, copied to the host: the next step reuses the state's buffers during the save."""
        state = jax.tree.map(np.array, jax.device_get(self.state))
        return {"variables": named_leaves(jax.device_get(state.variables(self.config))), "state": named_leaves(state)}


def _new_spec(config: ConfigDict, data: Datasets, source: TrainedModel | None) -> ModelSpec:
    """A model that is told where the transmitter is reads that, and one that is always told needs it."""
    like = source and source.spec
    if like and config.fresh_stage1:
        like = dataclasses.replace(like, stage1=find_stages(like.name)[0])
    spec = model_spec(config, like) if like else model_spec(config, map_shape=data.train.shape)
    train, first, empty = config.train, data.train.read(np.arange(1)), Sampling.of(config.train).may_be_empty
    share, powered = train.known_transmitter_share, "power_db" in spec.reads
    finer = any(maps.read(np.arange(1)).fine_building is not None for maps in (data.train, *data.more))
    faults = {
        f"{spec.name} is for RadioMapSeer's cells of 1 m: prepare it with --size=256": (
            spec.stage1.traits.radiomapseer and first.cell_m[0] != 1
        ),
        "train.known_transmitter_share is above 0, but the maps do not say where the transmitter is": (
            share and first.transmitter is None
        ),
        "train.known_power_share is above 0, but the maps have no power_db": (
            train.known_power_share and first.power_db is None
        ),
        f"train.known_power_share is above 0, but {spec.name} does not read the power": (
            train.known_power_share and not powered
        ),
        "train.fine_building is true, but the maps have no finer mask": train.fine_building and not finer,
        f"train.fine_building is true, but {spec.name} does not read a finer mask": (
            train.fine_building and "fine_building" not in spec.reads
        ),
        f"train.min_samples is 0, but {spec.name} needs samples": empty and spec.stage1.traits.least_samples,
        f"train.min_samples is 0, so the maps need a transmitter{' and a power_db' * powered}": (
            empty and (first.transmitter is None or (powered and first.power_db is None))
        ),
    }
    if fault := next((fault for fault in faults if faults[fault]), None):
        raise InputError(fault)
    spec = dataclasses.replace(spec, least_samples=0) if empty else spec
    if not (share or empty) and spec.transmitter_channel == "none":
        return spec
    always = (share == 1 or not train.max_samples) and np.isfinite(data.validation.sources()[:, 0]).all()
    return dataclasses.replace(spec, transmitter_channel="required" if always else "optional")
