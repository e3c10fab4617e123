"""Stage 2: a UNet trunk, plain or gated, and the heads that turn its features into a prediction."""

import math
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from rme_jax.errors import InputError
from rme_jax.nets.bottlenecks import Mixer, Transformer
from rme_jax.nets.cbam import CBAM, SpatialGate
from rme_jax.nets.layers import BatchNorm, Conv, double, halve
from rme_jax.nets.registry import STAGE2, require, require_choice, require_sizes, stored
from rme_jax.nets.stages import PUBLISHED_CHANNELS, Estimate, Prediction, Stage1Traits, Stage2Traits
from rme_jax.ops.backend import activation_dtype
from rme_jax.ops.cbam import pool_channels

BLOCKS_PER_LEVEL = 3

# On the 0..1 scale, where 0.01 is about 1 dB.
_CORRECTION_UNIT = 0.1
_PRIOR_STD = 0.05  # for a stage 1 that gives no deviation
_MIN_STD = 0.002


class Block(nn.Module):
    """Convolution, CBAM if `gate_size` is given, BatchNorm, ReLU."""

    features: int
    gate_size: int | None
    axis_name: str | None = None
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], valid: Bool[Array, "batch"] | None, *, train: bool
    ) -> Float[Array, "batch height width features"]:
        x = Conv(self.features, dtype=self.dtype, name="conv")(x)
        if self.gate_size:
            x = CBAM(self.gate_size, self.dtype, name="cbam")(x)
        return nn.relu(BatchNorm(self.axis_name, name="norm")(x, valid, train=train))


@STAGE2.register("unet", section=False)
class UNet(nn.Module):
    """Refines stage 1's estimate, on maps of any height and width unless it has the mixer bottleneck."""

    features: tuple[int, ...] = (32, 32, 32)  # one for each level
    latent_channels: int = 64
    bottleneck: str = "conv"
    bottleneck_depth: int = 2
    bottleneck_num_heads: int = 4
    mlp_ratio: float = 4.0
    head: str = ""  # "sigmoid" or "correction"; by default `following` chooses
    std_scale: float = 1.0  # calibrates the correction head's deviation; training ignores it
    moran_scales: tuple[int, ...] = ()  # pooling factors at which a second head predicts local Moran's I
    entry_channels: int = stored(0)  # so many leading channels pass through the published entry convolution
    map_shape: tuple[int, ...] = (64, 64)
    axis_name: str | None = None
    dtype: DTypeLike = jnp.float32

    gated = False

    @property
    def traits(self) -> Stage2Traits:
        stride = 2 ** len(self.features)
        # The levels down and up, two convolutions at the bottom, and one stride for the pooling, entry and exit.
        halo = None if self.gated or self.bottleneck != "conv" else (2 * BLOCKS_PER_LEVEL + 2 + 1) * stride
        return Stage2Traits(self.head != "correction", halo, stride, self.moran_scales)

    def following(self, stage1: Stage1Traits) -> dict[str, Any]:
        """The settings that depend on stage 1: a map that comes with a deviation is good enough to be corrected."""
        head = self.head or ("correction" if stage1.gives_std else "sigmoid")
        return {"head": head, "entry_channels": len(PUBLISHED_CHANNELS) * (stage1.channels == PUBLISHED_CHANNELS)}

    def check(self) -> None:
        require_choice("bottleneck", self.bottleneck, ("conv", "transformer", "mixer"))
        require_choice("head", self.head or "sigmoid", ("sigmoid", "correction"))
        require_sizes(self, "features", "latent_channels", "bottleneck_depth", "bottleneck_num_heads", "moran_scales")
        heads = self.bottleneck_num_heads if self.bottleneck == "transformer" else 1
        require(
            {
                "features must name at least one level": bool(self.features),
                "mlp_ratio must be positive": self.mlp_ratio > 0,
                "std_scale must be positive": self.std_scale > 0,
                "bottleneck_num_heads must divide latent_channels": self.latent_channels % heads == 0,
            }
        )

    @nn.compact
    def __call__(self, estimate: Estimate, *, train: bool, valid: Bool[Array, "batch"] | None = None) -> Prediction:
        shape = estimate.dense.shape[1:]
        if self.bottleneck == "mixer" and shape != self.map_shape:
            raise InputError(
                f"the mixer bottleneck takes only the {self.map_shape[0]}x{self.map_shape[1]} maps it was "
                f"built for, not {shape[0]}x{shape[1]}; the conv and transformer bottlenecks take any size"
            )
        x = self._trunk(estimate.channels.astype(activation_dtype(self.dtype)), valid, train)

        # The heads compute in float32: bfloat16 would round a map to steps of 0.4 dB.
        std = moran = None
        if self.head != "correction":
            final = nn.sigmoid(Conv(1, name="exit")(x)[..., 0])
        else:
            correction, spread = jnp.unstack(Conv(2, zero_init=True, name="exit")(x), axis=-1)
            final = estimate.dense + _CORRECTION_UNIT * correction
            factor = nn.softplus(spread) / math.log(2)  # starts at 1, and cannot overflow as an exponential can
            std = factor * (_PRIOR_STD if estimate.std is None else estimate.std) + _MIN_STD
            std *= 1.0 if train else self.std_scale
        if self.moran_scales:
            moran = Conv(len(self.moran_scales), name="moran")(x)
        return Prediction(final, estimate.dense, std, estimate.transmitter, moran)

    @nn.nowrap
    def _trunk(self, x: Array, valid: Array | None, train: bool) -> Array:
        def level(x: Array, name: str, features: int, gate_size: int) -> Array:
            for index in range(BLOCKS_PER_LEVEL):
                block = Block(
                    features, gate_size if self.gated else None, self.axis_name, self.dtype, name=f"{name}_{index}"
                )
                x = block(x, valid, train=train)
            return x

        if self.entry_channels:
            first, rest = jnp.split(x, [self.entry_channels], axis=-1)
            entry = Conv(self.entry_channels, dtype=self.dtype, name="entry")(first)
            if self.gated:
                entry = first + SpatialGate(7, self.dtype, name="entry_gate")(pool_channels(first)) * entry
            x = jnp.concatenate([entry, rest], axis=-1)

        skips = []
        for depth, features in enumerate(self.features):
            skips.append(level(x, f"down{depth}", features, max(7 - 2 * depth, 3)))
            x = halve(skips[-1])

        x = Conv(self.latent_channels, dtype=self.dtype, name="to_latent")(x)
        tokens = x.reshape(len(x), -1, self.latent_channels)
        depth, heads, ratio = self.bottleneck_depth, self.bottleneck_num_heads, self.mlp_ratio
        if self.bottleneck == "transformer":
            x = Transformer(depth, heads, ratio, self.dtype, name="bottleneck")(tokens).reshape(x.shape)
        elif self.bottleneck == "mixer":
            x = Mixer(depth, ratio, self.dtype, name="bottleneck")(tokens).reshape(x.shape)
        x = Conv(self.features[-1], dtype=self.dtype, name="from_latent")(x)

        for depth, skip in reversed(list(enumerate(skips))):
            x = jnp.concatenate([double(x, skip.shape[1:3]), skip], axis=-1)
            x = level(x, f"up{depth}", self.features[depth], 3)
        return x


@STAGE2.register("cbam", section=False)
class CBAMUNet(UNet):
    """The UNet with a CBAM after each convolution. Its channel gates see the whole map."""

    gated = True
