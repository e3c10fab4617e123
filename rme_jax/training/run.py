"""A run's folder: who may write to it, whether it holds this run, and where to resume."""

import contextlib
import hashlib
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import jax
from ml_collections import ConfigDict

from rme_jax.config import defaults, flatten, update
from rme_jax.data.sampling import Sampling
from rme_jax.errors import InputError, about
from rme_jax.files import StrPath
from rme_jax.storage import checkpoints
from rme_jax.storage.saved import CHECKPOINTS
from rme_jax.storage.weights import TrainedModel, named_leaves
from rme_jax.training import hosts

# What may change when a run is resumed: its length, and keys that leave each step as it is. The data is compared by
# its fingerprint, so it may move.
_FREE = (
    *(f"train.{key}" for key in ("steps", "steps_per_call", "save_minutes", "max_skipped_steps")),
    *(f"train.{key}_every" for key in ("log", "eval", "keep")),
    "data.device_gb",
    "tracking.",
)
_PATHS = ("data.path", "data.val_path", "data.more", "data.simulation.buildings")
_MOST_NAMED = 6  # differences in one message

_log = logging.getLogger(__name__)


class Resumed(NamedTuple):
    record: dict[str, Any]
    state: checkpoints.Arrays
    kept: list[int]  # steps saved for `train.keep_every`, which stay even if it changes


def default_workdir(config: ConfigDict) -> Path:
    """runs/MODEL-SAMPLES-DIGEST, where the digest covers every setting that makes it a different run."""
    default = flatten(defaults())
    changed = {key: value for key, value in flatten(config).items() if value != default.get(key)}
    identity = {key: value for key, value in changed.items() if not key.startswith(_FREE)}
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:6]
    return Path("runs") / f"{config.model.name}-{str(Sampling.of(config.train)).replace('%', 'pct')}-{digest}"


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Hold the folder for this run. The system lets go of it when the process ends, however it ends."""
    if workdir.exists() and not workdir.is_dir():
        raise InputError(f"{workdir} is a file: a run needs a folder")
    workdir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(workdir / ".lock", blocking=False)
    try:
        taken = hosts.is_first() and not lock.acquire()
    except filelock.Timeout:
        taken = True
    try:
        if hosts.any_host(taken):
            raise InputError(f"another process is training in {workdir}: wait for it, or choose another --workdir")
        yield
    finally:
        lock.release()


def resume(workdir: Path, config: ConfigDict, fingerprint: Callable[[], dict[str, str]]) -> Resumed | None:
    """The newest sound checkpoint of this run, or None in a new folder. Damaged ones are moved aside, never deleted."""
    resumed, damaged, records, kept = None, {}, {}, list[int]()
    for path in reversed(checkpoints.saved_steps(workdir / CHECKPOINTS)):
        try:
            record = checkpoints.read_record(path)
            if resumed is None:
                _check_same_run(workdir, record, config, fingerprint)
                checkpoints.read_arrays(path, record, "variables")
                resumed = Resumed(record, checkpoints.read_arrays(path, record, "state"), kept)
            records[path] = record
            if (every := record["config"]["train"]["keep_every"]) and record["step"] % every == 0:
                kept.append(record["step"])
        except checkpoints.DamagedError as error:
            damaged[path] = error
    if damaged and resumed is None:
        raise InputError(f"{next(iter(damaged.values()))}, and no other can be read: choose another --workdir")
    hosts.barrier()
    if resumed and hosts.is_first():
        for path, record in records.items():
            checkpoints.mend_score(path, record)
        for path, problem in damaged.items():
            aside = Path(tempfile.mkdtemp(prefix="damaged-", dir=workdir))
            path.rename(aside / path.name)
            _log.warning("%s: moved it to %s, resuming from step %d", problem, aside, resumed.record["step"])
    hosts.barrier()
    return resumed


def write_run(workdir: StrPath, model: TrainedModel) -> None:
    """Make a run of a model that was trained elsewhere. It can be evaluated, and fine-tuned through `init_from`."""
    workdir = Path(workdir).expanduser()
    with claim(workdir):
        if checkpoints.saved_steps(workdir / CHECKPOINTS):
            raise InputError(f"{workdir} already holds a run: choose another --workdir")
        with contextlib.closing(checkpoints.Writer(workdir / CHECKPOINTS)) as writer:
            writer.save(model.record(), {"variables": named_leaves(jax.device_get(model.variables))})


def _check_same_run(
    workdir: Path, record: dict[str, Any], config: ConfigDict, fingerprint: Callable[[], dict[str, str]]
) -> None:
    if "state" not in record["checksums"]:
        raise InputError(
            f"{workdir} holds an imported model: fine-tune it with --config.init_from={workdir} and another --workdir"
        )
    with about(workdir):
        there = flatten(update(defaults(), flatten(record["config"])))
    differences = [
        f"{key} is {there.get(key)!r} there and {value!r} here"
        for key, value in ({"model.name": config.model.name} | flatten(config)).items()
        if value != there.get(key) and not key.startswith(_FREE + _PATHS)
    ]
    # A simulation is known by its settings: another device or version of JAX rounds its levels differently.
    simulated = (
        () if config.data.path or there["data.path"] else ("training", *["validation"] * (not config.data.val_path))
    )
    differences = differences or [
        f"the {part} maps differ (fingerprint {record['data'].get(part)} there and {fingerprint().get(part)} here)"
        for part in record["data"] | fingerprint()
        if fingerprint().get(part) != record["data"].get(part) and part not in simulated
    ]
    if bool(there["data.simulation.buildings"]) != bool(config.data.simulation.buildings):
        differences.append("only one of them simulates in real cities")
    if len(differences) > _MOST_NAMED:
        differences[_MOST_NAMED:] = [f"and {len(differences) - _MOST_NAMED} more"]
    if differences:
        raise InputError(f"{workdir} holds a different run: {'; '.join(differences)}. Choose another --workdir")
    if record["step"] > config.train.steps:
        raise InputError(f"{workdir} is already at step {record['step']}, past train.steps={config.train.steps}")
