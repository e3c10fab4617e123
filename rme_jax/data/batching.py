"""Which maps each training step gets, and how they reach the devices."""

import collections
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int

from rme_jax.data.maps import Maps, MapSource
from rme_jax.data.sampling import Sampling
from rme_jax.scene import BATCH_AXIS

_PREFETCH = 2  # calls read ahead of the one that is running
_CPU_BYTES = 2e9  # for maps kept in memory, over all CPU devices together: each holds a copy
_ACCELERATOR_SHARE = 0.4  # of its memory; the rest is for activations


class Work(NamedTuple):
    """The input of one call of the train step. Slots are sharded over the devices."""

    maps: dict[str, Array]  # the arrays of `Maps`: all maps on each device, or each device's own for this call
    rows: Int[Array, "steps slots"]  # into a device's `maps`
    valid: Bool[Array, "steps slots"]  # False for the slots that pad a batch and the steps that pad a call


class Feed:
    """Batches in an order that depends only on the seed and the step, so a resumed run sees what an unbroken one does.

    Each epoch is a fresh permutation, and a batch may straddle two. Maps that fit in `device_bytes` stay on the
    devices. Otherwise, and with several hosts, each host reads its own slots a little ahead of the step.
    """

    def __init__(
        self,
        source: MapSource,
        sampling: Sampling,
        mesh: Mesh,
        *,
        batch_size: int,
        steps_per_call: int,
        seed: int,
        device_bytes: float | None = None,
    ) -> None:
        self._source, self._sampling, self._mesh, self._seed = source, sampling, mesh, seed
        self._batch_size, self._steps = batch_size, steps_per_call
        self._per_device = -(-batch_size // mesh.size)
        self._permutation = functools.lru_cache(2)(self._shuffle)
        size = len(source) * sum(array.nbytes for array in source.read(np.arange(1)).arrays().values())
        budget = _device_budget(mesh) if device_bytes is None else device_bytes
        self.resident = jax.process_count() == 1 and size <= budget
        self._reader = ThreadPoolExecutor(1)
        self._all_maps = self._reader.submit(self._upload) if self.resident else None  # while the model is set up

    def order(self, step: int) -> Int[np.ndarray, "batch"]:
        """The maps of one step."""
        epochs, places = np.divmod(step * self._batch_size + np.arange(self._batch_size), len(self._source))
        return np.concatenate([self._permutation(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])

    def calls(self, spans: Iterable[range]) -> Iterator[tuple[range, Work]]:
        """The work for each span of at most `steps_per_call` steps."""
        ahead: collections.deque[tuple[range, Future[Work]]] = collections.deque()
        for span in spans:
            ahead.append((span, self._reader.submit(self.work, span)))
            if len(ahead) > _PREFETCH:
                yield ahead[0][0], ahead.popleft()[1].result()
        for span, work in ahead:
            yield span, work.result()

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _shuffle(self, epoch: int) -> Int[np.ndarray, "maps"]:
        return np.random.default_rng([self._seed, epoch]).permutation(len(self._source))

    def _read(self, indices: Int[np.ndarray, "maps"], whole: bool = False) -> dict[str, np.ndarray]:
        maps = self._source if whole and isinstance(self._source, Maps) else self._source.read(indices)
        self._sampling.check(maps, indices)
        return {name: array for name, array in maps.arrays().items() if name != "city"}

    def _upload(self) -> dict[str, Array]:
        arrays = self._read(np.arange(len(self._source)), whole=True)
        return jax.device_put(arrays, NamedSharding(self._mesh, PartitionSpec()))

    def work(self, span: range) -> Work:
        """The input for these steps."""
        shape = (self._steps, self._mesh.size * self._per_device)
        valid = np.zeros(shape, bool)
        valid[: len(span), : self._batch_size] = True
        index = np.full(shape, self.order(span[0])[0], np.int32)  # padding repeats a real map, to stay finite
        index[valid] = np.concatenate([self.order(step) for step in span])
        if self._all_maps:
            maps = self._all_maps.result()
        else:
            here = [device.process_index == jax.process_index() for device in self._mesh.devices]
            by_device = index.reshape(self._steps, self._mesh.size, -1).swapaxes(0, 1)
            sharding = NamedSharding(self._mesh, PartitionSpec(BATCH_AXIS))
            maps = jax.make_array_from_process_local_data(sharding, self._read(by_device[here].ravel()))
            index = np.tile(np.arange(by_device[0].size, dtype=np.int32).reshape(self._steps, -1), self._mesh.size)
        return Work(maps, *(distribute(array, self._mesh, None, BATCH_AXIS) for array in (index, valid)))


def distribute(array: np.ndarray, mesh: Mesh, *axes: str | None) -> Array:
    """Put an array that every host has on the mesh, sharded along `axes` or else replicated, with no communication."""
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, PartitionSpec(*axes)), array.__getitem__)


def _device_budget(mesh: Mesh) -> float:
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    return _ACCELERATOR_SHARE * limit if limit else _CPU_BYTES / mesh.size
