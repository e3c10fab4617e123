"""How often `--against` finds a change that is not there, and one that is.

    python -m benchmarks.survey_change duke/survey.csv campaigns/{flat,powder,mall-*}/survey.csv.gz

Each survey is split in two at random: by `fixes`, or by `stretches` of 50 fixes in the order of the log, which leaves
the halves farther apart. Then the second half's readings east of the median are raised. Figures are the share of the
area that is called changed: of all of it with nothing raised (the mean, and the `worst` draw), and of the raised part.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import rme_jax
from rme_jax.survey.change import compare
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.read.earlier import Earlier

RAISED_DB = (0, 6, 10, 15)


def mapped(rows: pd.DataFrame) -> Coverage:
    """With `at` and no `out`, only what is asked for is made."""
    with tempfile.TemporaryDirectory() as scratch:
        rows.to_csv(survey := Path(scratch, "survey.csv"), index=False)
        rows[:1].filter(["x", "y", "longitude", "latitude"]).to_csv(at := Path(scratch, "at.csv"), index=False)
        return rme_jax.predict_survey(survey, at=at).coverage


def as_earlier(coverage: Coverage) -> Earlier:
    """What its folder would hold. Writing one would fit every access point."""
    log = coverage.log
    offsets = dict(zip(log.devices, coverage.offsets.db.tolist(), strict=True))
    return Earlier("", {}, log.signals, coverage.map, coverage.measured, log.plane, coverage.fit.fading_db, offsets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("surveys", type=Path, nargs="+", help="with x, y and dbm, or longitude, latitude and rsrp")
    parser.add_argument("--draws", type=int, default=3)
    flags, found = parser.parse_args(), []
    for path in flags.surveys:
        rows = pd.read_csv(path)
        east, north, level = ("x", "y", "dbm") if "x" in rows else ("longitude", "latitude", "rsrp")
        fix, middle = pd.factorize(rows[east] + 1j * rows[north])[0], rows[east].median()
        for split, group in {"fixes": fix, "stretches": fix // 50}.items():
            for draw in range(flags.draws):
                first = (np.random.default_rng([draw, 2]).permutation(group.max() + 1) % 2 == 0)[group]
                earlier = as_earlier(mapped(rows[first]))
                for db in RAISED_DB:
                    after = mapped(rows.assign(**{level: rows[level] + db * (rows[east] > middle)})[~first])
                    (change,), _ = compare([after], [earlier])
                    both = change.before.surveyed
                    raised = after.as_given(after.map.grid.positions(np.argwhere(both)))[:, 0] > middle
                    share = np.mean(change.verdict[both][raised] > 0 if db else change.verdict[both] != 0)
                    found.append((path.parent.name.split("-")[0], split, db, share))
    shares = pd.DataFrame(found, columns=["survey", "split", "raised_db", "share"])
    shares = shares.groupby(["survey", "split", "raised_db"]).share
    print(shares.mean().unstack().assign(worst=shares.max().unstack()[0]).round(3))


if __name__ == "__main__":
    main()
