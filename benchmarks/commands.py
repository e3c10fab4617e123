"""Time the commands and the Python interface on made-up inputs, at a usual size and at ten times that.

    python -m benchmarks.commands
    python -m benchmarks.commands --only eval locate --seed=1

`cold` is a process with an empty cache, `warm` the next process, and `again` the same call once more in that process.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

SCALES = (1, 10)
Work = Callable[[int], object]  # takes the number of the run, so that no run finds another's results


def command(line: str) -> Callable[[int], Work]:
    """`{n}0` is 10 at the usual size, and 100 at the larger."""
    from rme_jax.cli.main import main

    return lambda n: lambda run: main(shlex.split(line.format(n=n, run=f"{run}{n}")))


def side_of(n: int) -> int:
    return round(64 * n**0.5)


def python(gradient: bool) -> Callable[[int], Work]:
    def prepare(n: int) -> Work:
        import jax

        import rme_jax
        from rme_jax import runtime
        from rme_jax.scene import Observation

        runtime.keep_compiled_code()
        model, maps = rme_jax.load(), np.load(f"one{n}.npz")
        db, building = maps["db"][0], maps["building"][0]
        sampled = np.isfinite(db) & (np.random.default_rng(0).random(db.shape) < 0.02)
        if not gradient:
            return lambda run: model.predict(db, sampled, building, power_db=maps["power_db"][0])
        observation = model.observe(db, sampled, building)

        def mean_level(value: jax.Array, given: Observation) -> jax.Array:
            return model.apply(given._replace(samples=given.samples._replace(value=value))).final.mean()

        influence = jax.jit(jax.grad(mean_level))
        return lambda run: influence(observation.samples.value, observation).block_until_ready()

    return prepare


_TRAIN = "--config.train.steps={n}0 --config.train.batch_size=16 --config.data.path=maps{n}.npz --workdir=run{run}"
_DRIVE = "predict drive{n}/survey.csv --buildings=drive{n}/buildings.geojson --out=map{run}"
CASES = {
    "simulate": command("simulate --scenario=broad --fine_building --maps={n}00 --seed={run} --out={run}.npz"),
    "train": command(f"train --config=propagation_unet {_TRAIN}"),
    "ablate": command(f"ablate --rows=linear,unet --seeds=2 {_TRAIN}"),
    "eval": command("eval --model pretrained kriging --data=maps{n}.npz --seeds=2 --save={run}.npz --plots=plots{run}"),
    "radiounet": command(
        "eval --model=radiomapseer --data=walls{n}.npz --known_transmitter --power_db=0 --max_samples=0 "
        "--metrics=radiounet --plots="
    ),
    "model.predict": python(gradient=False),
    "gradient": python(gradient=True),
    "predict": command(_DRIVE + " --sites=drive{n}/sites.csv"),
    "against": command(_DRIVE + " --against=before{n}"),
    "sparse": command("predict sparse{n}.csv --buildings=sparse{n}.png --pixel_m=4 --out=map{run}"),
    "plan": command("predict office{n}.csv --plan=office{n}.png --pixel_m=0.05 --out=map{run}"),
    "locate": command("locate office{n}.csv --scans=office{n}.csv --out={run}.csv"),
}


def make_office(n: int, rng: np.random.Generator) -> None:
    """Rooms of 5 m, with 12 access points and 200 scans to each 900 square metres."""
    import pandas as pd
    from PIL import Image

    side_m = 5 * round(6 * n**0.5)
    wall = np.arange(20 * side_m + 5) % 100 < 5
    Image.fromarray(~(wall | wall[:, None])).save(f"office{n}.png")
    xy, points = (rng.uniform(0.5, side_m - 0.5, (count * n, 2)) for count in (200, 12))
    walls = np.abs(xy[:, None] // 5 - points // 5).sum(-1)
    db = -35 - 20 * np.log10(1 + np.linalg.norm(xy[:, None] - points, axis=-1)) - rng.normal(4 * walls, 3)
    scan, point = np.nonzero(db > -90)
    bssid = [f"02:00:00:00:{number:02x}:01" for number in point]
    columns = {"scan": scan, "x": xy[scan, 0], "y": xy[scan, 1], "bssid": bssid, "rssi": db[scan, point].round()}
    pd.DataFrame(columns).round(2).to_csv(f"office{n}.csv", index=False)


def make_sparse(n: int, rng: np.random.Generator) -> None:
    """So few readings, at such exact places, that the pretrained network joins in."""
    import pandas as pd
    from PIL import Image

    db, building = (np.load(f"one{n}.npz")[name][0] for name in ("db", "building"))
    Image.fromarray(building).save(f"sparse{n}.png")
    row, column = rng.permutation(np.argwhere(np.isfinite(db)))[: 50 * n].T
    readings = {"x": 4 * column + 2, "y": 4 * (len(db) - row) - 2, "db": db[row, column]}
    pd.DataFrame(readings).to_csv(f"sparse{n}.csv", index=False)


def make_inputs(n: int, seed: int) -> None:
    from rme_jax.data.simulator import Simulation, simulate
    from rme_jax.survey.simulated import write_drive_test

    for flags in (
        f"--scenario=dpm --maps={32 * n} --out=maps{n}.npz",
        f"--scenario=dpm --maps=1 --size={side_of(n)} --out=one{n}.npz",
        f"--scenario=walls --maps={8 * n} --size=256 --cell_m=1 --out=walls{n}.npz",
    ):
        command(f"simulate --seed={seed} {flags}")(n)(0)
    town = simulate(Simulation(6, 2 * side_of(n), 2 * side_of(n), seed=seed))
    write_drive_test(Path(f"drive{n}"), town, seed + 1)
    command(_DRIVE.replace("map{run}", "before{n}"))(n)(0)
    write_drive_test(Path(f"drive{n}"), town, seed)
    make_office(n, np.random.default_rng(seed))
    make_sparse(n, np.random.default_rng(seed))


def child(name: str, n: int, first: int, count: int) -> None:
    """Do the work `count` times, and write down how long the repeat took."""
    work = CASES[name](n)
    for run in range(first, first + count):
        began = time.perf_counter()
        work(run)
    Path("again").write_text(str((time.perf_counter() - began) * (count > 1)))


def timed(call: str, folder: Path, cache: str) -> tuple[float, float]:
    """Seconds and peak GB of a process that makes this call."""
    environment = os.environ | {"RME_CACHE": str(folder / cache), "PYTHONPATH": str(Path(__file__).parents[1])}
    line, began = [sys.executable, "-c", f"from benchmarks.commands import *; {call}"], time.perf_counter()
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(line, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return time.perf_counter() - began, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seed", type=int, default=900)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        timed("; ".join(f"make_inputs({n}, {flags.seed})" for n in SCALES), folder, "inputs")
        print("| Case | Size | Cold s | Warm s | Again s | Peak GB |\n|---|--:|--:|--:|--:|--:|")
        for number, name in enumerate(flags.only, 1):
            for n in SCALES:
                cold, peak = timed(f"child({name!r}, {n}, {10 * number}, 1)", folder, f"cache{number}-{n}")
                both, _ = timed(f"child({name!r}, {n}, {10 * number + 1}, 2)", folder, f"cache{number}-{n}")
                again = float((folder / "again").read_text())
                print(f"| `{name}` | {n} | {cold:.1f} | {both - again:.1f} | {again:.2f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
