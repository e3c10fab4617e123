"""Results as a table: plain text, Markdown or LaTeX."""

import re
from collections.abc import Sequence
from typing import Any

from rme_jax.data.sources.radiomapseer import PIXELS
from rme_jax.errors import InputError
from rme_jax.evaluation.comparison import Result
from rme_jax.evaluation.intervals import CONFIDENCE, Interval

STYLES = ("text", "markdown", "latex")

# Heading and format, by score.
_COLUMNS = {
    "radiounet_rmse": ("RMSE", ".4f"),
    "radiounet_nmse": ("NMSE", ".5f"),
    "ssim": ("SSIM", ".4f"),
    "psnr_db": ("PSNR dB", ".2f"),
    "rmse_db": ("RMSE dB", ".3f"),
    "mae_db": ("MAE dB", ".3f"),
    "nmse": ("NMSE from -147 dB", ".5f"),
    "dense_rmse_db": ("stage 1 dB", ".3f"),
    "inside_90": ("in 90%", ".1%"),
    "transmitter_error_m": ("transmitter m", ".2f"),
}
_WORDS = {
    "power_db": "power",
    "frequency_mhz": "frequency",
    "fine_building": "finer building mask",
    "sources": "several transmitters",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {sign: f"\\{sign}" for sign in "&%$#_{}"}


def format_table(results: Sequence[Result], style: str = "text") -> str:
    """A row for each model: its scores, then its RMSE for each range of sample counts. Notes follow."""
    theirs = "radiounet_rmse" in results[0].scores
    names = [
        name for name in _COLUMNS if any(name in each.scores for each in results) and (name != "nmse" or not theirs)
    ]
    groups = results[0].by_samples if len(results[0].by_samples) > 1 else []
    headline, paired = names[0], any(each.differences for each in results)
    rows = [["model", *(_COLUMNS[name][0] for name in names), *map(_range_heading, groups)]]
    rows[0] += [f"{_COLUMNS[headline][0]} change"] * paired
    for each in results:
        row = [
            each.model,
            *(cell(each.scores.get(name), each.intervals.get(name), _COLUMNS[name][1]) for name in names),
        ]
        row += [format(group[headline], ".4f" if theirs else ".2f") for group in each.by_samples[: len(groups)]]
        change = each.differences.get(headline)
        rows.append(row + [cell(change and sum(change) / 2, change, f"+{_COLUMNS[headline][1]}")] * paired)

    notes = ["RMSE, NMSE, SSIM and PSNR are RadioUNet's: they count all pixels, on its scale from -127.2 dB"] * theirs
    if theirs and (shape := results[0].example_maps.shape) != (PIXELS, PIXELS):
        notes.append(f"These maps are {shape[0]}x{shape[1]}, so the scores do not compare with those at 256x256")
    if results[0].intervals:
        against = f"; the change is from {results[0].model}, on the same samples" * paired
        notes.append(f"± is the {CONFIDENCE:.0%} interval over cities{against}")
    for each in results:
        used, ignored = ([_WORDS.get(name, name) for name in names] for names in (each.used, each.ignored))
        if used:
            notes.append(f"{each.model} used the {' and the '.join(used).replace(' and', ',', len(used) - 2)}")
        if ignored:
            notes.append(f"{each.model} does not read the {' or the '.join(ignored)}")
        if each.on_training_maps:
            notes.append(f"{each.model} trained on some of these maps: this is no test")
    return layout(rows, notes, style)


def cell(value: float | None, interval: Interval | None, form: str) -> str:
    """A score with the half-width of its interval.

    >>> cell(2.0, (1.75, 2.25), ".2f"), cell(None, None, ".2f")
    ('2.00 ± 0.25', '-')
    """
    half = f" ± {(interval[1] - interval[0]) / 2:{form.lstrip('+')}}" if interval else ""
    return "-" if value is None else f"{value:{form}}{half}"


def layout(rows: list[list[str]], notes: Sequence[str], style: str) -> str:
    """The first row is the headings. All text is escaped, and padded so that it also reads well in a terminal."""
    if style not in STYLES:
        raise InputError(f"the table's style is {style!r}; choose from {', '.join(STYLES)}")

    def escape(text: str) -> str:
        text = " ".join(text.split())
        if style == "markdown":  # an underscore within a word is plain
            return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
        return text.translate(str.maketrans(_LATEX)) if style == "latex" else text

    rows, notes = [[*map(escape, row)] for row in rows], [*map(escape, notes)]
    first, *widths = (max(2, *map(len, column)) for column in zip(*rows, strict=True))
    head, *body = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    if style == "markdown":
        rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
        return "\n\n".join(["\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body)), *notes])
    if style == "latex":
        top, *lines = (" & ".join(row) + r" \\" for row in (head, *body))
        begin, end = rf"\begin{{tabular}}{{l{'r' * len(widths)}}}", r"\end{tabular}"
        return "\n".join(
            [begin, r"\hline", top, r"\hline", *lines, r"\hline", end, *(rf"\par {note}" for note in notes)]
        )
    return "\n".join([*("  ".join(row) for row in (head, *body)), *notes])


def _range_heading(group: dict[str, Any]) -> str:
    low, high = group["min_samples"], group["max_samples"]
    return f"n={low}" if low == high else f"n={low}-{high}"
