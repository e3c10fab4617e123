"""Small pieces of arithmetic that XLA would run slowly or inexactly as they are usually written."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rme_jax.ops import backend

_BLOCK = 16

matmul = functools.partial(jnp.matmul, precision="highest")  # TF32 would lose the small variances in line of sight


def inverse_cholesky(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """The inverse of the lower Cholesky factor, by eliminating blocks of rows of `[matrix | identity]`.

    LAPACK would start threads of its own for a whole matrix of this size, and they fight XLA's for the cores.
    """
    size = -(-len(matrix) // _BLOCK) * _BLOCK
    both = jnp.tile(jnp.eye(size), 2).at[: len(matrix), : len(matrix)].set(matrix)

    def eliminate(both: Array, start: Array) -> tuple[Array, Array]:
        rows = jax.lax.dynamic_slice_in_dim(both, start, _BLOCK)
        lower = jnp.linalg.cholesky(jax.lax.dynamic_slice_in_dim(rows, start, _BLOCK, axis=1))
        rows = matmul(jax.scipy.linalg.solve_triangular(lower, jnp.eye(_BLOCK), lower=True), rows)
        return both - matmul(rows[:, :size].T, rows), rows[:, size:]

    inverse = jax.lax.scan(eliminate, both, jnp.arange(0, size, _BLOCK))[1].reshape(size, size)
    return inverse[: len(matrix), : len(matrix)]


def lone_softmax(scores: Float[Array, "choices"]) -> Float[Array, "choices"]:
    """A softmax between barriers: XLA's GPU compiler otherwise searches for minutes how to fuse a whole map into it."""
    return jax.lax.optimization_barrier(jax.nn.softmax(jax.lax.optimization_barrier(scores)))


def kept(values: Array) -> Array:
    """`values`, computed once. XLA repeats cheap arithmetic in each of its users, but it keeps a quotient."""
    return values / (1 + 0 * values)


@jax.custom_jvp
def root(squared: Array) -> Array:
    """A length from its square. At 0 its gradient is 0, where that of `sqrt` would turn all others into NaN."""
    return jnp.sqrt(squared)


root.defjvps(lambda tangent, length, _: tangent * jnp.where(length > 0, 0.5 / length, 0.0))


def unravel(vector: Float[Array, "size"], like: Any) -> Any:
    """The inverse of `ravel_pytree(like)`, for leaves of one dtype.

    XLA would compile a CPU kernel for each leaf's offset, which is a third of a train step's kernels. So the offsets
    come out of a branch that is always taken, where it cannot see them, and leaves of one shape share a kernel.
    """
    leaves, tree = jax.tree.flatten(like)
    offsets: Any = list(np.cumsum([0, *(leaf.size for leaf in leaves)], dtype=np.uint32)[:-1])
    if backend.on_cpu() and leaves:
        always = ~(vector[0] > vector[0] + 1)
        vector, offsets = jax.lax.cond(always, lambda: (vector, offsets), lambda: (-vector, [0 * at for at in offsets]))
    parts = zip(offsets, leaves, strict=True)
    return jax.tree.unflatten(tree, [jax.lax.dynamic_slice(vector, [at], [x.size]).reshape(x.shape) for at, x in parts])
