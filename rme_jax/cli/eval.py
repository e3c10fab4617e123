"""`rme eval`: its flags, the default maps and samples, and printing."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path
from typing import Any

from rme_jax import runtime
from rme_jax.errors import InputError
from rme_jax.files import atomic_write

_SAMPLING_FLAGS = ("min_samples", "max_samples", "min_share", "max_share")
_TOLD_FLAGS = ("known_transmitter", "known_power", "power_db", "fine_building")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        action="extend",
        nargs="+",
        help="a run's folder, a weights file, pretrained (default), radiomapseer, nearest, linear, cubic, kriging or "
        "propagation; repeat it to compare several",
    )
    parser.add_argument("--data", help="a maps file, dataset or folder of pickles (default: the run's validation maps)")
    parser.add_argument("--split", help="of a dataset (default: test, or the only one that has maps)")
    parser.add_argument("--batch_size", type=int, default=64, help="maps read at a time; it changes no score")
    parser.add_argument(
        "--all_cells", action="store_true", help="score inside buildings too, for models that learned them"
    )
    parser.add_argument("--known_transmitter", action="store_true", help="tell the models where the transmitter is")
    parser.add_argument("--known_power", action="store_true", help="tell them its power, which the maps record")
    parser.add_argument("--power_db", type=float, help="or this one: the level at a path loss of 0 dB (0 for gains)")
    parser.add_argument("--fine_building", action="store_true", help="give them the maps' finer building mask")
    parser.add_argument("--metrics", choices=["db", "radiounet"], default="db", help="radiounet adds its four scores")
    parser.add_argument("--table", choices=["text", "markdown", "latex"], default="text", help="how to print it")
    parser.add_argument("--save", type=Path, help="write every prediction and each map's scores to this .npz")
    parser.add_argument("--json", type=Path, help="write the scores to this file")
    parser.add_argument("--plots", help="folder for pictures, or '' for none (default: eval/ in the run, or runs/eval)")
    samples = parser.add_argument_group("samples for complete maps (default: as the first run trained, or 42 to 82)")
    samples.add_argument("--min_samples", type=int, metavar="N")
    samples.add_argument("--max_samples", type=int, metavar="N")
    samples.add_argument("--min_share", type=float, metavar="SHARE", help="of the free cells, such as 0.01")
    samples.add_argument("--max_share", type=float, metavar="SHARE")
    samples.add_argument("--resample", action="store_true", help="also for pre-sampled maps; the flags above imply it")
    samples.add_argument("--seed", type=int, default=0)
    samples.add_argument("--seeds", type=int, metavar="N", help="pool N draws, and give intervals over cities")


def run(flags: argparse.Namespace) -> None:
    if flags.seed < 0:
        raise InputError(f"--seed must be at least 0, not {flags.seed}")
    inputs = [Path(name).expanduser().resolve() for name in (flags.data, *(flags.model or ())) if name]
    for flag, path in (("--json", flags.json), ("--save", flags.save)):
        if path and path.is_dir():
            raise InputError(f"{flag} must name a file, and {path} is a folder")
        if path and path.resolve() in inputs:
            raise InputError(f"{flag} would replace {path}, which this command reads or writes: choose another name")
        inputs += [path.resolve()] if path else []
    runtime.keep_compiled_code()

    from rme_jax.config import checked
    from rme_jax.data.sampling import Resampled, Sampling
    from rme_jax.evaluation import evaluate, format_table
    from rme_jax.inference.estimator import load
    from rme_jax.storage.shipped import shipped_name

    models = [load(name) for name in dict.fromkeys(flags.model or ["pretrained"])]
    own = [model.trained for model in models if model.trained and not shipped_name(model.name)]
    config = checked(own[0].config) if own else None
    if not flags.data:
        if flags.split or not own or not (own[0].step or own[0].config.get("init_from")):
            raise InputError("--data is needed: `rme simulate` writes maps to try")
        splits = [{**each.config.get("data", {}), "device_gb": None, "val_maps": None} for each in own]
        if any(split != splits[0] for split in splits):
            raise InputError("--data is needed: the runs had other data, so one may have trained on another's test")
    given = {name: getattr(flags, name) for name in _SAMPLING_FLAGS if getattr(flags, name) is not None}
    maps, origin = _maps(flags, models, own)
    if given.get("max_samples") == 0:
        given.setdefault("min_samples", 0)
    if given or flags.resample:
        maps = Resampled(maps)
    sampling = Sampling(**given) if given or config is None else Sampling.of(config.train)
    if not given and sampling.may_be_empty and sampling.max_samples and not _can_do_without_samples(flags, models):
        sampling = dataclasses.replace(sampling, min_samples=1)
    seeds = f"seeds {flags.seed} to {flags.seed + flags.seeds - 1}" if (flags.seeds or 1) > 1 else f"seed {flags.seed}"
    samples, told = _describe_samples(maps, sampling, seeds), {name: getattr(flags, name) for name in _TOLD_FLAGS}
    options = {name: getattr(flags, name) for name in ("seed", "seeds", "batch_size", "all_cells", "metrics", "save")}
    results = evaluate(models, maps, sampling=sampling, **options, **told)
    cells = "all cells" if flags.all_cells else "free cells"
    print(
        f"{len(maps)} maps of {origin}, {samples}, scored{' in dB' * (flags.metrics != 'db')} on {cells}",
        file=sys.stdout if flags.table == "text" else sys.stderr,
    )
    print(format_table(results, flags.table), flush=True)
    if flags.seeds and not results[0].intervals:
        print("there are no intervals: they need the maps of two cities or more", file=sys.stderr)
    if flags.json:
        rows = [result.to_json() for result in results]
        setting = {"data": origin, "samples": samples, "cells": cells, **told}
        with atomic_write(flags.json) as draft:
            draft.write_text(json.dumps({"format_version": 1, **setting, **rows[0], "models": rows}, indent=2) + "\n")
    if flags.plots != "":
        home = next((model.workdir for model in models if model.workdir), Path("runs"))
        try:
            _draw(Path(flags.plots or home / "eval"), models, results, flags.table == "text")
        except OSError as error:
            if flags.plots:
                raise
            print(f"no pictures were drawn ({error}): choose a folder with --plots", file=sys.stderr)


def _can_do_without_samples(flags: argparse.Namespace, models: list[Any]) -> bool:
    """Whether the models are told the transmitter and, if any of them reads it, the power."""
    power = flags.known_power or flags.power_db is not None
    return flags.known_transmitter and (power or not any("power_db" in model.reads for model in models))


def _maps(flags: argparse.Namespace, models: list[Any], own: list[Any]) -> tuple[Any, str]:
    """The maps and what to call them. `own` are the trained models that did not ship with the package."""
    if flags.data:
        from rme_jax.evaluation.comparison import open_for

        maps = open_for(models, flags.data, flags.split, flags.fine_building)
        return maps, flags.data + (f" ({flags.split})" if flags.split else "")

    from rme_jax.config import checked
    from rme_jax.training.datasets import validation_maps

    # Each is checked: a file may have changed between two runs.
    found = [validation_maps(checked(each.config), each.data.get("validation")) for each in own]
    maps = dataclasses.replace(found[0][0], layers={name: x for part, _ in found for name, x in part.layers.items()})
    sure = all(same for _, same in found)
    return maps, "the run's validation set" if sure else "the run's held-out cities (not confirmed by a fingerprint)"


def _describe_samples(maps: Any, sampling: Any, seeds: str) -> str:
    import numpy as np

    from rme_jax.data.sampling import HIDDEN_SHARE, is_sparse

    first = maps.read(np.arange(1))
    if first.sampled is None:
        return f"{sampling} samples each ({seeds})" if sampling.max_samples or sampling.max_share else "no samples"
    sparse = is_sparse(first.db, first.sampled, first.building).all()
    return f"{HIDDEN_SHARE:.0%} of their samples hidden to score on ({seeds})" if sparse else "their own samples"


def _draw(folder: Path, models: list[Any], results: list[Any], plain: bool) -> None:
    from rme_jax.evaluation import plots
    from rme_jax.storage.metrics import read_metrics

    paths = []
    for number, result in enumerate(results, 1):
        label = re.sub(r"[^\w.-]+", "_", Path(result.model).resolve().name)[:80]
        paths.append(folder / ("panels.png" if len(results) == 1 else f"panels-{number}-{label}.png"))
        plots.draw_panels(paths[-1], result.example_maps, result.example_output, result.model)
    if runs := {model.name: rows for model in models if model.workdir and (rows := read_metrics(model.workdir))}:
        paths.append(folder / "curves.png")
        plots.draw_curves(paths[-1], runs)
    print("pictures:", *paths, sep="\n  ", file=sys.stdout if plain else sys.stderr)
