"""The stages by name, and the spec of one: which module, with which settings."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from importlib import metadata
from typing import Any, TypeVar

import flax.linen as nn
from flax.core import FrozenDict

from rme_jax.errors import InputError
from rme_jax.nets.stages import Stage1Traits, Stage2Traits

ENTRY_POINTS = "rme_jax.stages"
MODEL_KEYS = ("db_min", "db_max", "dtype", "layers")  # the config keys that belong to neither stage
LEARNED = ("map_shape", "transmitter_channel", "least_samples")  # what training tells a model of its inputs
SHARED = ("map_shape", "scale", "dtype", "axis_name")  # a stage with a field of such a name gets the model's value

Kind = TypeVar("Kind", bound=type[nn.Module])


def stored(default: Any) -> Any:
    """A field that is no config key, yet is stored with the weights, such as fitted constants. It must suit JSON."""
    return dataclasses.field(default=frozen(default), metadata={"stored": True})


def require(rules: Mapping[str, bool]) -> None:
    """For a stage's `check`: refuse the first rule that does not hold."""
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"the model's {rule}")


def require_choice(key: str, value: str, choices: Collection[str]) -> None:
    require({f"{key} is {value!r}; choose from {', '.join(choices)}": value in choices})


def require_sizes(stage: Any, *keys: str) -> None:
    """Each of these fields must be a whole number above 0, or a tuple of them."""
    for key, value in ((key, getattr(stage, key)) for key in keys):
        sizes = value if isinstance(value, tuple) else (value,)
        require({f"{key} must be at least 1, not {value}": all(isinstance(n, int) and n > 0 for n in sizes)})


@dataclasses.dataclass(frozen=True)
class StageSpec:
    """One stage of a model. The registry holds each with its default settings."""

    name: str
    kind: type[nn.Module]
    settings: FrozenDict  # values for the fields of `kind`
    keys: FrozenDict  # for each field that is a config key, its name under `model.`
    default_traits: Stage1Traits | Stage2Traits

    @functools.cached_property
    def traits(self) -> Any:
        return getattr(self.build(), "traits", self.default_traits)

    def build(self, **shared: Any) -> Any:
        """The Flax module."""
        fields = {field.name for field in dataclasses.fields(self.kind)}
        return self.kind(**self.settings, **{name: value for name, value in shared.items() if name in fields})

    def changed(self, settings: Mapping[str, Any]) -> "StageSpec":
        """With other settings, which the module's `check` may refuse."""
        if unknown := settings.keys() - self.settings.keys():
            raise InputError(f"its stage {self.name!r} has the setting {min(unknown)}: upgrade {self.kind.__module__}")
        spec = dataclasses.replace(self, settings=frozen({**self.settings, **settings}))
        getattr(spec.build(), "check", lambda: None)()
        return spec

    def config(self) -> dict[str, Any]:
        """Its config keys under `model.`, with their values."""
        return {key: self.settings[field] for field, key in self.keys.items()}

    def record(self) -> dict[str, Any]:
        """As JSON. The module is named only so that a message can say what to import."""
        return {"name": self.name, "module": self.kind.__module__, "settings": self.settings.unfreeze()}


class Registry(dict[str, StageSpec]):
    """The stage 1s, or the stage 2s."""

    def __init__(self, default_traits: Stage1Traits | Stage2Traits, pattern: str) -> None:
        self._default_traits, self._pattern = default_traits, pattern

    def register(self, name: str, section: bool = True) -> Callable[[Kind], Kind]:
        """Decorate a Flax module. Fields that hold a number, flag, text or tuple become the keys `model.NAME.FIELD`.

        Without a `section` they are `model.FIELD`, as the published models' are.
        """

        def add(kind: Kind) -> Kind:
            if not re.fullmatch(self._pattern, name):
                raise InputError(f"a stage cannot be named {name!r}: the name must match {self._pattern}")
            if name in self and (owner := self[name].kind.__module__) != kind.__module__:
                raise InputError(f"the stage name {name!r} is taken by {owner}")
            settings, keys = {}, {}
            for field in dataclasses.fields(kind):
                default: Any = field.default
                if default is field.default_factory is dataclasses.MISSING:
                    raise InputError(f"{kind.__name__}.{field.name} needs a default, as each field of a stage does")
                if field.metadata.get("stored"):
                    settings[field.name] = default
                elif field.name not in SHARED and isinstance(field.default, int | float | str | tuple):
                    settings[field.name] = float(default) if field.type in (float, "float") else default
                    keys[field.name] = f"{name}.{field.name}" if section else field.name
            spec = StageSpec(name, kind, frozen(settings), FrozenDict(keys), self._default_traits)
            _refuse_clashes(spec, self.get(name))
            self[name] = spec
            return kind

        return add

    def find(self, name: str) -> StageSpec | None:
        """Installed packages are asked only for a name that nobody has registered yet."""
        if name not in self:
            _load_entry_points()
        return self.get(name)

    def from_record(self, record: Mapping[str, Any]) -> StageSpec:
        """Nothing that the record names is imported."""
        name, module = record["name"], record["module"]
        if (default := self.find(name)) is None:
            advice = f"import {module} first (a command takes --import={module}), or install its package"
            raise InputError(f"its stage {name!r} is unknown: {'upgrade' if module.startswith('rme_jax.') else advice}")
        return default.changed(record["settings"])


# A model is named STAGE1_STAGE2, so only the first may hold an underscore.
STAGE1, STAGE2 = Registry(Stage1Traits(), r"([a-z]\w*)?"), Registry(Stage2Traits(), r"[a-z][a-zA-Z0-9]*")


def _refuse_clashes(spec: StageSpec, replaced: StageSpec | None) -> None:
    """Stages may share a config key only if they give it one default, and a key cannot also be a section."""
    taken = [(key, None) for key in ("name", "like", *LEARNED, *MODEL_KEYS)]
    for other in (*STAGE1.values(), *STAGE2.values()):
        taken += other.config().items() if other is not replaced else ()
    for (key, default), (theirs, value) in itertools.product(spec.config().items(), taken):
        if value != default if key == theirs else key.startswith(f"{theirs}.") or theirs.startswith(f"{key}."):
            raise InputError(
                f"model.{key} of {spec.kind.__name__} clashes with an existing model.{theirs}: rename one of them"
            )


def _load_entry_points() -> None:
    for point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            point.load()
        except Exception as error:
            raise InputError(f"the entry point {point.value} of {ENTRY_POINTS} failed: {error!r:.200}") from error


def frozen(value: Any) -> Any:
    """JSON as something that can be hashed, so that a spec can select compiled code."""
    if isinstance(value, Mapping):
        return FrozenDict({key: frozen(part) for key, part in value.items()})
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value
