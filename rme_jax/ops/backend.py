"""Which form of an operation to trace. The forms give the same numbers, and each is tested against the plain one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import DTypeLike


def on_cpu() -> bool:
    """A CPU wants work in pieces that stay in its cache; an accelerator wants the whole batch at once."""
    return jax.default_backend() == "cpu"


def activation_dtype(dtype: DTypeLike) -> DTypeLike:
    """What convolutional layers hand on. A CPU would widen bfloat16 for each operation, and so lose time."""
    return "float32" if on_cpu() else dtype


def has_fused_attention() -> bool:
    """Whether the devices are NVIDIA GPUs from Ampere on, which cuDNN's attention needs."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def cpu_form(tuned: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a module's plain `__call__`, so that a CPU runs `tuned(module, ...)` on the same weights instead.

    `tuned` returns None for inputs that it does not speed up.
    """

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            result = tuned(module, *args, **kwargs) if on_cpu() and not module.is_initializing() else None
            return plain(module, *args, **kwargs) if result is None else result

        return call

    return decorate
