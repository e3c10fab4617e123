"""Adapt a model on half of some real cities, and score it on the other half.

    python -m benchmarks.adaptation MAPS --split=train --workdir=runs/adaptation --config.train.steps=400

Checkpoints are chosen on cities held out of the first half, so the second half is only ever scored.
"""

import argparse
import dataclasses
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rme_jax import runtime
from rme_jax.config import load_config, update
from rme_jax.data.maps import Maps
from rme_jax.data.maps_file import save_maps
from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.sources import open_maps
from rme_jax.evaluation import evaluate
from rme_jax.inference.estimator import load
from rme_jax.ops.processes import follow_parent
from rme_jax.storage.adapters import ADAPTER
from rme_jax.storage.saved import CHECKPOINTS
from rme_jax.storage.weights import load_weights
from rme_jax.training.loop import train_and_evaluate

DRAWS = 8  # copies of each map, each of which gets its own samples
SPARSE_SAMPLES = 100  # all that a sparse map knows; 70 are shown and 30 predicted
# The file to train on, and changes to the `lora` preset.
METHODS: dict[str, tuple[str, dict[str, Any]] | None] = {
    "no adaptation": None,
    "LoRA, complete maps": ("complete", {}),
    "LoRA, sparse maps": ("sparse", {}),
    "full fine-tuning": ("complete", {"lora.rank": 0}),
}


def write_halves(maps: Maps, workdir: Path) -> None:
    first = np.isin(maps.city, np.unique(maps.city)[::2])
    single = freeze_samples(maps, Sampling(SPARSE_SAMPLES, SPARSE_SAMPLES), 1, np.arange(len(maps)))
    sparse = dataclasses.replace(single, db=np.where(single.sampled, single.db, np.nan))
    for name, source, chosen in [("complete", maps, first), ("sparse", sparse, first), ("test", maps, ~first)]:
        save_maps(workdir / f"{name}.npz", source.read(np.flatnonzero(chosen).repeat(DRAWS)))
    for name, chosen in {"adapting": first, "scoring": ~first}.items():
        print(f"{name} on {len(set(maps.city[chosen]))} cities, maps {np.flatnonzero(chosen).tolist()}", flush=True)


def run_method(name: str, flags: argparse.Namespace, overrides: list[str]) -> dict[str, Any]:
    runtime.use_cpu_devices(max(1, runtime.core_count() // flags.jobs))
    runtime.keep_compiled_code()
    model = last = load(flags.model)
    trained, size = {}, 0
    if method := METHODS[name]:
        data, changes = method
        settings = {"init_from": flags.model, "model.name": model.trained.spec.name, "data.val_share": 0.15}
        config = update(
            load_config("lora", overrides), {**settings, **changes, "data.path": flags.workdir / f"{data}.npz"}
        )
        run = train_and_evaluate(config, flags.workdir / f"{data}-rank{config.lora.rank}")
        model, last = (
            load(run / ADAPTER if config.lora.rank else run),
            load(run / CHECKPOINTS / str(config.train.steps)),
        )
        trained = model.trained.variables["params"]
        if config.lora.rank:
            trained, size = load_weights(run / ADAPTER).variables["lora"], (run / ADAPTER).stat().st_size
    best, end = evaluate([model, last], flags.workdir / "test.npz", batch_size=256)
    scores = best.scores | {"last_rmse_db": end.scores["rmse_db"]}
    parameters = sum(leaf.size for leaf in jax.tree.leaves(trained))
    return {"method": name, "trained": parameters, "adapter_bytes": size, "step": model.trained.step, **scores}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("maps", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--workdir", type=Path, default=Path("runs/adaptation"))
    parser.add_argument("--jobs", type=int, default=1, help="methods at a time, sharing the accelerator")
    flags, overrides = parser.parse_known_args()
    runtime.share_accelerator()
    source = open_maps(flags.maps, flags.split)
    write_halves(source.read(np.arange(len(source))), flags.workdir)

    rows = []
    with ProcessPoolExecutor(flags.jobs, multiprocessing.get_context("spawn"), follow_parent) as pool:
        for result in [pool.submit(run_method, name, flags, overrides) for name in METHODS]:
            rows.append(result.result())
            (flags.workdir / "scores.json").write_text(json.dumps(rows, indent=2) + "\n")
    print("| Method | Trained parameters | Best step | RMSE dB, 42-82 samples | In the 90% interval | Last step |")
    print("|---|--:|--:|--:|--:|--:|")
    for row in rows:
        inside = f"{row['inside_90']:.1%}" if "inside_90" in row else "-"
        step = row["step"] if row["trained"] else "-"
        scores = f"{row['rmse_db']:.3f} | {inside} | {row['last_rmse_db']:.3f}"
        print(f"| {row['method']} | {row['trained']:,} | {step} | {scores} |")


if __name__ == "__main__":
    main()
