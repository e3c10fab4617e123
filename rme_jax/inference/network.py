"""Run a model on any number of maps, of any size, with a bounded number of compilations.

The stages compile apart: stage 1 once for each bucket of sample counts, and stage 2 once for each map size.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from rme_jax.data.maps import Maps
from rme_jax.data.tokens import observe, token_bucket
from rme_jax.errors import InputError
from rme_jax.inference.tiling import Tile, tiles
from rme_jax.nets.model import ModelSpec
from rme_jax.nets.stages import Estimate, Prediction
from rme_jax.ops import backend
from rme_jax.ops.padding import skip_padded_maps
from rme_jax.ops.threads import core_count, map_on_threads
from rme_jax.ops.traces import call_kept
from rme_jax.propagation.path_loss import REFERENCE_MHZ
from rme_jax.propagation.sources import MOST_FOUND
from rme_jax.scene import Observation
from rme_jax.units import Output

MAX_UNTILED_CELLS = 1536**2  # for a stage 2 that sees the whole map: about 3 GB
_CPU_BATCH, _CPU_CELLS = 16, 2**16  # at most, in one call
_ACCELERATOR_BATCHES = (1, 16, 256)
_ACCELERATOR_CELLS = 2**20  # in one call


@functools.partial(jax.jit, static_argnames=("spec", "stage"))
def _run_stage(spec: ModelSpec, stage: str, variables: Any, inputs: Any, count: Any) -> Any:
    """One stage on the first `count` maps of `inputs`; the rest are padding."""

    def run(variables: Any, inputs: Any, count: Any) -> dict[str, Any]:
        apply = functools.partial(spec.build().apply, variables, train=False, method=stage)
        return skip_padded_maps(apply, inputs, count)._asdict()

    # Without the other stage's weights, models that have a stage in common share its compiled code.
    own = "stage1" if stage == "estimate" else "stage2"
    variables = {kind: {own: tree[own]} for kind, tree in variables.items() if own in tree}
    ours = all(each.kind.__module__.startswith("rme_jax.") for each in (spec.stage1, spec.stage2))
    arguments, record = (variables, inputs, count), Estimate if stage == "estimate" else Prediction
    return record(**call_kept(run, f"{stage} {spec.record()}", *arguments) if ours else run(*arguments))


class Network:
    """Both stages of a model or, with `refine` false, stage 1 alone."""

    def __init__(self, spec: ModelSpec, variables: dict[str, Any], refine: bool = True) -> None:
        self._on_cpu = backend.on_cpu()
        self.spec = dataclasses.replace(spec, dtype="float32") if self._on_cpu else spec  # as fast, and more exact
        self._scale, self._refines = spec.scale, refine
        self.reads = spec.reads
        # Threads share one CPU device, and so one compilation. Accelerators take turns.
        devices = jax.local_devices()[: 1 if self._on_cpu else None]
        self._variables = [jax.device_put(variables, device) for device in devices]
        # cuDNN can fail if one thread loads a program on a GPU while another records one there.
        self._locks = [contextlib.nullcontext() if self._on_cpu else threading.Lock() for _ in devices]

    def check(self, maps: Maps, indices: Int[np.ndarray, "maps"]) -> None:
        """Refuse what this model cannot do. `indices` are the maps' numbers, for the message."""
        spec, counts = self.spec, maps.arrays()["sampled"].sum((1, 2))
        if spec.stage1.traits.radiomapseer:
            for name, own in {"cell_m": 1.0, "power_db": 0.0, "frequency_mhz": REFERENCE_MHZ}.items():
                given = maps.arrays().get(name, np.array(own))
                if len(other := given[np.abs(given - own) > 0]):
                    cause = f"{spec.name} is for RadioMapSeer at 256x256, whose {name} is {own:g}, not {other[0]:g}"
                    raise InputError(f"{cause}; use pretrained for other maps")
        if self._refines and (spec.stage2.traits.bounded or spec.stage1.traits.radiomapseer):
            self._scale.check_reach(maps.db, indices)
        if self._refines and spec.stage2.traits.halo is None and math.prod(maps.shape) > MAX_UNTILED_CELLS:
            raise InputError(
                f"{spec.name} takes maps of at most {MAX_UNTILED_CELLS:,} cells, not {maps.shape[0]}x{maps.shape[1]}: "
                "use larger cells, or a plain UNet such as pretrained"
            )
        if (most := spec.stage1.traits.most_samples) and counts.max() > most:
            number = indices[counts.argmax()]
            raise InputError(f"map {number}: {spec.name} takes at most {most} samples, not {counts.max()}")
        located = np.isfinite(maps.sources()[..., 0])
        unknown = located.sum(1) != 1
        if not counts.all():
            self._check_empty(maps, counts == 0, located, indices)
        if spec.transmitter_channel == "required" and unknown.any():
            raise InputError(
                f"map {indices[unknown.argmax()]}: this {spec.name} was always told where the transmitter is in "
                "training, so it needs transmitter= (or --known_transmitter)"
            )

    def _check_empty(self, maps: Maps, empty: np.ndarray, located: np.ndarray, indices: np.ndarray) -> None:
        """Without samples, a model needs the transmitters, and their power unless it learned that from its data."""
        spec, power_db = self.spec, maps.arrays().get("power_db", np.full(len(maps), np.nan)).reshape(len(maps), -1)
        told = (np.isfinite(power_db) | ~located).all(1) | ("power_db" not in spec.reads)
        told |= spec.stage1.traits.radiomapseer
        causes = {
            "and this model needs some": (spec if self._refines else spec.stage1.traits).least_samples,
            "so it needs transmitter= (or --known_transmitter)": ~located[:, 0],
            "so it needs power_db= (or --power_db)": ~told,
        }
        for cause, holds in causes.items():
            if (bad := empty & (holds > 0)).any():
                raise InputError(f"map {indices[bad.argmax()]}: there are no samples, {cause}")

    def __call__(self, maps: Maps) -> Output:
        """Maps are grouped by sample count, so one with many samples does not make the rest pay for its padding."""
        maps, coarse = self.inputs(maps), self.spec.stage1.traits.cheap_padding
        buckets = np.array([token_bucket(int(count), coarse) for count in maps.arrays()["sampled"].sum((1, 2))])
        sizes, cells = self._batch_sizes(maps.shape), math.prod(maps.shape)
        most = min(sizes[-1], -(-len(maps) // (2 * core_count()))) if self._on_cpu else sizes[-1]
        chunks = []
        for bucket in np.unique(buckets)[::-1]:  # the slowest first, so that the cores finish together
            group = np.flatnonzero(buckets == bucket)
            chunks += np.split(group, range(most, len(group), most))

        def run(number: int) -> Output:
            rows = chunks[number]
            padded = np.resize(rows, min(size for size in sizes if size >= len(rows)))
            observation = observe(maps.read(padded), self._scale, int(buckets[rows[0]]))
            device = number % len(self._variables)
            with self._locks[device]:
                return self._predict(self._variables[device], observation, len(rows))[: len(rows)]

        return Output.join(map_on_threads(run, range(len(chunks)), cells))[np.argsort(np.concatenate(chunks))]

    def inputs(self, maps: Maps) -> Maps:
        """What the model reads of these maps. What they lack is filled in, so that it compiles once."""
        maps = maps.with_layers(self.spec.layers).without(*{"fine_building"} - set(self.reads))
        given, count = maps.sources(), max(maps.sources().shape[1], MOST_FOUND)
        position, power_db = (np.full((len(maps), count, *rest), np.nan, np.float32) for rest in ((2,), ()))
        position[:, : given.shape[1]] = given
        if maps.power_db is not None:
            power_db[:, : given.shape[1]] = maps.power_db.reshape(len(maps), -1)
        if self.spec.stage1.traits.radiomapseer:
            power_db[:] = 0
        mhz = maps.arrays().get("frequency_mhz", np.full(len(maps), REFERENCE_MHZ, np.float32))
        return dataclasses.replace(maps, transmitter=position, power_db=power_db, frequency_mhz=mhz)

    def apply(self, observation: Observation) -> Any:
        """The `Prediction` for a batch in one piece, which JAX can transform."""
        model, variables = self.spec.build(), self._variables[0]
        if self._refines:
            return model.apply(variables, observation, train=False)
        estimate: Any = model.apply(variables, observation, train=False, method="estimate")
        return Prediction(estimate.dense, estimate.dense, estimate.std, estimate.transmitter, None, estimate.sources)

    def _batch_sizes(self, shape: tuple[int, ...]) -> list[int]:
        """What a call's maps are padded to."""
        if self._on_cpu:
            return [min(_CPU_BATCH, max(1, _CPU_CELLS // math.prod(shape)))]
        most = max(1, _ACCELERATOR_CELLS // math.prod(shape))
        return sorted({min(size, most) for size in _ACCELERATOR_BATCHES})

    def _predict(self, variables: Any, observation: Any, count: int) -> Output:
        estimate = _run_stage(self.spec, "estimate", variables, observation, np.int32(count))
        places = estimate.transmitter, estimate.sources
        if not self._refines:
            return Output.from_unit(self._scale, estimate.dense, None, estimate.std, *places)
        final, std = self._refine(variables, estimate, np.int32(count))
        dense = estimate.dense if self.spec.stage1.traits.gives_map else None
        return Output.from_unit(self._scale, final, dense, std, *places)

    def _refine(self, variables: Any, estimate: Estimate, count: Any) -> tuple[Any, Any]:
        """The final map and its deviation. A purely convolutional stage 2 takes a large map a window at a time."""
        spec, traits, shape = self.spec, self.spec.stage2.traits, estimate.dense.shape
        estimate = estimate._replace(sources=None)
        cut = tiles(shape[1:], traits.halo, traits.stride) if traits.halo else []
        if len(cut) <= 1:
            prediction = _run_stage(spec, "refine", variables, estimate, count)
            return prediction.final, prediction.std
        grids = jax.device_get(estimate._replace(transmitter=None))

        def run(tile: Tile) -> Any:
            prediction = _run_stage(spec, "refine", variables, jax.tree.map(lambda x: x[:, *tile.window], grids), count)
            return jax.device_get((prediction.final, prediction.std))

        def join(*parts: np.ndarray) -> np.ndarray:
            whole = np.empty(shape, np.float32)
            for tile, part in zip(cut, parts, strict=True):
                whole[:, *tile.target] = part[:, *tile.kept]
            return whole

        parts = map_on_threads(run, cut, grids.dense[:, *cut[0].window].size) if self._on_cpu else map(run, cut)
        return jax.tree.map(join, *parts)
