"""How steps are grouped into calls, and how their metrics are gathered without making the device wait."""

import collections
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from ml_collections import ConfigDict

from rme_jax.errors import InputError
from rme_jax.ops import backend
from rme_jax.ops.chunks import largest_divisor

_MOST_STEPS_PER_CALL = 50

T = TypeVar("T")


def steps_per_call(train: ConfigDict) -> int:
    """One on a CPU. On an accelerator, where launching a call costs as much as a step, as many as fit the intervals."""
    if train.steps_per_call or backend.on_cpu():
        return train.steps_per_call or 1
    return largest_divisor(math.gcd(*_intervals(train)), min(_MOST_STEPS_PER_CALL, train.steps))


def spans(train: ConfigDict, start: int) -> Iterator[range]:
    """The steps of each call. A call ends wherever something is due."""
    per_call = steps_per_call(train)
    while start < train.steps:
        stop = min(start + per_call, train.steps, *((start // every + 1) * every for every in _intervals(train)))
        yield range(start, stop)
        start = stop


def _intervals(train: ConfigDict) -> list[int]:
    return [every for every in (train.log_every, train.eval_every, train.keep_every) if every]


class Window:
    """The steps since the last row of metrics. It reads a call's metrics only once the next call is under way."""

    ADVICE = "the run is stopped, and its checkpoints are intact. Try a new run with a lower optimizer.learning_rate"

    def __init__(self, batch_size: int, max_skipped_steps: int) -> None:
        self._batch_size, self._skips_left = batch_size, max_skipped_steps
        self._unread: collections.deque[tuple[range, dict[str, Any]]] = collections.deque()
        self._rows: list[dict[str, np.ndarray]] = []
        self._opened: float | None = None
        self._waited = 0.0

    def timed(self, calls: Iterable[T]) -> Iterator[T]:
        """Pass `calls` through, and count the time spent waiting for them."""
        asked = time.perf_counter()
        for call in calls:
            self._opened = self._opened or asked
            self._waited += time.perf_counter() - asked
            yield call
            asked = time.perf_counter()

    def add(self, span: range, metrics: dict[str, Any]) -> None:
        self._unread.append((span, metrics))
        if len(self._unread) > 1:
            self._read()

    def close(self) -> dict[str, float]:
        """Wait for all steps, and return their mean metrics."""
        while self._unread:
            self._read()
        assert self._opened is not None
        seconds = time.perf_counter() - self._opened
        columns = {name: np.concatenate([row[name] for row in self._rows]) for name in self._rows[0]}
        sound = np.isfinite(columns["loss"] + columns["grad_norm"])
        values = {name: column[sound].mean(dtype=float) for name, column in columns.items() if sound.any()}
        values["learning_rate"] = columns["learning_rate"][-1]
        values["maps_per_second"] = len(sound) * self._batch_size / seconds
        values["input_wait_share"] = self._waited / seconds
        if not sound.all():
            values["skipped_steps"] = np.sum(~sound)
        self._rows, self._opened, self._waited = [], None, 0.0
        return {name: float(value) for name, value in values.items()}

    def _read(self) -> None:
        span, metrics = self._unread.popleft()
        row = {name: column[: len(span)] for name, column in jax.device_get(metrics).items()}
        self._rows.append(row)
        for place in np.flatnonzero(~np.isfinite(row["loss"] + row["grad_norm"])):
            self._skips_left -= 1
            if self._skips_left < 0:
                raise InputError(f"the loss or its gradient is NaN at step {span[place] + 1}: {self.ADVICE}")
