"""How often `--against` finds a change that is not there, and one that is.

    python -m benchmarks.survey_change duke/survey.csv campaigns/{flat,powder,mall-F1}/survey.csv.gz

Each survey is split in two at random: by fixes, or by `stretches` of 50 fixes in the order of the log, which leaves the
halves farther apart. Then the second half's readings east of the median are raised. Figures are shares of the area
that is called changed: of all of it with nothing raised, and of the raised part otherwise. `spill` is that of the other
part, at the highest raise.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import rme_jax

RAISED_DB = (0, 6, 10, 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "surveys", type=Path, nargs="+", help="tables with x, y and dbm, or longitude, latitude and rsrp"
    )
    parser.add_argument("--draws", type=int, default=2)
    flags, found = parser.parse_args(), []
    for path in flags.surveys:
        rows = pd.read_csv(path)
        east, north, level = ("x", "y", "dbm") if "x" in rows else ("longitude", "latitude", "rsrp")
        fix, raised = pd.factorize(rows[east] + 1j * rows[north])[0], rows[east] > rows[east].median()
        for split, group in {"fixes": fix, "stretches": fix // 50}.items():
            for draw in range(flags.draws):
                first = (np.random.default_rng(draw).permutation(group.max() + 1) % 2 == 0)[group]
                with tempfile.TemporaryDirectory() as scratch:
                    survey, at, earlier = (Path(scratch, name) for name in ("survey.csv", "at.csv", "earlier"))
                    rows[first].to_csv(survey, index=False)
                    rows[[east, north]][:1].to_csv(at, index=False)  # with `at`, only what is asked for is made
                    rme_jax.predict_survey(survey, out=earlier, max_maps=0, suggest=0)
                    for db in RAISED_DB:
                        rows.assign(**{level: rows[level] + db * raised})[~first].to_csv(survey, index=False)
                        result = rme_jax.predict_survey(survey, at=at, against=earlier)
                        change = result.changes[0]
                        cells = np.argwhere(change.before.surveyed)
                        inside = (
                            result.coverage.as_given(change.before.grid.positions(cells))[:, 0] > rows[east].median()
                        )
                        verdict = change.verdict[change.before.surveyed]
                        found.append(
                            (path.parent.name, split, db, np.mean(verdict[inside] > 0 if db else verdict != 0))
                        )
                    found.append((path.parent.name, split, "spill", np.mean(verdict[~inside] != 0)))
    table = pd.DataFrame(found, columns=["survey", "split", "raised_db", "share"])
    print(table.groupby(["survey", "split", "raised_db"], sort=False).share.mean().unstack(sort=False).round(3))
    print(f"the most with nothing raised: {table.share[table.raised_db == 0].max():.3f}")


if __name__ == "__main__":
    main()
