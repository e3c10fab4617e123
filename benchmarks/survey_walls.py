"""Whether walls would help the estimator indoors, on the campaigns that have a walls.csv (polylines: wall, x, y).

    python -m benchmarks.survey_walls campaigns/

The walls are the true ones, which is more than a plan's image gives. The tasks are those of `survey_accuracy`, and
errors are over the error without walls. Three ways are tried:

    fixed    each wall between the estimated mast and a place takes 3 dB (the multi-wall model)
    fitted   what a wall takes is fitted for each transmitter, from a prior of 1 dB give or take about 2
    kernel   shadowing is less alike at places that have walls between them
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import shapely

from benchmarks.survey_accuracy import about, mapped, tasks
from rme_jax.survey.fit.field import Shadowing

WAYS = ("none", "fixed", "fitted", "kernel")
MOST = 4  # walls; the signal goes round more


def counter(folder: Path) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The number of walls from one position to each of some others. The two faces of a wall count once."""
    lines = [part[["x", "y"]].to_numpy() for _, part in pd.read_csv(folder / "walls.csv").groupby("wall")]
    segments = np.concatenate([np.stack([line[:-1], line[1:]], axis=1) for line in lines])
    tree, thickness_m = shapely.STRtree(shapely.linestrings(segments)), max(0.3, about(folder)["square_m"] / 4)

    def count(source: np.ndarray, xy: np.ndarray) -> np.ndarray:
        rays = shapely.linestrings(np.stack([np.broadcast_to(source, xy.shape), xy], axis=1))
        ray, wall = tree.query(rays, "intersects")
        along, side = (xy[ray] - source) @ [1, 1j], (segments[wall, 1] - segments[wall, 0]) @ [1, 1j]
        start = (segments[wall, 0] - source) @ [1, 1j]
        distance_m = np.abs(along) * (start.conj() * side).imag / ((along.conj() * side).imag + 1e-12)
        order = np.lexsort([distance_m, ray])
        fresh = (np.diff(ray[order], prepend=-1) != 0) | (np.diff(distance_m[order], prepend=0) > thickness_m)
        return np.minimum(np.bincount(ray[order][fresh], minlength=len(xy)), MOST)

    return count


def with_walls(way: str, count: Callable, anchors: np.ndarray) -> Callable:
    plain = Shadowing.__call__

    def shadowing(self: Shadowing, xy: np.ndarray) -> tuple:
        points, trend, deviations = plain(self, xy)
        if way == "kernel":  # the counts from a few fixed places differ across a wall
            seen = np.column_stack([count(anchor, xy) for anchor in anchors]) / (4 * len(anchors)) ** 0.5
            points = points._replace(spaces=(points.spaces[0], np.column_stack([points.spaces[1], seen])))
        elif way != "none":
            walls = count(self.law.position, xy)
            trend = trend - walls * (3.0 if way == "fixed" else 1.0)
            if way == "fitted":
                points = points._replace(covariates=np.column_stack([points.covariates, walls / 2]))
        return points, trend, deviations

    return shadowing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("campaigns", type=Path)
    parser.add_argument("--draws", type=int, default=18, help="for each campaign, shared among its floors")
    flags, rows = parser.parse_args(), []
    folders = sorted(path.parent for path in flags.campaigns.glob("*/walls.csv"))
    campaigns = [folder.name.split("-")[0] for folder in folders]
    for folder, campaign in zip(folders, campaigns, strict=True):
        count = counter(folder)
        for task in tasks(folder, -(-flags.draws // campaigns.count(campaign))):
            given, asked = task.split(task.count)
            anchors = given[["x", "y"]].sample(6, random_state=0).to_numpy()
            for way in WAYS:
                with mock.patch.object(Shadowing, "__call__", with_walls(way, count, anchors)):
                    db = mapped(folder, given, asked).points.predicted_db.to_numpy()
                rows.append((campaign, task.protocol, way, ((db - asked.dbm) ** 2).mean()))
    table = pd.DataFrame(rows, columns=["campaign", "given", "way", "error"])
    table = table.groupby(["campaign", "given", "way"], sort=False).error.mean().unstack() ** 0.5
    print(table.div(table.none, axis=0).drop(columns="none").round(3))


if __name__ == "__main__":
    main()
