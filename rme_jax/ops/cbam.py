"""CBAM's pooling, and the whole module with a written backward pass."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def pool_cells(x: Float[Array, "batch height width channels"]) -> Float[Array, "2 batch 1 1 channels"]:
    """Each channel's maximum and mean."""
    return jnp.stack([x.max((1, 2), keepdims=True), x.mean((1, 2), keepdims=True)])


def pool_channels(x: Float[Array, "batch height width channels"]) -> Float[Array, "batch height width 2"]:
    """Each cell's maximum and mean."""
    return jnp.stack([x.max(-1), x.mean(-1)], axis=-1)


def cpu_cbam(cbam: Any, x: Array) -> Array:
    """`CBAM` with a backward pass that keeps only `x` and reads it half as often as the derived one."""
    gates = tuple(gate.clone(parent=None) for gate in (cbam.channel_gate, cbam.spatial_gate))
    return _gated(gates, cbam.variables["params"], x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _gated(gates: Any, params: Any, x: Array) -> Array:
    return _forward(gates, params, x)[0]


def _forward(gates: Any, params: Any, x: Array) -> tuple[Array, Any]:
    def gate(module: nn.Module, name: str, pooled: Array) -> Any:
        return jax.vjp(lambda weights, pooled: module.apply({"params": weights}, pooled), params[name], pooled)

    by_channel = pool_cells(x)
    channel, channel_vjp = gate(gates[0], "channel_gate", by_channel)
    by_cell = pool_channels(x * channel)
    cell, cell_vjp = gate(gates[1], "spatial_gate", by_cell)
    return x * (1 + channel * cell), ((x, channel, cell, by_channel[0], by_cell[..., :1]), channel_vjp, cell_vjp)


def _backward(gates: Any, saved: Any, gradient: Array) -> tuple[Any, Array]:
    (x, channel, cell, channel_max, cell_max), channel_vjp, cell_vjp = saved
    _, height, width, channels = x.shape
    d_cell = jnp.einsum("bhwc,bc->bhw", gradient * x, channel[:, 0, 0])[..., None]
    d_cell_params, d_by_cell = cell_vjp(d_cell)
    is_max, d_plain = x * channel == cell_max, gradient * cell + d_by_cell[..., 1:] / channels
    d_at_max = d_plain + d_by_cell[..., :1]
    # `d_y * x`, with the product inside the choice: XLA then fuses it, and stores `x` once instead of twice.
    d_channel = jnp.where(is_max, d_at_max * x, d_plain * x).sum((1, 2), keepdims=True)
    d_channel_params, (d_max, d_mean) = channel_vjp(d_channel)
    d_y = jnp.where(is_max, d_at_max, d_plain)
    peaks = x == channel_max  # several where the map is flat; they share the gradient
    d_pooled = jnp.where(peaks, d_max / peaks.sum((1, 2), x.dtype, keepdims=True), 0) + d_mean / (height * width)
    return {"channel_gate": d_channel_params, "spatial_gate": d_cell_params}, gradient + d_y * channel + d_pooled


_gated.defvjp(_forward, _backward)
