"""Zero-padded convolution, with the two cases that XLA runs badly recast as ones that it runs well."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from rme_jax.ops import backend

_FOLD = 16


def plain_conv(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "rows columns inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """XLA's convolution."""
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def cpu_conv(x: Array, kernel: Array, dtype: DTypeLike) -> Array:
    """`plain_conv` in float32, whose gradients are products in `dtype`.

    The kernel's is summed map by map, which spares XLA two transposes of the whole batch. XLA has a bfloat16 matrix
    product and no such convolution. Shifting the operands for it costs what it saves, unless both gradients share them.
    """
    return plain_conv(x, kernel)


def _cpu_conv_backward(dtype: DTypeLike, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = saved
    rows, columns, inputs, outputs = kernel.shape
    _, height, width, _ = x.shape
    flipped, narrow = kernel[::-1, ::-1].mT.astype(dtype), jnp.dtype(dtype) != x.dtype
    product = functools.partial(jnp.dot, preferred_element_type=x.dtype)

    def add_map(total: Array, pair: tuple[Array, Array]) -> tuple[Array, Array | None]:
        # The input shifted by each row of the kernel, against the gradient shifted by each column.
        planes = pair[0].transpose(2, 0, 1)
        planes = jnp.pad(planes, ((0, 0), (rows // 2, rows // 2), (0, 0))).reshape(inputs, -1)
        left = jnp.concatenate([planes[:, row * width : (row + height) * width] for row in range(rows)])
        padded = jnp.pad(pair[1], ((0, 0), (columns // 2, columns // 2), (0, 0)))
        right = jnp.concatenate([padded[:, column : column + width] for column in range(columns)], axis=-1)
        right = right.reshape(height * width, -1).astype(dtype)
        total += product(left.astype(dtype), right)
        if not narrow:
            return total, None
        parts = (product(right, row.reshape(-1, inputs)).reshape(height, width, inputs) for row in flipped)
        parts = (jnp.pad(part, ((rows // 2, rows // 2), (0, 0), (0, 0))) for part in parts)
        return total, functools.reduce(jnp.add, (part[row : row + height] for row, part in enumerate(parts)))

    total, d_x = jax.lax.scan(add_map, jnp.zeros((rows * inputs, columns * outputs)), (x, gradient))
    d_kernel = total.reshape(rows, inputs, columns, outputs).swapaxes(1, 2)[:, ::-1]
    return plain_conv(gradient, flipped) if d_x is None else d_x, d_kernel


cpu_conv.defvjp(lambda x, kernel, _: (plain_conv(x, kernel), (x, kernel)), _cpu_conv_backward)


def _wide_conv(x: Array, kernel: Array, dtype: DTypeLike = jnp.float32) -> Array:
    return cpu_conv(x, kernel, dtype) if backend.on_cpu() else plain_conv(x, kernel)


def folded_conv(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "size size inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    """`plain_conv` for a few channels, which fill neither vector lanes nor tensor cores.

    Each run of 16 cells in a row becomes one cell of 16 times the channels, and the kernel a banded matrix.
    """
    count, height, width, inputs = x.shape
    size, outputs = len(kernel), kernel.shape[-1]
    run, source, target, tap = np.ogrid[-1:2, :_FOLD, :_FOLD, :size]
    band = jnp.asarray(run * _FOLD + source - target + size // 2 == tap, kernel.dtype)
    banded = jnp.einsum("rstx,yxio->yrsito", band, kernel, precision="highest")
    x = jnp.pad(x, ((0, 0), (0, 0), (0, -width % _FOLD), (0, 0))).reshape(count, height, -1, _FOLD * inputs)
    folded = _wide_conv(x, banded.reshape(size, 3, _FOLD * inputs, _FOLD * outputs))
    return folded.reshape(count, height, -1, outputs)[:, :, :width]


def convolve(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "size size inputs outputs"], dtype: DTypeLike
) -> Float[Array, "batch height width outputs"]:
    """`plain_conv` in `dtype`, in its fastest form."""
    x, kernel = (array.astype(backend.activation_dtype(dtype)) for array in (x, kernel))
    return folded_conv(x, kernel) if max(kernel.shape[2:]) <= 4 else _wide_conv(x, kernel, dtype)
