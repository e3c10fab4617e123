"""Orbax checkpoints, one folder a step. Each holds the model, the training state and a JSON record.

Arrays are saved from the host, so they load on any number of devices.
"""

import contextlib
import errno
import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rme_jax.errors import InputError, about
from rme_jax.files import atomic_write
from rme_jax.runtime import sparing_the_root_logger
from rme_jax.storage.migrations import upgraded

with sparing_the_root_logger():
    from orbax.checkpoint import v1 as ocp

Arrays = dict[str, Any]
SCORE = "val_rmse_db"
_LATEST_KEPT = 2  # one to fall back on


class DamagedError(InputError):
    """A checkpoint cannot be read, or is not what was written."""


def saved_steps(folder: Path) -> list[Path]:
    """The finished checkpoints in `folder`, oldest first. Orbax writes under another name and then renames."""
    paths = [path.absolute() for path in folder.glob("*") if re.fullmatch("[0-9]+", path.name)]
    return sorted(paths, key=lambda path: int(path.name))


def read_record(path: Path) -> dict[str, Any]:
    """A checkpoint's JSON record, migrated to the present format."""
    with _reading(path), about(path):
        record: Any = ocp.checkpointables_metadata(path).custom_metadata
        return upgraded(record)


def mend_score(path: Path, record: dict[str, Any]) -> None:
    """Restore Orbax's copy of the validation score from the record.

    Orbax ranks checkpoints by that copy: it fails on a damaged one, and deletes the best checkpoint if it is missing.
    """
    copy = path / "metrics" / "metrics"
    with contextlib.suppress(OSError, ValueError):
        if json.loads(copy.read_bytes()) == {SCORE: record.get(SCORE)}:
            return
    if SCORE in record:
        with atomic_write(copy) as draft:
            draft.write_text(json.dumps({SCORE: record[SCORE]}))


def read_arrays(path: Path, record: dict[str, Any], item: str) -> Arrays:
    """The named arrays of "variables" or "state"."""
    with _reading(path):
        arrays: Any = ocp.load(path, checkpointable_name=item)
        if _checksum(arrays) != record["checksums"][item]:
            raise ValueError("its checksum is wrong")
    return arrays


class Writer:
    """Saves in the background, and keeps the latest two checkpoints, the best, and the steps in `kept`."""

    def __init__(self, folder: Path, kept: Sequence[int] = ()) -> None:
        keep = ocp.training.preservation_policies
        policies = [
            keep.LatestN(n=_LATEST_KEPT),
            keep.BestN(
                get_metric_fn=lambda scores: scores[SCORE], reverse=True, n=1, keep_checkpoints_without_metrics=False
            ),
            keep.CustomSteps(steps=kept),
        ]
        self._folder = folder
        self._pending: Any = None
        policy: Any = keep.AnyPreservationPolicy(policies)
        with self._writing(), contextlib.ExitStack() as stack:
            stack.enter_context(sparing_the_root_logger())  # until `close`, as Orbax also logs in the background
            self._checkpointer = ocp.training.Checkpointer(
                folder.absolute(), preservation_policy=policy, cleanup_tmp_directories=True
            )
            self._open = stack.pop_all()

    def save(self, record: dict[str, Any], items: dict[str, Arrays]) -> None:
        """`record[SCORE]` must be finite if it is there: Orbax ranks NaN above the best checkpoint."""
        self.wait()
        record = {**record, "checksums": {item: _checksum(arrays) for item, arrays in items.items()}}
        scores = {SCORE: record[SCORE]} if SCORE in record else None
        with self._writing():
            self._pending = self._checkpointer.save_checkpointables_async(
                record["step"], items, force=True, metrics=scores, custom_metadata=record
            )

    def check(self) -> None:
        """Raise at once if the save in the background has failed, so that no training is wasted."""
        if self._pending is not None and not self._checkpointer.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            with self._writing():
                pending.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            with self._open, contextlib.suppress(Exception):  # it raises again what `wait` has reported
                self._checkpointer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports the system's errors as ValueError
            raise InputError(
                f"could not save a checkpoint in {self._folder}: {_cause(error)}. "
                "The earlier ones are intact, and the same command resumes from them"
            ) from error


def _checksum(arrays: Arrays) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(name.encode() + np.asarray(arrays[name]).tobytes(), checksum)
    return checksum


def _cause(error: BaseException) -> str:
    known = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS))
    return next((text for text in known if text in str(error)), str(error).partition("\n")[0][:160])


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with sparing_the_root_logger():
            yield
    except (InputError, PermissionError):
        raise
    except Exception as error:  # the kind depends on which of its files is damaged
        raise DamagedError(f"checkpoint {path} is damaged ({_cause(error)})") from error
