"""The table and the validation curves, from whichever rows have finished."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rme_jax.ablation.plan import Plan, write_record
from rme_jax.ablation.rows import GROUPS, Row, all_rows
from rme_jax.evaluation.intervals import CONFIDENCE, intervals
from rme_jax.evaluation.tables import cell, layout
from rme_jax.files import atomic_write

TABLES, RECORD, CURVES = {"markdown": "table.md", "latex": "table.tex"}, "table.json", "curves.png"


def write_table(workdir: Path) -> str:
    """Save the table as Markdown, LaTeX and JSON, draw the curves, and return the Markdown."""
    plan = Plan.load(workdir)
    rows = sorted(all_rows(plan.base), key=lambda row: GROUPS.index(row.group))
    done = {row.name: scores for row in rows if (scores := _pooled(workdir, plan, row))}
    labels = [test["label"] for test in plan.tests]
    entries: list[dict[str, Any]] = [
        {"name": row.name, "group": row.group, "against": row.against, "parameters": done[row.name]["parameters"]}
        | {"change": _change(done[row.name], done.get(row.against)), "curve": done[row.name]["curve"]}
        | {"scores": dict(zip(labels, _tests(done[row.name], done.get(row.against)), strict=True))}
        for row in rows
        if row.name in done
    ]
    missing = [row.name for row in rows if row.name not in done]
    write_record(
        workdir / RECORD, {"budget": plan.budget, "seeds": plan.seeds or 1, "rows": entries, "missing": missing}
    )

    cells = [["Row", "Parameters", *labels, "Change"]]
    notes = [
        f"Each model: {plan.budget}.",
        "RMSE in dB over free cells. Change is the mean over the columns, against the row named before the plus.",
    ]
    if plan.seeds:
        paired = "In brackets is the difference from that row, on the same cities"
        notes.append(f"Runs pooled: {plan.seeds}. ± is the {CONFIDENCE:.0%} interval over cities. {paired}.")
    notes += [f"Not run, or not finished: {', '.join(missing)}."] if missing else []
    for entry in entries:
        change = "" if entry["change"] is None else f"{entry['change']:+.1%}"
        cells.append([entry["name"], f"{entry['parameters']:,}", *map(_rmse, entry["scores"].values()), change])
        notes += [
            f"{entry['name']} on {label}: {test['refused']}."
            for label, test in entry["scores"].items()
            if "refused" in test
        ]
    for style, name in TABLES.items():
        with atomic_write(workdir / name) as draft:
            draft.write_text(layout(cells, notes, style) + "\n", encoding="utf-8")

    # The rows that train on other sample counts also validate on those, so their curves do not compare.
    if curves := {entry["name"]: entry["curve"] for entry in entries if entry["curve"] and entry["group"] != "samples"}:
        from rme_jax.evaluation.plots import draw_curves

        draw_curves(workdir / CURVES, curves)
    return layout(cells, notes, "markdown") + "\n"


def _pooled(workdir: Path, plan: Plan, row: Row) -> dict[str, Any] | None:
    """A row's record once all its runs have finished. With seeds, its RMSE is pooled over them."""
    found = [plan.scores(workdir, run.name) for run in row.runs(plan.seeds)]
    runs = [run for run in found if run]
    if len(runs) < len(found):
        return None
    if not plan.seeds:
        return runs[0] | {"by_city": [{}] * len(plan.tests)}
    tests, totals = [], []
    for index, test in enumerate(runs[0]["tests"]):
        sums, each = [run["by_city"][index] for run in runs], [run["tests"][index] for run in runs]
        totals.append({name: np.sum([part[name] for part in sums], 0, float) for name in sums[0] if all(sums)})
        if totals[-1]:
            test = {name: fmean(scores[name] for scores in each) for name in test}
            test["rmse_db"] = float(np.sqrt(totals[-1]["squared"].sum() / totals[-1]["cells"].sum()))
            test["rmse_db_by_seed"] = [scores["rmse_db"] for scores in each]
        tests.append(test)
    return runs[0] | {"tests": tests, "by_city": totals}


def _tests(row: dict[str, Any], against: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Its scores, with the intervals of its RMSE and of that one's difference from the other row's."""
    others = against["by_city"] if against else [{}] * len(row["tests"])
    return [
        test
        | ({"interval": intervals(own).get("rmse_db")} if own else {})
        | ({"difference": intervals(own, other).get("rmse_db")} if own and other else {})
        for test, own, other in zip(row["tests"], row["by_city"], others, strict=True)
    ]


def _rmse(test: dict[str, Any]) -> str:
    text, difference = cell(test.get("rmse_db"), test.get("interval"), ".2f"), test.get("difference")
    return f"{text} ({cell(fmean(difference), difference, '+.2f')})" if difference else text


def _change(row: dict[str, Any], against: dict[str, Any] | None) -> float | None:
    pairs = zip(row["tests"], against["tests"], strict=True) if against else ()
    ratios = [new["rmse_db"] / old["rmse_db"] for new, old in pairs if "rmse_db" in new and old.get("rmse_db")]
    return fmean(ratios) - 1 if ratios else None
