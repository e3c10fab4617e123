"""Convolution, batch normalisation and resampling as stage 2 uses them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from rme_jax.nets.initializers import fan_in_uniform
from rme_jax.ops.convolution import convolve


class Conv(nn.Module):
    """A zero-padded square convolution with a bias."""

    features: int
    size: int = 3
    dtype: DTypeLike = jnp.float32
    zero_init: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"]) -> Float[Array, "batch height width features"]:
        init = nn.initializers.zeros if self.zero_init else fan_in_uniform(self.size**2 * x.shape[-1])
        kernel = self.param("kernel", init, (self.size, self.size, x.shape[-1], self.features))
        bias = self.param("bias", init, (self.features,))
        x = convolve(x, kernel, self.dtype)
        return x + bias.astype(x.dtype)


class BatchNorm(nn.Module):
    """Batch normalisation over the valid maps of all devices along `axis_name`.

    Where `batch_stats` is not mutable, it keeps to the running statistics even in training.
    """

    axis_name: str | None = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], valid: Bool[Array, "batch"] | None, *, train: bool
    ) -> Float[Array, "batch height width channels"]:
        shape = x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, shape)
        bias = self.param("bias", nn.initializers.zeros, shape)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_var = self.variable("batch_stats", "var", jnp.ones, shape)
        mean, var = running_mean.value, running_var.value
        if train and self.is_mutable_collection("batch_stats") and not self.is_initializing():
            # Sums and the count are reduced, not means: devices may hold different numbers of valid maps.
            valid = jnp.ones(len(x), bool) if valid is None else valid
            exact = x.astype(jnp.float32)
            by_map = (
                exact.sum((1, 2)),
                (exact * exact).sum((1, 2)),
                jnp.full((len(x), 1), x.shape[1] * x.shape[2], float),
            )
            sums = [jnp.where(valid[:, None], each, 0.0).sum(0) for each in by_map]
            total, squares, count = jax.lax.psum(sums, self.axis_name) if self.axis_name else sums
            mean = total / count
            var = jnp.maximum(squares / count - mean**2, 0.0)
            running_mean.value += 0.1 * (mean - running_mean.value)
            running_var.value += 0.1 * (var - running_var.value)
        gain = scale * jax.lax.rsqrt(var + 1e-5)
        return (x * gain + (bias - mean * gain)).astype(x.dtype)


def halve(x: Float[Array, "batch height width channels"]) -> Float[Array, "batch rows columns channels"]:
    """2x2 average pooling. An odd side's last cells are pooled with themselves."""
    count, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    return x.reshape(count, x.shape[1] // 2, 2, x.shape[2] // 2, 2, channels).mean((2, 4))


def double(
    x: Float[Array, "batch rows columns channels"], shape: tuple[int, ...]
) -> Float[Array, "batch height width channels"]:
    """Nearest-neighbour doubling, back to the `shape` that `halve` was given."""
    return x.repeat(2, axis=1).repeat(2, axis=2)[:, : shape[0], : shape[1]]
