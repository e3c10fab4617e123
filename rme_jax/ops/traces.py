"""Traces kept on disk. JAX finds compiled code by its trace, and tracing the propagation stage takes seconds."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax
import jax

from rme_jax.files import atomic_write, compiled_dir
from rme_jax.ops import backend

# Taken on import: the files may be edited while the process runs.
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()


def call_kept(function: Callable[..., dict[str, Any]], name: str, *arguments: Any) -> dict[str, Any]:
    """`function(*arguments)` under `jax.jit`, from an earlier process's trace where `runtime` keeps compiled code.

    `function` may run only this package's code, and `name` must say all else that it depends on.
    """
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] != str(compiled_dir()):
        return function(*arguments)
    leaves, tree = jax.tree.flatten(arguments)
    types = list(map(jax.typeof, leaves))
    machine = jax.__version__, flax.__version__, jax.local_devices()[0].device_kind, backend.on_cpu()
    key = repr((_SOURCE, machine, sorted(settings.items()), name, tree, types))
    path = compiled_dir() / f"trace-{hashlib.sha256(key.encode()).hexdigest()}"
    with contextlib.suppress(Exception):  # not there yet, or damaged
        return jax.export.deserialize(bytearray(path.read_bytes())).call(*leaves)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))
    try:
        trace = jax.export.export(flat)(*types).serialize()
    except NotImplementedError:  # it calls back into Python
        return function(*arguments)
    with contextlib.suppress(OSError), atomic_write(path) as draft:
        draft.write_bytes(trace)
    return jax.export.deserialize(trace).call(*leaves)  # as the next process will, so that it finds the compiled code
