"""`predict_survey` beside PyKrige on real campaigns: folders with survey.csv.gz (x, y, cell, dbm) and about.json.

    python -m benchmarks.survey_accuracy campaigns/
    python -m benchmarks.survey_accuracy campaigns/ --holes
    python -m benchmarks.survey_accuracy campaigns/ --cross_validate

Readings are averaged in the campaign's squares. A task takes six of its well-covered transmitters, gives their levels
in 32 or 128 random squares, or in up to 512 outside a hidden third of its blocks, and asks for 300 other squares.
Folders whose names agree up to a hyphen are the floors of one campaign.

`--holes` gives only each square's strongest level (`serving`), or that with the weakest quarter left blank (`deaf`). A
hole lies 3 dB or more below that quartile. `--cross_validate` draws priors from wide ranges, chooses among them on
the other campaigns, and scores the one that was left out.
"""

import argparse
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from pykrige.ok import OrdinaryKriging

from rme_jax.survey import predict
from rme_jax.survey.fit.priors import Priors
from rme_jax.units import Z90

MORE = (1, 1.5, 2, 3, 4)  # kriging is also given so many times the squares; `kriging needs` stops at the last
RANGES = {
    "exponent": (2, 4),
    "exponent_std": (0.3, 1.5),
    "sector_db": (2, 8),
    "reach": (0.3, 2),
    "height": (0.03, 0.3),
    "residual_db": (3, 8),
    "range": (0.1, 1),
    "fading": (0.1, 1),
    "bearing": (0.25, 1),
    "bend": (0.1, 1),
}


