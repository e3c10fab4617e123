"""Are the suggested places worth more than random ones? On complete maps, such as RadioMapSeer's.

    python -m benchmarks.survey_suggestions datasets/radiomapseer_dpm_64 --split=train

Both arms start from the same 20 random readings. One adds 20 more at random, the other the 20 places that `rme predict`
suggests, all at once. Each arm's 40 readings then go through `rme predict` and are scored on all outdoor cells.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from tqdm import tqdm

import rme_jax
from rme_jax import runtime
from rme_jax.data.sources import open_maps
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Grid

COUNT = 20


def compare(db: np.ndarray, building: np.ndarray, cell_m: float, model: object, seed: list[int]) -> np.ndarray:
    """The errors of the random arm and of the suggested one."""
    grid, free = Grid(0.0, len(db) * cell_m, cell_m, db.shape), ~building & np.isfinite(db)
    outdoors = grid.centres()[free]
    drawn = np.random.default_rng(seed).permutation(outdoors)[: 2 * COUNT]
    with tempfile.TemporaryDirectory() as folder:
        survey, mask = Path(folder, "survey.csv"), Path(folder, "mask.png")
        Image.fromarray(~free).save(mask)

        def measure(xy: np.ndarray, suggest: int = 0) -> Coverage:
            pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "db": db[grid.cells(xy)]}).to_csv(survey, index=False)
            return rme_jax.predict_survey(survey, mask, model=model, pixel_m=cell_m, suggest=suggest).coverage

        guided = np.vstack([drawn[:COUNT], measure(drawn[:COUNT], COUNT).next_xy])
        return np.stack([measure(xy).fit.best(outdoors).db - db[free] for xy in (drawn, guided)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("maps", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--model", default="pretrained")
    parser.add_argument("--draws", type=int, default=4, help="for each map")
    flags = parser.parse_args()
    runtime.keep_compiled_code()
    model = flags.model if flags.model == "kriging" else rme_jax.load(flags.model)
    source = open_maps(flags.maps, flags.split)
    maps = source.read(np.arange(len(source)))
    trials = [(index, draw) for index in range(len(maps)) for draw in range(flags.draws)]
    errors = [
        compare(maps.db[index], maps.building[index], float(maps.cell_m[index]), model, [index, draw])
        for index, draw in tqdm(trials, disable=None, leave=False)
    ]
    random, guided = np.sqrt(np.mean(np.hstack(errors) ** 2, axis=1))
    wins = np.mean([np.diff(np.mean(trial**2, axis=1)) < 0 for trial in errors])
    print(f"{len(maps)} maps, {flags.draws} draws each, {flags.model}")
    print(f"{2 * COUNT} random: {random:.2f} dB; {COUNT} random and {COUNT} suggested: {guided:.2f} dB")
    print(f"{1 - guided / random:.1%} lower, and better in {wins:.0%} of the trials")


if __name__ == "__main__":
    main()
