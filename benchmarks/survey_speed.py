"""Time and memory of the `rme predict` command, from its start to the last file.

    python -m benchmarks.survey_speed duke/                   # a folder with survey.csv, and perhaps buildings.geojson
    python -m benchmarks.survey_speed --rows=1000000          # a made-up survey of 5 km by 5 km
    python -m benchmarks.survey_speed --rows=1000000 --radio_cells=12

The cold run has an empty cache of compiled code, and the warm one finds what that left. `seam` checks the joins between
the boxes of the Gaussian process. A step there would raise the mean absolute second difference across one row or column
above that across its neighbours, and `seam` is the largest such excess in dB.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from scipy import ndimage

from rme_jax.survey.grid import Grid
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.simulated import PLANE, write_footprints

GRID = Grid(497_000.0, 5_605_000.0, 4.0, (1250, 1250))


def make_up(folder: Path, rows: int, radio_cells: int) -> None:
    """Readings all over a town's open ground, which is harder than along roads: nearly every row is a new place."""
    rng = np.random.default_rng(0)
    building = np.zeros(GRID.shape, bool)
    for row, column, height, width in rng.integers([0, 0, 3, 3], [1250, 1250, 12, 12], (8000, 4)):
        building[row : row + height, column : column + width] = True
    write_footprints(folder / "buildings.geojson", building, GRID)
    cells = rng.choice(np.argwhere(~building), rows)
    xy, masts = GRID.positions(cells + rng.uniform(-0.5, 0.5, cells.shape)), rng.uniform(200, 1050, (radio_cells, 2))
    db, server = np.full(rows, -np.inf), np.zeros(rows, int)
    for number, mast in enumerate(GRID.positions(masts)):
        shadowing = ndimage.gaussian_filter(rng.standard_normal(GRID.shape), 12)
        level = -15 - 30 * np.log10(30 + np.hypot(*(xy - mast).T)) + 5 * shadowing[tuple(cells.T)] / shadowing.std()
        server[level > db], db = number, np.maximum(db, level)
    longitude, latitude = convert(xy, PLANE, WGS84).round(7).T
    rsrp = np.round(db + rng.normal(0, 3, rows)).astype(int)
    survey = pd.DataFrame({"pci": server, "latitude": latitude, "longitude": longitude, "rsrp": rsrp})
    survey.to_csv(folder / "survey.csv", index=False)


def seam(path: Path) -> float:
    with rasterio.open(path) as raster:
        db = raster.read(1, masked=True)
    excess = []
    for lines in (db, db.T):
        bend = np.ma.abs(np.ma.diff(lines, 2, axis=0))
        bend = bend.mean(axis=1)[bend.count(axis=1) > bend.count(axis=1).max() / 2].filled()
        excess.extend(bend - ndimage.median_filter(bend, 9, mode="nearest"))
    return max(excess)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--radio_cells", type=int, default=1)
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--runs", nargs="+", default=["cold", "warm"], choices=["cold", "warm"])
    parser.add_argument("--out", type=Path, help="keep the results in this folder")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        folder, out = flags.folder or scratch, flags.out or scratch / "out"
        if not flags.folder:
            make_up(folder, flags.rows, flags.radio_cells)
        command = [sys.executable, "-c", "from rme_jax.cli.main import main; main()", "predict"]
        command += [*folder.glob("survey.csv*"), f"--out={out}", f"--model={flags.model}"]
        command += [f"--buildings={path}" for path in folder.glob("buildings.geojson")]
        cache = {"RME_CACHE": str(scratch / "cache")} if "cold" in flags.runs else {}
        for number, run in enumerate(flags.runs):
            start = time.perf_counter()
            process = subprocess.Popen(command + ["--overwrite"] * bool(number), env=os.environ | cache)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            if process.returncode:
                sys.exit(process.returncode)
            cost = f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {usage.ru_maxrss / 1e6:.2f} GB"
            seams = "" if flags.folder else f", seam {seam(out / 'signal.tif'):.2f} dB"  # real walls are seams too
            print(f"{run}: {cost}{seams}", flush=True)


if __name__ == "__main__":
    main()