class Task(NamedTuple):
    folder: Path
    protocol: str
    levels: pd.DataFrame  # x, y, cell, dbm, square
    known: np.ndarray  # squares that may be given, in random order
    asked: np.ndarray

    def split(self, count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
        given = self.levels[self.levels.square.isin(self.known[:count])]
        given = given[given.groupby("cell").dbm.transform("size") >= 6]
        return given, self.levels[self.levels.square.isin(self.asked) & self.levels.cell.isin(given.cell)]

    @property
    def count(self) -> int:
        return 512 if self.protocol == "blocks" else int(self.protocol)


def about(folder: Path) -> dict:
    return json.loads((folder / "about.json").read_text())


def draws(folder: Path, count: int) -> Iterator[tuple[pd.DataFrame, np.random.Generator]]:
    """Six transmitters' mean levels in squares. Those that are rare, or hardly change, have no map."""
    rows, side_m = pd.read_csv(folder / "survey.csv.gz"), about(folder)["square_m"]
    rows["square"] = pd.factorize(rows.x // side_m + 1j * (rows.y // side_m))[0]
    rows[["x", "y"]] = rows.groupby("square")[["x", "y"]].transform("mean")
    levels = rows.groupby(["cell", "square"], as_index=False)[["x", "y", "dbm"]].mean()
    by_cell = levels.groupby("cell").dbm
    usable = by_cell.size().index[(by_cell.size() >= min(rows.square.max() / 4, 250)) & (by_cell.std() >= 3)]
    for draw in range(count):
        rng = np.random.default_rng([draw, *folder.name.encode()])
        yield levels[levels.cell.isin(rng.permutation(usable)[:6])], rng


def tasks(folder: Path, count: int) -> Iterator[Task]:
    for levels, rng in draws(folder, count):
        places = levels.drop_duplicates("square").sample(frac=1, random_state=rng)
        squares, asked = places.square.to_numpy(), min(300, len(places) // 3)
        for protocol in ("32", "128"):
            yield Task(folder, protocol, levels, squares[asked:], squares[:asked])
        block = pd.factorize(places.x // about(folder)["block_m"] + 1j * (places.y // about(folder)["block_m"]))[0]
        hidden = (rng.permutation(block.max() + 1) % 3 == 0)[block]
        yield Task(folder, "blocks", levels, squares[~hidden], squares[hidden][:300])


def pykrige(given: pd.DataFrame, asked: pd.DataFrame) -> np.ndarray:
    db = pd.Series(np.nan, asked.index)
    for cell, places in asked.groupby("cell"):
        own = given[given.cell == cell]
        fitted = OrdinaryKriging(own.x, own.y, own.dbm, variogram_model="exponential", pseudo_inv=True)
        db[places.index] = fitted.execute("points", places.x, places.y)[0]
    return db.to_numpy()


def mapped(folder: Path, given: pd.DataFrame, asked: pd.DataFrame, **options: Any) -> predict.SurveyResult:
    facts = about(folder)
    buildings = folder / facts["buildings"] if "buildings" in facts else None
    with tempfile.TemporaryDirectory() as scratch:
        survey, at = Path(scratch, "survey.csv"), Path(scratch, "at.csv")
        given[["x", "y", "cell", "dbm"]].to_csv(survey, index=False)
        asked.filter(["x", "y", "cell"]).to_csv(at, index=False)
        return predict.predict_survey(
            survey, buildings, at=at, crs=facts.get("crs"), pixel_m=facts.get("pixel_m"), **options
        )


def score(task: Task) -> dict:
    """Sums over the asked squares, and both times."""
    given, asked = task.split(task.count)
    start = time.perf_counter()
    theirs = pykrige(given, asked)
    between = time.perf_counter()
    points = mapped(task.folder, given, asked).points
    error = points.predicted_db.to_numpy() - asked.dbm
    return {
        "campaign": task.folder.name.split("-")[0],
        "given": task.protocol,
        "count": len(asked),
        "own": (error**2).sum(),
        "inside": (error.abs() <= Z90 * points.std_db.to_numpy()).sum(),
        1: ((theirs - asked.dbm) ** 2).sum(),
        "own_s": time.perf_counter() - between,
        "their_s": between - start,
    }


def accuracy(found: list[Task]) -> None:
    rows = [score(task) for task in found]
    for task, row in zip(found, rows, strict=True):
        asked = task.split(task.count)[1]
        for factor in MORE[1:] if task.protocol == "32" else ():
            row[factor] = ((pykrige(task.split(int(factor * task.count))[0], asked) - asked.dbm) ** 2).sum()
    sums = pd.DataFrame(rows).groupby(["campaign", "given"], sort=False).sum()
    table = pd.DataFrame({"PyKrige": sums[1], "ours": sums.own}).div(sums["count"], axis=0) ** 0.5
    table["ratio"], table["in 90%"] = table.ours / table.PyKrige, sums.inside / sums["count"]
    table["time ratio"] = sums.own_s / sums.their_s
    table["kriging needs"] = [
        32 * np.exp(np.interp(-row.own, -row[list(MORE)].to_numpy(float), np.log(MORE))) if given == "32" else np.nan
        for (_, given), row in sums.iterrows()
    ]
    print(table.round(3), f"ratio {np.exp(np.log(table.ratio).mean()):.3f}", sep="\n")
    print(f"time in all: {sums.own_s.sum() / sums.their_s.sum():.1f} times PyKrige's")


def holes(folders: list[Path], counts: list[int]) -> None:
    rows = []
    for folder, count in zip(folders, counts, strict=True):
        for levels, rng in draws(folder, count):
            best = levels.sort_values("dbm").drop_duplicates("square", keep="last").sample(frac=1, random_state=rng)
            given, asked, line = best[: len(best) // 2][:512], best[len(best) // 2 :][:300], best.dbm.quantile(0.25)
            hole, covered = (asked.dbm <= line - 3).to_numpy(), (asked.dbm >= line + 3).to_numpy()
            deaf = given.assign(**given[["cell", "dbm"]].where(given.dbm >= line))
            for log, table in {"serving": given, "deaf": deaf}.items() if hole.any() else ():
                theirs = pykrige(table.assign(cell=0).fillna(line - 5), asked.assign(cell=0))
                own = mapped(folder, table, asked[["x", "y"]]).points.predicted_db.to_numpy()
                for method, db in {"PyKrige": theirs, "ours": own}.items():
                    found, squared = db < line, (db - asked.dbm) ** 2
                    key = folder.name.split("-")[0], log, method
                    rows.append((*key, found[hole].mean(), found[covered].mean(), squared[covered].mean()))
    table = pd.DataFrame(rows, columns=["campaign", "log", "method", "found", "false", "rmse"])
    table = table.groupby(["campaign", "log", "method"]).mean() ** [1, 1, 0.5]
    print(table.unstack().round(2), table.groupby("method").mean().round(3), sep="\n")


def cross_validate(found: list[Task], candidates: int = 16) -> None:
    rng, log_ratios = np.random.default_rng(0), []
    for _ in range(candidates):
        priors = Priors(**{name: float(np.exp(rng.uniform(*np.log(ends)))) for name, ends in RANGES.items()})
        with mock.patch.object(predict, "Settings", functools.partial(predict.Settings, priors=priors)):
            sums = pd.DataFrame(map(score, found)).groupby(["campaign", "given"]).sum()
        log_ratios.append(np.log(sums.own / sums[1]).groupby("campaign").mean() / 2)
    table = pd.DataFrame(log_ratios)
    held_out = pd.Series({name: table[name].iloc[table.drop(columns=name).mean(axis=1).argmin()] for name in table})
    print(np.exp(held_out).round(3).to_string(), f"ratio {np.exp(held_out.mean()):.3f}", sep="\n")
    print("the worst of the priors drawn:", np.exp(table.mean(axis=1).max()).round(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("campaigns", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--draws", type=int, default=18, help="for each campaign, shared among its floors")
    parser.add_argument("--holes", action="store_true")
    parser.add_argument("--cross_validate", action="store_true")
    flags = parser.parse_args()
    folders = sorted(path for path in flags.campaigns.iterdir() if not flags.only or path.name in flags.only)
    campaigns = pd.Series([folder.name.split("-")[0] for folder in folders])
    counts = [-(-flags.draws // floors) for floors in campaigns.map(campaigns.value_counts())]
    if flags.holes:
        holes(folders, counts)
        return
    found = [task for folder, count in zip(folders, counts, strict=True) for task in tasks(folder, count)]
    (cross_validate if flags.cross_validate else accuracy)(found)


if __name__ == "__main__":
    main()
