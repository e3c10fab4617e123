"""Every setting of a run with its default, the files in `configs/`, and the checks on what users change."""

import ast
import dataclasses
import difflib
import math
import runpy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from rme_jax.data.sampling import Sampling
from rme_jax.data.simulator import Simulation
from rme_jax.errors import InputError
from rme_jax.nets.model import ModelSpec, find_stages, model_names

# A wheel carries the folder inside the package, and a checkout beside it.
CONFIGS = next(folder / "configs" for folder in Path(__file__).parents[:2] if (folder / "configs").is_dir())
RENAMED: dict[str, str] = {}  # a key's present name by its former one, for stored runs, config files and commands alike
_running: set[Path] = set()  # a file here that asks for the preset of its own name means that model's defaults
_PUBLISHED = ("interpolation_unet", "mae_unet")  # every config has their keys, so that one command line suits them all


def defaults(model: str = "mae_cbam") -> ConfigDict:
    """A model at its default sizes, trained on simulated maps. docs/training.md explains each key."""
    keys: dict[str, Any] = {}
    for name in (*_PUBLISHED, model):
        keys |= ModelSpec(*find_stages(name)).config()
    settings = {
        "seed": 0,
        "init_from": "",
        "fresh_stage1": False,
        "model": unflatten_dict(keys, sep="."),
        "data": {
            "path": "",
            "val_path": "",
            "more": (),
            "resample": False,
            "val_share": 0.1,
            "val_maps": 512,
            "device_gb": placeholder(float),
            "simulation": dataclasses.asdict(Simulation(maps=8192)),
        },
        "train": {
            "steps": 10_000,
            "batch_size": 64,
            **dataclasses.asdict(Sampling()),
            "min_share": placeholder(float),
            "max_share": placeholder(float),
            "augment": True,
            "known_transmitter_share": 0.0,
            "known_power_share": 0.0,
            "fine_building": False,
            "freeze_batch_stats": placeholder(bool),
            "log_every": 50,
            "eval_every": 500,
            "keep_every": placeholder(int),
            "save_minutes": 5.0,
            "steps_per_call": placeholder(int),
            "max_skipped_steps": 0,
        },
        "loss": {
            "free_space_only": True,
            "mse": 1.0,  # this and the following are the weights of the terms in training/losses.py
            "balanced_mse": 0.0,
            "radiounet": 0.0,
            "walls": 0.01,
            "mae_regularization": 0.0,
            "std": 1e-4,
            "interval": 2.5e-3,
            "moran": 0.1,
            "learned": (),
        },
        "lora": {"rank": 0, "alpha": 32.0},
        "optimizer": {
            "name": "adamw",
            "learning_rate": 1e-3,
            "schedule": "cosine",
            "warmup_steps": 100,
            "weight_decay": 0.01,
            "clip_norm": 1.0,
        },
        "tracking": {"tensorboard": False, "wandb": False, "project": "rme_jax"},
    }
    return ConfigDict(settings).lock()


def preset(name: str) -> ConfigDict:
    """The config of a file in `configs/` by its stem, or else the defaults of the model with this name.

    >>> preset("unet").model.name
    'unet'
    """
    if name in _files() and _files()[name].resolve() not in _running:
        return _run_file(_files()[name])
    try:
        return defaults(name)
    except InputError as error:
        if error.__cause__:  # an installed stage is broken
            raise
    choices = ", ".join(preset_names())
    raise InputError(f"there is no config {name!r}: give a .py file or one of {choices}, or --import its stage")


def preset_names() -> list[str]:
    return list(dict.fromkeys([*model_names(), *_files()]))


def load_config(name: str, overrides: Iterable[str] = ()) -> ConfigDict:
    """A preset, or what a Python file's `get_config()` returns, changed by `--config.key=value` arguments."""
    return update(_run_file(Path(name)) if name.endswith(".py") else preset(name), _parse(overrides))


def _files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(CONFIGS.glob("[!_.]*.py"))}


