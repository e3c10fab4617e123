"""How much to work on at once, and how to skip the work that a map does not need."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rme_jax.ops import backend

_TOGETHER = "maps that branch together"  # the name of an axis of `vmap`


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, or 1."""
    return max(size for size in range(1, max(min(count, limit), 1) + 1) if count % size == 0)


def map_in_chunks(function: Callable[[Any], Any], items: Any, cells_each: int, axis_name: str | None = None) -> Any:
    """`vmap` in chunks that suit the machine: a CPU's cache, or enough to fill an accelerator."""
    count = len(jax.tree.leaves(items)[0])
    room = (2**14 if backend.on_cpu() else 2**25) // cells_each
    mapped = jax.vmap(function, axis_name=axis_name)
    if room >= count:
        return mapped(items)
    size = largest_divisor(count, room)  # a last, shorter chunk would be compiled separately
    if size == 1:
        return jax.lax.map(function, items)
    chunks = jax.tree.map(lambda x: x.reshape(count // size, size, *x.shape[1:]), items)
    return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), jax.lax.map(mapped, chunks))


def map_with_branches(function: Callable[[Any], Any], items: Any, cells_each: int) -> Any:
    """`map_in_chunks` for a function that uses `run_if`. A CPU takes one item at a time, so that it skips the most."""
    if len(jax.tree.leaves(items)[0]) == 1:
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: jnp.asarray(x)[0], items)))
    return jax.lax.map(function, items) if backend.on_cpu() else map_in_chunks(function, items, cells_each, _TOGETHER)


def run_if(wanted: jax.Array, function: Callable[[], Any], otherwise: Any) -> Any:
    """`function()` if it is `wanted`. It also runs if another item of the chunk wants it, so it must stay finite."""
    try:
        by_any = jax.lax.psum(jnp.int32(wanted), _TOGETHER) > 0
    except NameError:  # the item is by itself
        return jax.lax.cond(wanted, function, lambda: otherwise)
    return jax.lax.cond(
        by_any, lambda: jax.tree.map(lambda *both: jnp.where(wanted, *both), function(), otherwise), lambda: otherwise
    )


def map_if(function: Callable[[Any], Any], items: Any, wanted: jax.Array) -> Any:
    """`function` of each item that is `wanted`, and zeros for the others."""
    function = jax.jit(function)  # so that it is traced once
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], items))
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.map(lambda pair: run_if(pair[1], lambda: function(pair[0]), zeros), (items, wanted))
