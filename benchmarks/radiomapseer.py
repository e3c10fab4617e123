"""Fine-tune a `walls` model on a few real maps, and score that recipe by cross-validation over their cities.

    python -m benchmarks.radiomapseer datasets/radiomapseer_dpm_256 --start=runs/walls

The validation cities, on which the physics was calibrated, are always trained on and never scored. Each run ends on
its last step, so no scored map chooses anything. The run in WORKDIR/all has seen every map.
"""

import argparse
from pathlib import Path

import numpy as np

import rme_jax
from rme_jax import runtime
from rme_jax.config import load_config
from rme_jax.data.maps import Maps
from rme_jax.data.maps_file import save_maps
from rme_jax.data.sampling import Sampling
from rme_jax.data.sources import open_maps, split_names
from rme_jax.evaluation import evaluate, scores, tables
from rme_jax.evaluation.intervals import intervals
from rme_jax.storage.saved import CHECKPOINTS
from rme_jax.training.loop import train_and_evaluate

FINE_TUNING = {
    "train.steps": 500,
    "train.batch_size": 4,
    "optimizer.learning_rate": 0.0015,
    "optimizer.warmup_steps": 30,
    "data.device_gb": 0.0,  # streamed, so that folds of any size share one compilation
}
CASES = {  # the samples, and whether the transmitter is given
    "No samples": (Sampling(0, 0), True),
    "10 to 300": (Sampling(10, 300), True),
    "1,000 to 3,000": (Sampling(1000, 3000), True),
    "10 to 300, the transmitter not given": (Sampling(10, 300), False),
}
FORMATS = {"radiounet_rmse": ".4f", "radiounet_nmse": ".5f", "ssim": ".3f", "psnr_db": ".1f", "inside_90": ".0%"}


def read(dataset: Path) -> tuple[Maps, np.ndarray]:
    """All maps, and which are of the validation split."""
    sources = {name: open_maps(dataset, name) for name in split_names(dataset)}
    parts = [source.read(np.arange(len(source))).arrays() for source in sources.values()]
    maps = Maps.of({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    return maps, np.isin(maps.city, sources["validation"].city)


def main() -> None:
    """Print a Markdown table of RadioUNet's scores, with 95% intervals over the cities."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--start", required=True, help="a run or weights file that has seen no real map")
    parser.add_argument("--workdir", type=Path, default=Path("runs/radiomapseer"))
    parser.add_argument("--folds", type=int, default=3)
    flags, overrides = parser.parse_known_args()
    runtime.use_cpu_devices(runtime.core_count())
    runtime.keep_compiled_code()
    maps, calibrated = read(flags.dataset)
    watched = flags.workdir / "watched.npz"  # only for the curves
    save_maps(watched, maps.read(np.flatnonzero(calibrated)))

    def fine_tuned(name: str, chosen: np.ndarray) -> Path:
        save_maps(path := flags.workdir / f"{name}.npz", maps.read(np.flatnonzero(chosen)))
        settings = FINE_TUNING | {"init_from": flags.start, "data.path": path, "data.val_path": watched}
        config = load_config("radiomapseer", [*(f"--config.{key}={x}" for key, x in settings.items()), *overrides])
        return train_and_evaluate(config, flags.workdir / name) / CHECKPOINTS / str(config.train.steps)

    fold = np.where(calibrated, -1, np.searchsorted(np.unique(maps.city[~calibrated]), maps.city) % flags.folds)
    totals: dict[tuple[str, str], list[dict[str, np.ndarray]]] = {}
    start = rme_jax.load(flags.start)
    for number in range(flags.folds):
        models = {"Simulation only": start, "Fine-tuned": rme_jax.load(fine_tuned(f"fold{number}", fold != number))}
        for case, (sampling, located) in CASES.items():
            told = {"known_transmitter": located, "known_power": True, "metrics": "radiounet", "seeds": 3}
            results = evaluate([*models.values()], maps.read(np.flatnonzero(fold == number)), sampling=sampling, **told)
            for name, result in zip(models, results, strict=True):
                assert not result.on_training_maps
                totals.setdefault((name, case), []).append(result.by_city)
                print(f"fold {number}, {name}, {case}: {result.scores['radiounet_rmse']:.4f}", flush=True)

    rows = [["Weights", "Samples", "RMSE", "NMSE", "SSIM", "PSNR dB", "In 90%"]]
    for labels, parts in sorted(totals.items(), key=lambda item: item[0][0]):
        cities = scores.join(parts)
        value, spans = scores.summarize(cities), {"radiounet_rmse": intervals(cities)["radiounet_rmse"]}
        rows.append([*labels, *(tables.cell(value[name], spans.get(name), form) for name, form in FORMATS.items())])
    print(tables.layout(rows, [f"{(fold >= 0).sum()} maps of {len(cities['maps'])} cities"], "markdown"), flush=True)
    print("trained on all maps:", fine_tuned("all", np.ones(len(maps), bool)))


if __name__ == "__main__":
    main()
