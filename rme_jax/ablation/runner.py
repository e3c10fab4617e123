"""Run each row in a process of its own: compilations then overlap, and a row that crashes takes no other with it."""

import logging
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from rme_jax import runtime
from rme_jax.ablation.plan import LOG, SCORES, Plan, row_folder, write_record
from rme_jax.ablation.rows import Row
from rme_jax.ops.processes import follow_parent

_SAVE_SECONDS = 10.0  # that a stopped row gets for its checkpoint
_SCORED_AT_ONCE = 1024  # maps; an accelerator then compiles few batch sizes

_log = logging.getLogger(__name__)


def run_rows(workdir: Path, plan: Plan, rows: Sequence[Row], jobs: int = 1, seconds: float = math.inf) -> list[str]:
    """Train and score the rows that have no scores yet, `jobs` at a time. Returns the names of those that failed.

    After `seconds`, or on an interrupt, the running rows save a checkpoint and stop.
    """
    runs = sorted((run for row in rows for run in row.runs(plan.seeds)), key=lambda run: run.repeat)
    waiting = [run for run in runs if plan.scores(workdir, run.name) is None]
    cores = max(1, runtime.core_count() // max(1, min(jobs, len(waiting))))
    deadline, failed = time.monotonic() + seconds, []
    running: dict[Any, tuple[Row, Any, float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                row = waiting.pop(0)
                process = multiprocessing.get_context("spawn").Process(target=_work, args=(workdir, plan, row, cores))
                process.start()
                running[process.sentinel] = row, process, time.monotonic()
                _log.info("%s: started", row.name)
            for sentinel in wait(list(running), min(60.0, deadline - time.monotonic())):
                row, process, started = running.pop(sentinel)
                process.join()
                if plan.scores(workdir, row.name):
                    _log.info("%s: finished in %.0f s", row.name, time.monotonic() - started)
                else:
                    failed.append(row.name)
                    _log.warning("%s: %s", row.name, _failure(row_folder(workdir, row.name) / LOG, process.exitcode))
    finally:
        _stop([process for _, process, _ in running.values()])
    return failed


def _failure(log: Path, status: int) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() if log.exists() and status > 0 else []
    return f"failed: {lines[-1][:300] if lines else f'status {status}'} (see {log})"


def _stop(processes: list[Any]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _SAVE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _work(workdir: Path, plan: Plan, row: Row, cores: int) -> None:
    follow_parent()
    folder = row_folder(workdir, row.name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    runtime.use_cpu_devices(cores, (row.changes or {}).get("model.name", ""))
    runtime.keep_compiled_code()
    runtime.silence_orbax()
    try:
        with runtime.show_messages():
            run_row(workdir, plan, row)
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"{type(error).__name__}: {error}".splitlines()[0])  # the log's last line is what gets reported


def run_row(workdir: Path, plan: Plan, row: Row) -> None:
    """Train or resume one row in this process, score it, and keep the scores."""
    import jax

    from rme_jax.ablation.prepare import row_config
    from rme_jax.data.sampling import Sampling
    from rme_jax.data.sources import open_maps
    from rme_jax.errors import InputError
    from rme_jax.evaluation import evaluate
    from rme_jax.inference.estimator import load
    from rme_jax.storage.metrics import read_metrics
    from rme_jax.training.loop import train_and_evaluate

    folder = row_folder(workdir, row.name)
    baseline = row.name.partition("@")[0]
    model = load(baseline if row.changes is None else train_and_evaluate(row_config(plan.settings, row), folder))
    shared = row_config(plan.settings, Row(row.name, row.group))
    sampling, db_range = Sampling.of(shared.train), (shared.model.db_min, shared.model.db_max)
    tests: list[dict[str, Any]] = []
    by_city: list[dict[str, list[float]]] = []
    for test in plan.tests:
        try:
            maps = open_maps(test["path"], None, db_range, shared.model.layers, False)
            (result,) = evaluate([model], maps, sampling=sampling, seed=row.repeat, batch_size=_SCORED_AT_ONCE)
            if result.on_training_maps:
                raise InputError("it trained on some of these maps")
            tests.append(result.scores)
            by_city.append({name: result.by_city[name].tolist() for name in ("squared", "cells")})
        except InputError as error:  # such as a Mixer on maps of another size: its other scores still stand
            tests.append({"refused": str(error)})
            by_city.append({})
    params = jax.tree.leaves(model.trained.variables["params"]) if model.trained else []
    curve = [
        {name: metrics[name] for name in ("step", "val_rmse_db")}
        for metrics in read_metrics(folder)
        if "val_rmse_db" in metrics
    ]
    record = {"plan": plan.digest, "parameters": sum(leaf.size for leaf in params), "tests": tests, "curve": curve}
    write_record(folder / SCORES, record | {"by_city": by_city})
