"""Find and load a trained model: shipped weights, a weights file, a run's best checkpoint, or one checkpoint."""

import dataclasses
import logging
import math
from pathlib import Path

from rme_jax.errors import InputError, about
from rme_jax.files import StrPath
from rme_jax.storage import shipped
from rme_jax.storage.adapters import ADAPTER, apply_adapter, base_of, extract_adapter
from rme_jax.storage.weights import TrainedModel, load_weights, save_weights

CHECKPOINTS = "checkpoints"  # in a run's folder

_log = logging.getLogger(__name__)


def load_trained(model: StrPath, adapters: tuple[Path, ...] = ()) -> TrainedModel:
    """A model with any adapter merged in. `adapters` are those being resolved, so that a cycle of bases ends."""
    if name := shipped.shipped_name(model):
        return dataclasses.replace(load_weights(shipped.FOLDER / f"{name}.npz", check=False), builds_on=name)
    path = Path(model).expanduser().absolute()
    if path.is_file():
        trained = load_weights(path)
        if not trained.base or path in adapters:
            return trained
        return apply_adapter(trained, load_trained(base_of(trained, path), (*adapters, path)), path)
    if not path.is_dir():
        raise InputError(f"{path}: no such run or weights file")
    return _load_run(path)


def run_of(folder: Path) -> Path:
    """The run that `folder` is a checkpoint of, or else `folder`. A run may itself lie in a `checkpoints/`."""
    is_checkpoint = folder.parent.name == CHECKPOINTS and not (folder / CHECKPOINTS).is_dir()
    return folder.parent.parent if is_checkpoint else folder


def save_adapter(workdir: Path) -> None:
    """Write the adapter of a LoRA run's best checkpoint."""
    from rme_jax.storage import checkpoints

    model = load_trained(workdir)
    path = workdir.absolute() / CHECKPOINTS / str(model.step)
    state = checkpoints.read_arrays(path, checkpoints.read_record(path), "state")
    save_weights(workdir / ADAPTER, extract_adapter(model, state))
    _log.info("adapter: %s, %.2f MB", workdir / ADAPTER, (workdir / ADAPTER).stat().st_size / 1e6)


def _load_run(path: Path) -> TrainedModel:
    from rme_jax.storage import checkpoints  # Orbax is slow to import, and weights files do without it

    candidates = [path] if run_of(path) != path else checkpoints.saved_steps(path / CHECKPOINTS)
    if not candidates:
        raise InputError(f"{path} holds no checkpoint: it is not a run, or the run has not saved yet")
    records, damage = {}, []
    for candidate in reversed(candidates):  # newest first, which decides among those with no score
        try:
            records[candidate] = checkpoints.read_record(candidate)
        except checkpoints.DamagedError as error:
            damage.append(error)
    for candidate, record in sorted(records.items(), key=lambda item: item[1].get(checkpoints.SCORE, math.inf)):
        try:
            arrays = checkpoints.read_arrays(candidate, record, "variables")
        except checkpoints.DamagedError as error:
            damage.append(error)
            continue
        for problem in damage:
            _log.warning("%s: using step %s", problem, candidate.name)
        with about(path):
            return TrainedModel.from_record(record, arrays)
    raise damage[0]
