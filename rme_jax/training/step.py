"""The compiled steps. Each runs inside `shard_map`, so a network sees its device's share of the batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Int
from ml_collections import ConfigDict

from rme_jax.data.batching import Work
from rme_jax.data.drawing import Drawing
from rme_jax.nets.layers import BatchNorm
from rme_jax.nets.model import ModelSpec
from rme_jax.nets.stages import AHEAD, Prediction
from rme_jax.ops.chunks import largest_divisor
from rme_jax.ops.numerics import unravel
from rme_jax.scene import BATCH_AXIS, Batch, Observation
from rme_jax.training.losses import Loss
from rme_jax.training.optimizer import make_optimizer
from rme_jax.training.state import TrainState

Metrics = dict[str, Array]
_AHEAD_CELLS = 2**22  # of the maps that stage 1 takes at once, on each device
_REPLICATED, _BY_MAP, _BY_SLOT = PartitionSpec(), PartitionSpec(BATCH_AXIS), PartitionSpec(None, BATCH_AXIS)


def make_update(
    config: ConfigDict, spec: ModelSpec
) -> Callable[[TrainState, Batch, Array, Any], tuple[TrainState, Metrics]]:
    """One optimiser step on a device's share of a batch. One with a NaN loss or gradient changes nothing."""
    model, loss = spec.build(BATCH_AXIS), Loss.from_config(spec, config.loss)
    optimizer, schedule = make_optimizer(config)
    frozen = bool(config.train.freeze_batch_stats)

    def update(state: TrainState, batch: Batch, key: Array, ahead: Any) -> tuple[TrainState, Metrics]:
        maps = jax.lax.psum(batch.valid.sum(), BATCH_AXIS)

        def share_of_loss(trained: dict[str, Any]) -> tuple[Array, Any]:
            variables = state._replace(trained=trained).variables(config) | ahead
            with nn.intercept_methods(_running_statistics) if frozen else contextlib.nullcontext():
                # Flax draws every stream, such as "dropout", from the one key.
                prediction, changed = model.apply(
                    variables,
                    batch.observation,
                    train=True,
                    valid=batch.valid,
                    rngs=key,
                    mutable="batch_stats",
                )
            terms = loss(trained["loss"], prediction, batch)
            terms = {name: jnp.where(batch.valid, term, 0.0).sum() / maps.clip(1) for name, term in terms.items()}
            return terms["loss"], (terms, state.batch_stats if frozen else changed.get("batch_stats", {}))

        gradient, (terms, batch_stats) = jax.grad(share_of_loss, has_aux=True)(state.trained)
        # A layer that sees only its own device would otherwise leave each with other statistics.
        vector, statistics = ravel_pytree(state.trained)[0], ravel_pytree(state.batch_stats)[0]
        moved = ravel_pytree(batch_stats)[0] - statistics
        gradient, terms, moved = jax.lax.psum((ravel_pytree(gradient)[0], terms, moved), BATCH_AXIS)
        updates, opt_state = optimizer.update(gradient, state.opt_state, vector)
        rate, norm = jnp.asarray(schedule(state.step)), jnp.linalg.norm(gradient)

        sound = (maps > 0) & jnp.isfinite(terms["loss"] + norm)
        vector, statistics, opt_state = jax.tree.map(
            lambda new, old: jnp.where(sound, new, old),
            (vector + rate * updates, statistics + moved / jax.lax.axis_size(BATCH_AXIS), opt_state),
            (vector, statistics, state.opt_state),
        )
        trained, batch_stats = unravel(vector, state.trained), unravel(statistics, state.batch_stats)
        state = state._replace(trained=trained, batch_stats=batch_stats, opt_state=opt_state)
        return state, {**terms, "grad_norm": norm, "learning_rate": rate}

    return update