def _run_file(path: Path) -> ConfigDict:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    _running.add(path.resolve())
    try:
        config = runpy.run_path(str(path), run_name=path.stem)["get_config"]()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        raise InputError(f"{path}: its get_config() failed: {type(error).__name__}: {first_line}") from error
    finally:
        _running.discard(path.resolve())
    return update(defaults(), flatten(config))


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Values by their dotted keys, with the lists that JSON makes of tuples turned back."""
    flat = flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else dict(config), sep=".")
    return {key: tuple(value) if isinstance(value, list) else value for key, value in flat.items()}


def update(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """Set dotted keys in place, and return the config. Values may be text, as on a command line."""
    changes = {RENAMED.get(key, key): value for key, value in changes.items()}
    fresh = defaults(str(changes.get("model.name", config.model.name)))
    with config.unlocked():  # a stage from outside brings a section of keys, and takes it away again
        config.model = ConfigDict({key: config.model.get(key, value) for key, value in fresh.model.items()})
    config.model.lock()
    known, default = flatten(config), flatten(fresh)
    for key, value in changes.items():
        if key not in known:
            leaf = key.rpartition(".")[2]
            meant = [name for name in known if name.rpartition(".")[2] == leaf] or difflib.get_close_matches(key, known)
            raise InputError(f"there is no config key {key}" + (f": did you mean {meant[0]}?" if meant else ""))
        *sections, leaf = key.split(".")
        section = config[".".join(sections)] if sections else config
        section[leaf] = _convert(key, value, section.get_type(leaf), default.get(key))
    return config


def checked(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A complete copy of `config`, refused if a key is unknown or a value is out of range."""
    copy = update(defaults(), flatten(config))
    for key, value in flatten(copy).items():
        if isinstance(value, int | float) and not key.startswith("model."):
            if value < 0 or (value == 0 and key in _POSITIVE):
                raise InputError(f"{key} must be {'above' if key in _POSITIVE else 'at least'} 0, not {value}")
            if key.endswith("_share") and value > 1:
                raise InputError(f"{key} is a share from 0 to 1, not {value}")
    if copy.lora.rank and not copy.init_from:
        raise InputError("lora.rank adapts a trained model: name one with init_from")
    if copy.fresh_stage1 and (copy.lora.rank or not copy.init_from):
        raise InputError("fresh_stage1 is for fine-tuning: it needs init_from, and lora.rank 0")
    if copy.seed >= 2**32:
        raise InputError(f"seed must be below 2**32, not {copy.seed}")
    model_spec(copy)
    Sampling.of(copy.train)
    return copy


def model_spec(config: ConfigDict, like: ModelSpec | None = None, **settings: Any) -> ModelSpec:
    """The model of a config. `like` and `settings` supply what no key says, such as `map_shape`."""
    return ModelSpec.of(**flatten(config.model), like=like, **settings)


def inherit(config: ConfigDict, source: Mapping[str, Any]) -> None:
    """For fine-tuning: give each `model` key that was left at its default the value that it has in `source`."""
    given, default = flatten(config.model), flatten(defaults(config.model.name).model)
    left = {key for key in default if given[key] == default[key]} - {"name", "dtype", "std_scale"}
    update(config, {f"model.{key}": source[key] for key in left & source.keys()})


_POSITIVE = {
    *(f"train.{key}" for key in ("steps", "batch_size", "log_every", "eval_every", "keep_every", "steps_per_call")),
    "data.val_maps",
    "lora.alpha",
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list such as 8,16"}


def _parse(arguments: Iterable[str]) -> dict[str, str]:
    changes, rest = {}, iter(arguments)
    for argument in rest:
        if not argument.startswith("--config."):
            raise InputError(f"unknown argument {argument}: settings are written --config.section.key=value")
        key, equals, value = argument.removeprefix("--config.").partition("=")
        changes[key] = value if equals else next(rest, "--")
        if not equals and changes[key].startswith("--"):
            raise InputError(f"{argument} needs a value: write {argument}=VALUE")
    return changes


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip().capitalize())
    except (ValueError, SyntaxError):
        return text.strip()


def _convert(key: str, given: Any, kind: type, default: Any) -> Any:
    value = given.item() if hasattr(given, "item") else str(given) if isinstance(given, Path) else given
    if isinstance(value, str) and kind is tuple:
        value = [part.strip("'\" ") for part in value.strip("()[] ").split(",") if part.strip()]
        value = value if key == "data.more" else list(map(_literal, value))
    elif isinstance(value, str) and kind is not str:
        value = _literal(value)
    if value is None and default is None:
        return None
    if kind is tuple and isinstance(value, list | tuple):
        parts: Any = (
            {int: int, float: int | float, str: str}.get(type(default[0]), object) if default else int | float | str
        )
        if all(isinstance(part, parts) for part in value):
            return tuple(value)
    elif kind in (bool, int, float):
        if isinstance(value, int | float) and math.isfinite(value) and kind(value) == value:
            return kind(value)
    elif isinstance(value, kind):
        return value
    raise InputError(f"{key} must be {_KINDS[kind]}, not {given!r}")
