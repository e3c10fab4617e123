"""Settings of the whole process. Commands choose them; the library never does."""

import contextlib
import functools
import logging
import os
import sys
import tempfile
from collections.abc import Iterator

from rme_jax.files import compiled_dir, trim
from rme_jax.ops.memory import keep_freed_memory
from rme_jax.ops.threads import core_count

__all__ = ["core_count", "keep_compiled_code", "share_accelerator", "show_messages", "silence_orbax", "use_cpu_devices"]

_COMPILED_BYTES = 2e9


def keep_compiled_code() -> None:
    """Keep compiled code on disk, so that the next start need not compile it again, if the cache can be written.

    The cache is cut back to its limit here. JAX's own limit lists the whole folder, under a lock, for each new entry.
    """
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = compiled_dir()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        trim(folder, _COMPILED_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def use_cpu_devices(count: int, model: str = "") -> None:
    """Split the CPU into `count` JAX devices, unless the user has chosen a number or JAX is already running.

    XLA runs a CPU convolution on one core, so training reaches all cores the way it reaches all GPUs. `model` is
    the name of what will be trained.
    """
    import jax

    from rme_jax.nets.model import find_stages

    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in os.environ.get(
        "XLA_FLAGS", ""
    )
    if not chosen:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", count)
            keep_freed_memory(one_heap=not (model and find_stages(model)[0].traits.many_allocations))


def share_accelerator() -> None:
    """Make this process and its children take memory as they need it. It must come before JAX's first computation."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextlib.contextmanager
def sparing_the_root_logger() -> Iterator[None]:
    """Orbax logs through absl, which configures a root logger that has no handler. A stand-in keeps it from that."""
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)  # as Python's handler of last resort
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


@functools.cache
def silence_orbax() -> None:
    """We report a bad checkpoint in one line. Orbax would also log it, and each unread array print a traceback."""
    logging.getLogger("absl").addFilter(lambda entry: "orbax" not in entry.pathname)
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


@contextlib.contextmanager
def show_messages(shown: bool = True) -> Iterator[None]:
    """Print what the library logs, above any progress bar."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    logger = logging.getLogger("rme_jax")
    before = logger.level, logger.propagate, logger.handlers
    logger.setLevel(logging.INFO if shown else logging.ERROR)
    logger.propagate, logger.handlers = False, [logging.StreamHandler()]
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.setLevel(before[0])
        logger.propagate, logger.handlers = before[1:]
