"""One model class for any stage 1 and any stage 2, and the spec that defines a model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rme_jax.errors import InputError
from rme_jax.nets.registry import (
    LEARNED,
    MODEL_KEYS,
    STAGE1,
    STAGE2,
    StageSpec,
    frozen,
    require,
    require_choice,
    require_sizes,
)
from rme_jax.nets.stages import Estimate, Prediction
from rme_jax.scene import Observation, Samples, turned
from rme_jax.units import RADIOUNET_THRESHOLD, Scale


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """All that defines a model but its weights.

    >>> ModelSpec.of("mae_unet", depth=2, layers=("height",)).channels
    ('dense', 'unsampled', 'building', 'height')
    """

    stage1: StageSpec
    stage2: StageSpec
    map_shape: tuple[int, ...] = (64, 64)  # that it was trained on, which sizes the MAE's position table and the mixer
    db_min: float = Scale.db_min  # 0 and 1 on the networks' scale
    db_max: float = Scale.db_max
    dtype: str = "float32"  # of the computation; weights are always float32
    layers: tuple[str, ...] = ()  # of the maps, which stage 2 gets as channels
    transmitter_channel: str = "none"  # or "optional" or "required"; stage 2 gets it unless stage 1 reads the position
    least_samples: int = 1  # 0 if it was trained on maps with none

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, ("float32", "bfloat16"))
        require_choice("transmitter_channel", self.transmitter_channel, ("none", "optional", "required"))
        require_sizes(self, "map_shape")
        require(
            {
                "map_shape must be a height and a width": len(self.map_shape) == 2,
                "db_min must be below db_max": self.db_min < self.db_max,
                "db_min and db_max must be RadioMapSeer's": self.scale == Scale()
                or not self.stage1.traits.radiomapseer,
                "layers must be names, such as height": all(isinstance(name, str) for name in self.layers),
                f"channels need a name each, not {self.channels}": len(set(self.channels)) == len(self.channels),
            }
        )

    @classmethod
    def of(cls, name: str, like: "ModelSpec | None" = None, **settings: Any) -> "ModelSpec":
        """From the flat keys under `model.`, of which each stage takes its own. `like` supplies what has no key."""
        first, second = (
            stage.changed({field: settings[key] for field, key in stage.keys.items() if key in settings})
            for stage in ((like.stage1, like.stage2) if like else find_stages(name))
        )
        if following := getattr(second.build(), "following", None):
            second = second.changed(following(first.traits))
        own = {key: frozen(settings[key]) for key in (*MODEL_KEYS, *LEARNED) if key in settings}
        return dataclasses.replace(like, stage1=first, stage2=second, **own) if like else cls(first, second, **own)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "ModelSpec":
        fields: dict[str, Any] = {key: frozen(x) for key, x in record.items() if key not in ("name", "channels")}
        stages: dict[str, Any] = {
            "stage1": STAGE1.from_record(record["stage1"]),
            "stage2": STAGE2.from_record(record["stage2"]),
        }
        spec = cls(**fields | stages)
        if record["channels"] is None:
            return cls.of(spec.name, like=spec)
        if spec.channels != tuple(record["channels"]):
            raise InputError(f"it was trained on the channels {record['channels']}, and now gets {list(spec.channels)}")
        return spec

    def record(self) -> dict[str, Any]:
        """As JSON."""
        stages = {"stage1": self.stage1.record(), "stage2": self.stage2.record()}
        return {"name": self.name, **vars(self), **stages, "channels": self.channels}

    def config(self) -> dict[str, Any]:
        """The keys under `model.` that it reads, with their values."""
        own = {key: getattr(self, key) for key in ("name", *MODEL_KEYS)}
        return own | self.stage1.config() | self.stage2.config()

    @property
    def name(self) -> str:
        return f"{self.stage1.name}_{self.stage2.name}".lstrip("_")

    @property
    def scale(self) -> Scale:
        return Scale(self.db_min, self.db_max)

    @property
    def channels(self) -> tuple[str, ...]:
        """What stage 2 reads, in order."""
        return *self.stage1.traits.channels, *self.added_channels

    @property
    def added_channels(self) -> tuple[str, ...]:
        """Those that do not come from stage 1."""
        shown = self.transmitter_channel != "none" and "transmitter" not in self.stage1.traits.reads
        return (*self.layers, "transmitter") if shown else self.layers

    @property
    def reads(self) -> tuple[str, ...]:
        """The inputs that it reads beside the samples and the buildings."""
        return *self.stage1.traits.reads, *self.added_channels

    def build(self, axis_name: str | None = None) -> "TwoStage":
        """The Flax module. In training, BatchNorm sums over the devices along `axis_name`."""
        shared = {"map_shape": self.map_shape, "scale": self.scale, "dtype": self.dtype, "axis_name": axis_name}
        return TwoStage(self.stage1.build(**shared), self.stage2.build(**shared), self)

    def initialize(self, key: Array) -> dict[str, Any]:
        """Fresh `params` and `batch_stats`. Under `jax.eval_shape` it gives their shapes."""
        samples = Samples(jnp.zeros((1, 1, 2), jnp.int32), jnp.zeros((1, 1)), jnp.ones((1, 1), bool))
        building = jnp.zeros((1, *self.map_shape), bool)
        layers = dict.fromkeys(self.layers, jnp.zeros(building.shape))
        variables: dict[str, Any] = {"params": {}, "batch_stats": {}}

        def trace(observation: Observation) -> None:
            try:
                variables.update(self.build().init(key, observation, train=False))
            except KeyError as error:
                raise InputError(f"{self.name} looks up {error}: if that is a layer, add it to model.layers") from error

        observation = Observation(samples, building, jnp.ones(1), jnp.full((1, 2), jnp.nan), layers)
        if isinstance(key, jax.core.Tracer):
            trace(observation)
        else:  # the weights are computed at once and the forward pass only traced: compiling either would take seconds
            jax.eval_shape(jax.ensure_compile_time_eval()(trace), observation)
        require({f"variables may be params and batch_stats, not {list(variables)[2:]}": len(variables) == 2})
        for path, _ in jax.tree.leaves_with_path(variables):  # they are stored by their dotted names
            plain = all(isinstance(name := getattr(part, "key", None), str) and "." not in name for part in path)
            require({f"variables must be single arrays, named without a dot: {jax.tree_util.keystr(path)}": plain})
        return variables


class TwoStage(nn.Module):
    """Stage 1 makes a dense map from the samples, and stage 2 refines it. Gradients flow through both."""

    stage1: nn.Module
    stage2: nn.Module
    spec: ModelSpec

    def __call__(
        self, observation: Observation, *, train: bool, valid: Bool[Array, "batch"] | None = None
    ) -> Prediction:
        """`valid` is False for maps that only pad the batch, which stay out of BatchNorm's statistics."""
        estimate = self.estimate(observation, train=train)
        if not (train and self.spec.stage1.traits.radiomapseer and self.has_rng("params")):
            return self.refine(estimate, train=train, valid=valid)

        # These maps cannot be flipped before stage 1, so they are flipped for stage 2 and back.
        def turn(record: Any, choices: Array) -> Any:
            grids = jax.tree.map(lambda x: turned(x, choices, axis=1), record._replace(transmitter=None, sources=None))
            return grids._replace(transmitter=record.transmitter, sources=record.sources)

        choices = jax.random.bernoulli(self.make_rng("params"), shape=(3,))
        swapped = choices[2] & (estimate.dense.shape[1] == estimate.dense.shape[2])
        back = jnp.where(swapped, choices[jnp.array([1, 0, 2])], choices)
        return turn(self.refine(turn(estimate, choices), train=train, valid=valid), back)

    def estimate(self, observation: Observation, *, train: bool) -> Estimate:
        """Stage 1, with the model's added channels after its own."""
        estimate, names = self.stage1(observation, train=train), self.spec.stage1.traits.channels
        count = estimate.channels.shape[-1]
        require({f"stage 1 gives {count} channels, but its traits name {len(names)}": count == len(names)})
        added = [_added_channel(name, observation)[..., None] for name in self.spec.added_channels]
        return estimate._replace(channels=jnp.concatenate([estimate.channels, *added], axis=-1))

    def refine(self, estimate: Estimate, *, train: bool, valid: Bool[Array, "batch"] | None = None) -> Prediction:
        """Stage 2 alone."""
        prediction = self.stage2(estimate, train=train, valid=valid)._replace(sources=estimate.sources)
        final, std = prediction.final, prediction.std
        if (settled := estimate.settled) is not None:
            final += settled * (estimate.dense - final)
            std = std if std is None or estimate.std is None else std + settled * (estimate.std - std)
        if estimate.wall is not None:
            # The mean on RadioUNet's scale, where a wall reads as the threshold does; only a sure wall goes to 0.
            wall, weak = jax.lax.stop_gradient(nn.sigmoid(estimate.wall)), jnp.minimum(final, RADIOUNET_THRESHOLD)
            std = (
                std if std is None else jnp.sqrt(std**2 + wall * (1 - wall) * jax.lax.stop_gradient(final - weak) ** 2)
            )
            final = (1 - wall) * final + wall * weak * jnp.clip(50 * (0.995 - wall), 0, 1)
        return prediction._replace(final=final, std=std, wall=estimate.wall)


def _added_channel(name: str, observation: Observation) -> Float[Array, "batch height width"]:
    if name != "transmitter":
        return jnp.arcsinh(observation.layers[name])  # a few units at most, whatever the layer's own unit
    # Falls with the logarithm of the distance, as a level does: 1 at the transmitter, 0 at 1,000 cells or if unknown.
    position = observation.transmitter[..., None, None]
    squared = ((jnp.indices(observation.building.shape[1:]) - jnp.nan_to_num(position)) ** 2).sum(1)
    return jnp.where(jnp.isnan(position[:, 0]), 0.0, jnp.maximum(1 - jnp.log10(1 + squared) / 6, 0.0))


def find_stages(name: str) -> tuple[StageSpec, StageSpec]:
    """The stages that a model's name stands for, with their default settings."""
    first, _, second = name.rpartition("_")
    if (stage1 := STAGE1.find(first)) and (stage2 := STAGE2.find(second)):
        return stage1, stage2
    raise InputError(f"the model's name is {name!r}; choose from {', '.join(model_names())}, or --import its stage")


def model_names() -> list[str]:
    """Every registered stage 1 with every stage 2."""
    return [f"{stage1}_{stage2}".lstrip("_") for stage1 in STAGE1 for stage2 in STAGE2]
