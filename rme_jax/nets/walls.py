"""Stage 1 for RadioMapSeer at 256x256, whose gains were simulated on a grid half a pixel off its building images.

So some 1,200 pixels of a map are black in one and not in the other. Each gain pixel lies at a corner between four
pixels of the image, and the steps of the outline on both sides of it say on which side of the wall that corner is.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rme_jax.nets.propagation import Propagation
from rme_jax.nets.registry import STAGE1, require_sizes, stored
from rme_jax.nets.stages import Estimate, Stage1Traits
from rme_jax.propagation.constants import released_stage
from rme_jax.scene import Observation, dilate, rasterize
from rme_jax.units import RADIOUNET_THRESHOLD

_STEPS = 24  # of the outline that are followed each way
_MARGIN = _STEPS + 4
_OUTLINE_SHARE = 1 / 6  # of the pixels at most; the data set's densest cities have about 1/8
_LOGITS = np.array([-12.0, -3, 0, 4, 12])  # of a wall, before any training, by how many of the four pixels are built
_EXACT = 0.5 / 255  # half a grey level
_INWARDS = np.array([[1, 0], [0, -1], [-1, 0], [0, 1]])
_PATCH = np.indices((6, 6)).reshape(2, -1).T - 2
# Two traces, for speed: the walls are known far better than on a coarser grid.
_MEMBERS = [[[0.2, 0.2, 0.55], [-0.2, -0.2, 0.45]], [[0.2, -0.2, 0.45], [-0.2, 0.2, 0.55]]] * 2
# None of them is a direction, so stage 2 can train on flipped copies.
_CHANNELS = (
    *("building", "sampled", "residual", "standard_residual", "level", "detrended", "std", "disagreement"),
    *("distance", "excess_loss", "nlos", "blocked_depth", "lee", "position_std", "sample_count", "followed"),
)


def _constants() -> dict[str, Any]:
    constants = released_stage(2)["constants"]
    return constants | {"ensemble": constants["ensemble"] | {"members": _MEMBERS}}


@STAGE1.register("walls")
class Walls(Propagation):
    """Finds the walls on the gains' grid, and runs the propagation stage on those."""

    constants: Mapping[str, Any] = stored(_constants())
    channels: tuple[str, ...] = stored(_CHANNELS)
    features: tuple[int, ...] = (128, 128, 128)

    @property
    def traits(self) -> Stage1Traits:
        reads = ("cell_m", "transmitter", "sources", "power_db", "frequency_mhz")
        return super().traits._replace(reads=reads, radiomapseer=True)

    def check(self) -> None:
        super().check()
        require_sizes(self, "features")

    @nn.compact
    def __call__(self, observation: Observation, *, train: bool) -> Estimate:
        building = jnp.asarray(observation.building)
        built, corner, x = jax.vmap(_outlines)(building)
        for features in self.features:
            x = nn.relu(nn.Dense(features)(x))
        change = nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[..., 0]
        logit = (
            jnp.asarray(_LOGITS)[built].at[jnp.arange(len(x))[:, None], *corner.swapaxes(0, 1)].add(change, mode="drop")
        )
        # A sample at a building may be of its wall: black, or clipped to RadioUNet's threshold. That is no level.
        samples = observation.samples
        value, sampled = rasterize(samples, building.shape[1:])
        beside = dilate(building)
        black = sampled & beside & (value < _EXACT)
        lit = sampled & (built < 4) & ~black & ~(beside & (jnp.abs(value - RADIOUNET_THRESHOLD) < _EXACT))
        logit = jnp.select([lit, black], [_LOGITS[0], _LOGITS[-1]], logit)
        samples = samples._replace(valid=samples.valid & jax.vmap(lambda x, cell: x[*cell.T])(lit, samples.cell))
        solid = jax.lax.stop_gradient(jax.nn.sigmoid(logit))
        estimate = self.estimate(observation._replace(samples=samples, building=solid, fine_building=None))
        return estimate._replace(wall=logit)


def _outlines(
    building: Bool[Array, "height width"],
) -> tuple[Int[Array, "height width"], Int[Array, "2 corners"], Float[Array, "corners features"]]:
    """How many of each gain pixel's four are built, those on an outline (padded off the map), and their features."""
    height, width = building.shape
    padded = jnp.pad(building, ((_MARGIN, _MARGIN + 1), (_MARGIN + 1, _MARGIN)), mode="edge")
    built = jax.lax.reduce_window(
        padded[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN] * 1, 0, jax.lax.add, (2, 2), (1, 1), "VALID"
    )
    size = int(_OUTLINE_SHARE * height * width) + 1
    corner = jnp.stack(jnp.nonzero((built > 0) & (built < 4), size=size, fill_value=(height, width)))
    origin = corner.T + _MARGIN  # the upper left of the four

    def at(pixel: Array) -> Array:
        return padded.ravel().at[pixel[..., 0] * padded.shape[1] + pixel[..., 1]].get(mode="clip")

    def follow(side: int) -> Array:
        """One way along the outline, in the frame where the building lies below."""
        along = side * _INWARDS[:, ::-1] * [-1, 1]
        starts = origin[:, None] + (1 + _INWARDS + along) // 2
        way = jnp.argmax(at(starts) & ~at(starts - _INWARDS), axis=1)
        inwards, onwards = jnp.asarray(_INWARDS)[way], jnp.asarray(along)[way]

        def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
            pixel, alive = state[0] + onwards, state[1]
            far, above, level, below = (at(pixel + depth * inwards) for depth in (-2, -1, 0, 1))
            rises, falls = alive & above & ~far & level, alive & below & ~level
            going = alive & (level & ~above | rises | falls)
            drop, turn = falls * 1 - rises * 1, (alive & ~going) * (2 * level - 1)
            return (pixel + drop[:, None] * inwards, going), jnp.stack([drop, jnp.abs(drop), going - 0.5, turn], -1)

        first = starts[jnp.arange(size), way], jnp.ones(size, bool)
        steps = jax.lax.scan(step, first, length=_STEPS)[1]
        return jnp.concatenate(
            [steps[..., :3].swapaxes(0, 1).reshape(size, -1), steps[..., 3:].sum(0), jax.nn.one_hot(way, 4)], -1
        )

    return built, corner, jnp.concatenate([follow(-1), follow(1), at(origin[:, None] + _PATCH) - 0.5], axis=-1)
