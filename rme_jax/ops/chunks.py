"""How much to work on at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rme_jax.ops import backend


def map_in_chunks(function: Callable[[Any], Any], items: Any, cells_each: int) -> Any:
    """`vmap` in chunks that suit the machine: a CPU's cache, or enough to fill an accelerator."""
    count = len(jax.tree.leaves(items)[0])
    room = (2**14 if backend.on_cpu() else 2**25) // cells_each
    if room >= count:
        return jax.vmap(function)(items)
    # A last, shorter chunk would be compiled separately.
    size = max(size for size in range(1, max(room, 1) + 1) if count % size == 0)
    return jax.lax.map(function, items, batch_size=size if size > 1 else None)


def map_with_branches(function: Callable[[Any], Any], items: Any, cells_each: int) -> Any:
    """`map_in_chunks` for a function that uses `run_if`. A CPU takes one item at a time, so that it can skip work."""
    if not backend.on_cpu():
        return map_in_chunks(function, items, cells_each)
    if len(jax.tree.leaves(items)[0]) > 1:
        return jax.lax.map(function, items)
    return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: jnp.asarray(x)[0], items)))


def run_if(wanted: jax.Array, function: Callable[[], Any], otherwise: Any) -> Any:
    """`function()` if it is `wanted`. Under `vmap` it runs either way, so it must stay finite."""
    return jax.lax.cond(wanted, function, lambda: otherwise)


def map_if(function: Callable[[Any], Any], items: Any, wanted: jax.Array) -> Any:
    """`function` of each item that is `wanted`, and zeros for the others."""
    function = jax.jit(function)  # so that it is traced once
    shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], items))
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.map(lambda pair: run_if(pair[1], lambda: function(pair[0]), zeros), (items, wanted))
