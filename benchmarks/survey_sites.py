"""What `--sites` gains on the campaigns that have a sites.csv, and what a wrong list costs.

    python -m benchmarks.survey_sites campaigns/

The tasks are those of `survey_accuracy`. Errors are over the error with no list. A `moved` list has every site shifted
in a random direction by the survey's radius. `flagged` is the share of sites that are said to stand elsewhere.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.survey_accuracy import mapped, tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("campaigns", type=Path)
    parser.add_argument("--draws", type=int, default=18)
    flags, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for path in sorted(flags.campaigns.glob("*/sites.csv")):
        for task in tasks(path.parent, flags.draws):
            given, asked = task.split(task.count)
            sites, radius_m = pd.read_csv(path), np.sqrt(task.levels[["x", "y"]].var().sum())
            shift = radius_m * np.exp(2j * np.pi * rng.random(len(sites)))
            with tempfile.TemporaryDirectory() as scratch:
                sites.assign(x=sites.x + shift.real, y=sites.y + shift.imag).to_csv(moved := Path(scratch, "sites.csv"))
                for name, listed in {"none": None, "true": path, "moved": moved}.items():
                    result = mapped(task.folder, given, asked, sites=listed)
                    squared = ((result.points.predicted_db.to_numpy() - asked.dbm) ** 2).mean()
                    flagged = np.mean([site.misplaced for site in result.coverage.fit.sites])
                    rows.append((path.parent.name, task.protocol, name, squared, flagged))
    table = pd.DataFrame(rows, columns=["campaign", "given", "list", "error", "flagged"])
    table = table.groupby(["campaign", "given", "list"], sort=False).mean().unstack()
    table["error"] = table.error.div(table.error.none, axis=0) ** 0.5
    print(table.drop(columns="none", level="list").round(3))


if __name__ == "__main__":
    main()