def _running_statistics(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Hold our BatchNorm and Flax's own to their running statistics."""
    if isinstance(context.module, BatchNorm) and context.method_name == "__call__":
        kwargs = kwargs | {"train": False}
    elif isinstance(context.module, nn.BatchNorm) and context.method_name == "__call__":
        object.__setattr__(context.module, "use_running_average", None)  # Flax takes it from one place only
        args, kwargs = args[:1], kwargs | {"use_running_average": True}
    return call(*args, **kwargs)


def make_train_step(config: ConfigDict, spec: ModelSpec, drawing: Drawing, mesh: Mesh, resident: bool) -> Any:
    """`train_step(state, work) -> (state, metrics)`: all of `work`'s steps, with a row of metrics for each.

    The state is donated. Samples are drawn on the device, and nothing waits for the host between steps.
    """
    update, model = make_update(config, spec), spec.build()

    def train_step(state: TrainState, work: Work) -> tuple[TrainState, Metrics]:
        def draw(step: Int[Array, ""], index: Int[Array, "slots"], valid: Bool[Array, "slots"]) -> tuple[Batch, Array]:
            key = jax.random.fold_in(jax.random.key(config.seed), step)
            places = jax.lax.axis_index(BATCH_AXIS) * len(index) + jnp.arange(len(index))
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)
            batch = drawing({name: x[index] for name, x in work.maps.items()}, keys, valid)
            return batch, jax.random.fold_in(keys[0], np.uint32(2**31))

        def step(state: TrainState, inputs: tuple[Array, Array, Any]) -> tuple[TrainState, Metrics]:
            index, valid, ahead = inputs
            state, metrics = update(state, *draw(state.step, index, valid), ahead)
            is_padding = jax.lax.psum(valid.sum(), BATCH_AXIS) == 0
            return state._replace(step=state.step + ~is_padding), metrics

        def steps(state: TrainState, slots: tuple[Array, Array]) -> tuple[TrainState, Metrics]:
            """Tracing is thousands of small kernels, which take an accelerator as long for many maps as for a few."""
            ahead, shape = {}, slots[0].shape
            if spec.stage1.traits.works_ahead and shape[0] > 1:
                batches, _ = jax.vmap(draw)(state.step + jnp.arange(shape[0]), *slots)
                observation = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batches.observation)
                _, sown = model.apply(
                    state.variables(config), observation, train=False, method="estimate", mutable=AHEAD
                )
                ahead = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), sown)
            return _scan(step, state, (*slots, ahead))

        count, slots = work.rows.shape
        room = _AHEAD_CELLS // (slots * work.maps["db"][0].size) if spec.stage1.traits.works_ahead else count
        size = largest_divisor(count, room)
        state, metrics = _scan(steps, state, (work.rows.reshape(-1, size, slots), work.valid.reshape(-1, size, slots)))
        return state, jax.tree.map(jnp.ravel, metrics)

    specs: Any = (_REPLICATED if resident else _BY_MAP, _BY_SLOT, _BY_SLOT)
    sharded = jax.shard_map(
        train_step, mesh=mesh, in_specs=(_REPLICATED, Work(*specs)), out_specs=_REPLICATED, check_vma=False
    )
    return jax.jit(sharded, donate_argnums=0)


def _scan(function: Callable[[Any, Any], tuple[Any, Any]], state: Any, inputs: Any) -> tuple[Any, Any]:
    """`jax.lax.scan`, with no loop round a single turn: that would only add to the compilation."""
    if len(jax.tree.leaves(inputs)[0]) > 1:
        return jax.lax.scan(function, state, inputs)
    state, output = function(state, jax.tree.map(lambda x: x[0], inputs))
    return state, jax.tree.map(lambda x: x[None], output)


def make_predict_step(config: ConfigDict, spec: ModelSpec, mesh: Mesh) -> Any:
    """`predict_step(state, observation) -> Prediction`, whole on every host."""
    model = spec.build()

    def predict_step(state: TrainState, observation: Observation) -> Any:
        prediction: Any = model.apply(state.variables(config), observation, train=False)
        return Prediction(prediction.final, prediction.dense, prediction.std, prediction.transmitter)

    sharded = jax.shard_map(
        predict_step, mesh=mesh, in_specs=(_REPLICATED, _BY_MAP), out_specs=_BY_MAP, check_vma=False
    )
    return jax.jit(sharded, out_shardings=NamedSharding(mesh, _REPLICATED))
