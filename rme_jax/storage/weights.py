"""A trained model, and the weights file that holds one: an `.npz` of plain arrays and one JSON record."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from rme_jax.errors import InputError
from rme_jax.files import StrPath, atomic_write, open_npz
from rme_jax.nets import lora
from rme_jax.nets.model import ModelSpec
from rme_jax.storage.migrations import format_version, upgraded

_RECORD = "record.json"
_FULL_PRECISION_SIZE = 256  # smaller arrays (biases, norms, physical constants) are sensitive and take no room


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """All that is needed to predict or to fine-tune."""

    spec: ModelSpec
    variables: dict[str, Any]  # "params" and "batch_stats"; an adapter has "lora" in place of "params"
    config: dict[str, Any]  # that it was trained with
    step: int = 0
    builds_on: str = ""  # the versioned name of the shipped weights that it began as
    data: dict[str, str] = dataclasses.field(default_factory=dict)  # fingerprints of its training and validation maps
    trained_on: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # see evaluation/leaks.py
    base: dict[str, str] = dataclasses.field(default_factory=dict)  # of an adapter: the model, and its weights' digest

    def record(self) -> dict[str, Any]:
        """Everything but the arrays, as JSON."""
        record = {"format_version": format_version(), "model": self.spec.record()}
        return json.loads(json.dumps(record | {name: getattr(self, name) for name in _PLAIN}))

    @classmethod
    def from_record(cls, record: dict[str, Any], arrays: dict[str, Any]) -> "TrainedModel":
        """`record` must have been `upgraded`."""
        variables = {"batch_stats": {}} | unflatten_dict(arrays, sep=".")
        return cls(ModelSpec.from_record(record["model"]), variables, **{name: record[name] for name in _PLAIN})


_PLAIN = [field.name for field in dataclasses.fields(TrainedModel)][2:]


def named_leaves(tree: Any) -> dict[str, Any]:
    """A tree's leaves by their dotted paths, in the tree's order."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def fill(template: Any, arrays: dict[str, Any], origin: str) -> Any:
    """A tree like `template` with the named `arrays` as its leaves, which must match it one to one."""
    wanted = named_leaves(template)
    for name in sorted(wanted.keys() | arrays.keys()):
        has, needs = (np.shape(leaves[name]) if name in leaves else "absent" for leaves in (arrays, wanted))
        if has != needs:
            raise InputError(f"{origin} does not fit the model: {name} is {has} there and {needs} in the model")
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])


def save_weights(path: StrPath, model: TrainedModel, float16: bool = False) -> None:
    """Write a weights file, whole or not at all. `float16` about halves it."""
    leaves = named_leaves(model.variables)
    record = model.record() | {"shapes": {name: np.shape(leaf) for name, leaf in leaves.items()}}
    arrays: dict[str, Any] = {_RECORD: json.dumps(record).encode()}
    for name, leaf in leaves.items():
        array = np.asarray(leaf)
        halve = float16 and array.size > _FULL_PRECISION_SIZE and np.abs(array).max() < np.finfo(np.float16).max
        arrays[name] = array.astype(np.float16) if halve else array
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def load_weights(path: Path, check: bool = True) -> TrainedModel:
    """Read a weights file. `check` compares its arrays with the shapes in its record or, in format 1, its model."""
    with open_npz(path, "a weights file") as file:
        if _RECORD not in file:
            raise InputError("it is not a weights file, which `rme export` writes")
        record = upgraded(json.loads(file[_RECORD].item()))
        arrays = {name: file[name].astype(np.float32) for name in file if name != _RECORD}
        model = TrainedModel.from_record(record, arrays)
        if check and "shapes" in record:
            fill({name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in record["shapes"].items()}, arrays, "it")
        elif check:
            fill(jax.eval_shape(lambda: _fresh_variables(model)), arrays, "it")
        return model


def _fresh_variables(model: TrainedModel) -> dict[str, Any]:
    variables = model.spec.initialize(key := jax.random.key(0))
    if model.base:
        variables["lora"] = lora.split(variables.pop("params"), model.config, key)[0]
    return variables
