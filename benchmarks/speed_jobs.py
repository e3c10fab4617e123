"""Each contender's side of a row, run in a process of its own so that its memory and its failures are its own."""

import argparse
import dataclasses
import importlib
import itertools
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed_rows import Row
from rme_jax.ops.memory import keep_freed_memory

ORIGINAL, KEPT_HEAP, AUTOCAST, COMPILED = THEIRS = "original", "kept heap", "autocast", "torch.compile"
_METHODS = ("nearest", "linear", "cubic")


@dataclasses.dataclass
class Job:
    call: Callable[[], Any]  # may return before its work is done
    maps: int  # in one call
    wait: Callable[[Any], Any] = lambda result: None
    device_peak: Callable[[], int] = lambda: 0  # in bytes


def ours(row: Row, maps: dict[str, np.ndarray], dtype: str, scratch: Path) -> Job:
    """Through what `train.py`, `eval.py` and `predict` run."""
    import jax

    from rme_jax import config, runtime
    from rme_jax.data.checks import checked_maps
    from rme_jax.inference import estimator
    from rme_jax.nets.model import ModelSpec
    from rme_jax.storage.weights import TrainedModel

    def device_peak() -> int:
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]

    if row.work == "train":
        from rme_jax.training.datasets import Datasets
        from rme_jax.training.trainer import Trainer
        from rme_jax.training.window import steps_per_call

        runtime.use_cpu_devices(runtime.core_count(), row.model)
        counts = {"train.min_samples": row.least, "train.max_samples": row.most}
        settings = config.update(
            config.preset(row.model), {**counts, "train.batch_size": row.batch, "model.dtype": dtype}
        )
        sampled = checked_maps(**maps)
        data = Datasets(sampled if row.largest else dataclasses.replace(sampled, sampled=None), sampled)
        trainer, steps = Trainer.create(settings, data), steps_per_call(settings.train)
        starts = itertools.count(0, steps)

        def train() -> Any:
            start = next(starts)
            trainer.state, metrics = trainer.lanes[0].train_step(
                trainer.state, trainer.lanes[0].feed.work(range(start, start + steps))
            )
            return metrics

        def check(metrics: dict[str, Any]) -> None:
            if not np.isfinite(metrics["loss"] + metrics["grad_norm"]).all():
                raise FloatingPointError("the loss or its gradient is not finite")

        return Job(train, steps * row.batch, check, device_peak)

    if row.model in (*_METHODS, "pretrained"):
        model = estimator.load(row.model)
    else:
        spec = ModelSpec.of(row.model, map_shape=(row.side, row.side), dtype=dtype)
        model = estimator.Estimator.of(
            TrainedModel(spec, spec.initialize(jax.random.key(0)), config.defaults().to_dict())
        )
    if row.work != "restart":
        return Job(lambda: model.predict(**maps), row.batch, device_peak=device_peak)

    from rme_jax.training.run import write_run

    write_run(scratch / "run", model.trained)
    np.savez(scratch / "maps.npz", **maps)
    script = Path(__file__).parents[1] / "eval.py"
    command = [sys.executable, script, f"--model={scratch / 'run'}", f"--data={scratch / 'maps.npz'}", "--plots="]
    environment = os.environ | {"RME_CACHE": str(scratch / "cache")}
    return Job(lambda: subprocess.run(command, env=environment, check=True, capture_output=True), 1)


def original_model(checkout: Path, name: str, side: int) -> Any:
    """One of its six models, with fresh weights."""
    np.float = float  # it predates NumPy 1.24  # noqa: NPY001
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    warnings.simplefilter("ignore")
    classes = vars(importlib.import_module(f"models.{name}"))
    return next(value for key, value in classes.items() if key.lower() == name)(name, img_size=side)


def original_inputs(db: np.ndarray, building: np.ndarray, sampled: np.ndarray, device: str = "cpu") -> list[Any]:
    """The complete maps, the mask of free cells and the pre-sampled maps, as its tensors."""
    import torch

    level = np.nan_to_num((db + 147) / 99.16)
    arrays = level[:, None], ~building[:, None], np.stack([level * sampled, sampled.astype(int) - building], axis=1)
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]


