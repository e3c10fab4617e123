"""Time what surrounds the networks.

python -m benchmarks.pipeline stall DATASET [--config=demo]    how much streaming slows the train step
python -m benchmarks.pipeline start MAPS --model=RUN           seconds from starting eval.py to its table, cold and warm
python -m benchmarks.pipeline large --model=pretrained         time and peak memory of one very large map
"""

import argparse
import functools
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import rme_jax
from rme_jax import runtime
from rme_jax.config import load_config, update
from rme_jax.data.batching import Work
from rme_jax.evaluation import evaluate
from rme_jax.training.datasets import open_datasets
from rme_jax.training.trainer import Trainer


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def stall(flags: argparse.Namespace) -> None:
    """Alternate between streamed steps and steps that reuse one batch, and so wait for no input."""
    runtime.use_cpu_devices(runtime.core_count())
    runtime.keep_compiled_code()
    config = update(
        load_config(flags.config), {"data.path": flags.data, "data.device_gb": 0, "train.steps_per_call": 1}
    )
    data = open_datasets(config)
    trainer = Trainer.create(config, data)
    stream = (work for _, work in trainer.lanes[0].feed.calls(range(step, step + 1) for step in range(10**9)))
    fixed = next(stream)
    trainer.state = jax.block_until_ready(trainer.lanes[0].train_step(trainer.state, fixed))[0]

    def seconds(next_work: Callable[[], Work]) -> float:
        start = time.perf_counter()
        for _ in range(flags.steps):
            trainer.state = jax.block_until_ready(trainer.lanes[0].train_step(trainer.state, next_work()))[0]
        return (time.perf_counter() - start) / flags.steps

    rounds = np.array([(seconds(stream.__next__), seconds(lambda: fixed)) for _ in range(flags.rounds)])
    trainer.close()
    streamed, unfed = 1e3 * np.median(rounds, axis=0)
    print(f"{flags.config}, batch {config.train.batch_size}, {len(data.train):,} maps, peak {peak_gb():.2f} GB")
    print(f"{streamed:.1f} ms a step streamed, {unfed:.1f} ms with no input: {streamed / unfed - 1:+.1%}")


def start(flags: argparse.Namespace) -> None:
    script = Path(__file__).parents[1] / "eval.py"
    command = [sys.executable, str(script), f"--model={flags.model}", f"--data={flags.data}", "--plots="]
    with tempfile.TemporaryDirectory() as cache:
        for label in ("first", "second"):
            began = time.perf_counter()
            subprocess.run(command, env={**os.environ, "RME_CACHE": cache}, check=True, stdout=subprocess.DEVNULL)
            print(f"{label} start: {time.perf_counter() - began:.1f} s")
    runtime.keep_compiled_code()
    scoring = functools.partial(evaluate, [rme_jax.load(flags.model)], flags.data)
    scoring()
    print(f"its arithmetic, in a process that has done it before: {timeit.timeit(scoring, number=1):.1f} s")


def large(flags: argparse.Namespace) -> None:
    rng, side = np.random.default_rng(0), flags.side
    building = (rng.random((side // 8 + 1,) * 2) < 0.25).repeat(8, 0).repeat(8, 1)[:side, :side]
    db = -50 - 22 * np.log10(1 + 4 * np.hypot(*np.indices((side, side)) - side / 3)) + rng.normal(0, 2, (side, side))
    sampled = ~building & (rng.random((side, side)) < flags.samples / np.sum(~building))
    began = time.perf_counter()
    output = rme_jax.load(flags.model).predict(db, sampled, building)
    print(
        f"{flags.model}, {side}x{side}, {sampled.sum():,} samples: {time.perf_counter() - began:.1f} s with compiling"
    )
    print(f"peak {peak_gb():.2f} GB, RMSE {np.sqrt(np.nanmean((output.db - db) ** 2)):.2f} dB (the noise is 2 dB)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["stall", "start", "large"])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--config", default="unet")
    parser.add_argument("--steps", type=int, default=4, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--side", type=int, default=2000)
    parser.add_argument("--samples", type=int, default=300_000)
    flags = parser.parse_args()
    if flags.what != "large" and not flags.data:
        parser.error(f"{flags.what} needs the path of some maps")
    {"stall": stall, "start": start, "large": large}[flags.what](flags)


if __name__ == "__main__":
    main()
