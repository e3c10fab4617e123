"""Building and floor from a scan: a stacked autoencoder whose code feeds one multi-label head.

After Kim et al. (arXiv:1710.00951). Here the autoencoder denoises (Vincent et al., 2008), and is trained together with
the head, on scans distorted as another phone on another day would hear them.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

STEPS = 2000
WIDTHS = (256, 64)  # the published 64-4-64 loses too much in its 4 numbers
_BUILDING_WEIGHT = 2.0  # against 1 for floors: the wrong building is the worse mistake
_NORM = 8.0  # of a scan's features
_PHONE_DB, _FADING_DB = 6.0, 4.0  # standard deviations of the distortions
_MOST_LOST = 0.6  # the largest share of a scan's access points that is dropped
_BATCH = 128
_CHUNK = 512


class FloorNetwork(nn.Module):
    """From features to their reconstruction, and one logit for each building and each floor name."""

    labels: int

    @nn.compact
    def __call__(
        self, features: Float[Array, "scans points"]
    ) -> tuple[Float[Array, "scans points"], Float[Array, "scans labels"]]:
        code = features
        for width in WIDTHS:
            code = nn.gelu(nn.Dense(width)(code))
        rebuilt = nn.Dense(features.shape[-1])(nn.gelu(nn.Dense(WIDTHS[0])(code)))
        return rebuilt, nn.Dense(self.labels)(code)


def _features(strength: Float[Array, "scans points"]) -> Float[Array, "scans points"]:
    """Strong access points say most, and only their ratios carry over between phones."""
    raised = jnp.where(strength > 0, strength, 0.0) ** 2
    return _NORM * raised / jnp.maximum(jnp.linalg.norm(raised, axis=-1, keepdims=True), 1e-6)


def _distort(key: PRNGKeyArray, strength: Float[Array, "scans points"]) -> Float[Array, "scans points"]:
    """Add a phone's offset and fading, and lose some access points."""
    offset_key, share_key, cell_key = jax.random.split(key, 3)
    offset = _PHONE_DB * jax.random.normal(offset_key, (len(strength), 1))
    share = jax.random.uniform(share_key, (len(strength), 1), maxval=_MOST_LOST)
    # Random numbers are most of a step's cost, so one draw decides the loss and its low digits give the fading.
    draw = jax.random.uniform(cell_key, strength.shape)
    fading = _FADING_DB * 12**0.5 * (draw * 1024 % 1 - 0.5)
    return jnp.where(draw > share, strength + offset + fading, 0.0)


@functools.partial(jax.jit, static_argnames=("buildings", "steps"))
def _train(
    key: PRNGKeyArray,
    strength: Float[Array, "scans points"],
    floor: Int[Array, "scans"],
    labels: Bool[Array, "floors labels"],
    buildings: int,
    steps: int,
) -> Any:
    network = FloorNetwork(labels.shape[1])
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(steps, 4e-3, pct_start=0.1), weight_decay=0.05)
    weight = jnp.where(jnp.arange(labels.shape[1]) < buildings, _BUILDING_WEIGHT, 1.0)

    def loss(params: Any, key: PRNGKeyArray) -> Float[Array, ""]:
        pick_key, distort_key = jax.random.split(key)
        rows = jax.random.randint(pick_key, (_BATCH,), 0, len(strength))
        rebuilt, logits = network.apply(params, _features(_distort(distort_key, strength[rows])))
        wrong = optax.sigmoid_binary_cross_entropy(logits, labels[floor[rows]]) @ weight
        return jnp.mean(wrong + jnp.sum((rebuilt - _features(strength[rows])) ** 2, axis=-1) / _NORM**2)

    def step(state: Any, key: PRNGKeyArray) -> tuple[Any, None]:
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, key), moments, params)
        return (optax.apply_updates(params, updates), moments), None

    params = network.init(key, strength[:1])
    return jax.lax.scan(step, (params, optimizer.init(params)), jax.random.split(key, steps))[0][0]


def _labels(names: np.ndarray) -> tuple[Bool[np.ndarray, "floors labels"], int]:
    """Each floor's two labels, its building's and its own name's, and how many labels are buildings."""
    building, floor = (column[:, None] == np.unique(column) for column in names.T)
    return np.concatenate([building, floor], axis=1), building.shape[1]


def fit_floors(
    strength: Float[np.ndarray, "scans points"], floor: Int[np.ndarray, "scans"], names: np.ndarray
) -> dict[str, np.ndarray]:
    """The network's weights. `floor` indexes `names`, whose rows are (building, floor)."""
    labels, buildings = _labels(names)
    params = _train(jax.random.key(0), strength, floor, labels, buildings, STEPS)["params"]
    return flatten_dict(jax.device_get(params), sep=".")


@functools.partial(jax.jit, static_argnames="labels")
def _logits(params: Any, strength: Float[Array, "scans points"], labels: int) -> Float[Array, "scans labels"]:
    _, logits = FloorNetwork(labels).apply({"params": params}, _features(strength))
    return jnp.asarray(logits)


def floor_log_odds(
    weights: dict[str, np.ndarray], strength: Float[np.ndarray, "scans points"], names: np.ndarray
) -> Float[np.ndarray, "scans floors"]:
    """The log probability of each surveyed floor, up to a constant for each scan."""
    labels, _ = _labels(names)
    params = jax.device_put(unflatten_dict(weights, sep="."))
    chunks = np.split(np.pad(strength, [(0, -len(strength) % _CHUNK), (0, 0)]), -(-len(strength) // _CHUNK))
    logits = np.concatenate([_logits(params, chunk, labels.shape[1]) for chunk in chunks])
    return logits[: len(strength)] @ labels.T