def original(row: Row, maps: dict[str, np.ndarray], checkout: Path, dtype: str, compiled: bool) -> Job:
    """Through its `step` and `forward`, with its batch already on the device, and in training the mean sample count."""
    import torch

    name = "interpolation_unet" if row.model in _METHODS else "mae_cbam" if row.model == "pretrained" else row.model
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = original_model(checkout, name, row.side).to(device)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # as XLA does on a GPU
    if dtype == "bfloat16":
        forward = torch.autocast(device, torch.bfloat16)(model.forward)
        model.forward = lambda *args, **kwargs: tuple(x.float() for x in forward(*args, **kwargs))
    if compiled:  # its networks; its sampling and its calls of SciPy cannot be traced
        for network in model.children():
            network.compile()

    complete, free, sparse = original_inputs(**maps, device=device)
    count = (row.least + row.most) // 2
    arguments = [count, count + 1]
    if name.startswith("interpolation"):
        arguments.append(row.model if row.model in _METHODS else "linear")

    def wait(result: Any) -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    if row.work == "train":
        optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-3), (sparse, complete, free, complete, "", None)

        def call() -> Any:
            return model.step(batch, optimizer, *arguments, train=True, free_space_only=True)
    else:
        model.eval()
        forward = model.model1.forward if row.model in _METHODS else model.forward
        size = row.batch if name in ("unet", "cbam") else 1  # its other models take one pre-sampled map at a time

        @torch.no_grad()
        def call() -> Any:
            batches = zip(sparse.split(size), free.split(size), strict=True)
            return [forward(x, mask, *arguments, pre_sampled=True)[-1].cpu() for x, mask in batches]

    return Job(call, row.batch, wait, torch.cuda.max_memory_allocated)


def serve(pipe: Connection, row: Row, contender: str, flags: argparse.Namespace, scratch: Path) -> None:
    """Get ready, and then time one round whenever asked. Each answer is a dict of results so far."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the contenders share the GPU
    os.environ |= (
        {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} if flags.device == "cpu" else {"JAX_PLATFORMS": "cuda"}
    )
    if row.work == "latency":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        os.environ["OMP_NUM_THREADS"] = "1"
    try:
        maps, theirs = row.maps(flags.data), contender in THEIRS
        library = importlib.import_module("torch" if theirs else "jax")
        if theirs and contender != ORIGINAL:
            keep_freed_memory(one_heap=False)
        started = time.perf_counter()
        dtypes = {ORIGINAL: "float32", KEPT_HEAP: "float32", AUTOCAST: "bfloat16", COMPILED: flags.dtype[-1]}
        dtype = dtypes.get(contender, contender)
        job = (
            original(row, maps, flags.original, dtype, contender == COMPILED)
            if theirs
            else ours(row, maps, dtype, scratch)
        )
        job.wait(job.call())
        results = {"version": library.__version__, "start_s": time.perf_counter() - started}
        if contender == COMPILED:  # it may compile again when it first sees other values
            job.wait([job.call() for _ in range(3)])
        pipe.send(results)
        rounds: list[float] = []
        while pipe.recv():
            started, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - started < flags.seconds:
                result, calls = job.call(), calls + 1
                if not theirs:
                    job.wait(result)  # or JAX would queue calls for far longer than a round
            job.wait(result)
            rounds.append(1e3 * (time.perf_counter() - started) / (calls * job.maps))
            whose = resource.RUSAGE_CHILDREN if row.work == "restart" else resource.RUSAGE_SELF
            peak = 1024 * resource.getrusage(whose).ru_maxrss if flags.device == "cpu" else job.device_peak()
            pipe.send({"ms": min(rounds), "rounds_ms": rounds, "peak_mb": peak / 1e6})
    except Exception as error:
        pipe.send({"error": f"{type(error).__name__}: {error}"[:600]})
