"""The rows of the ablation, each as its changes to the settings that all of them share."""

import fnmatch
from collections.abc import Sequence
from typing import Any, NamedTuple

from rme_jax.errors import InputError

GROUPS = ("baselines", "published", "physical", "comparisons", "samples", "companions")  # in the table's order
PUBLISHED_RANGES = ((3, 41), (42, 82), (83, 123))


class Row(NamedTuple):
    name: str
    group: str
    changes: dict[str, Any] | None = None  # None for a baseline, which is not trained
    against: str = ""  # the row that it differs from in one respect
    repeat: int = 0  # added to the seeds of its training and of its samples

    def runs(self, seeds: int) -> list["Row"]:
        """This row, and its repeats with other seeds."""
        return [self, *(self._replace(name=f"{self.name}@{number}", repeat=number) for number in range(1, seeds))]


def all_rows(base: str = "unet") -> list[Row]:
    """Every row, in the order that they run. Those that suit any model vary `base`."""

    def vary(name: str, group: str, changes: dict[str, Any], model: str = base) -> Row:
        return Row(f"{model}+{name}", group, {"model.name": model, **changes}, model)

    def models(group: str, *names: str) -> list[Row]:
        return [Row(name, group, {"model.name": name}) for name in names]

    def counts(low: int, high: int) -> Row:
        shares = {"train.min_share": None, "train.max_share": None}
        return vary(f"samples_{low}-{high}", "samples", {"train.min_samples": low, "train.max_samples": high, **shares})

    def moran(name: str, weight: float, scales: tuple[int, ...] = (1,), learned: tuple[str, ...] = ()) -> Row:
        return vary(name, "companions", {"model.moran_scales": scales, "loss.moran": weight, "loss.learned": learned})

    return [
        *models("physical", "propagation_unet"),
        *models("published", "mae_cbam", "unet", "mae_unet", "interpolation_unet", "cbam", "interpolation_cbam"),
        *models("physical", "propagation_cbam"),
        *(Row(name, "baselines") for name in ("kriging", "propagation", "nearest", "linear")),
        vary("regularized", "comparisons", {"loss.mae_regularization": 1.0}, "mae_cbam"),
        vary("memory", "companions", {"model.memory_tokens": 16}, "mae_cbam"),
        vary("nearest", "comparisons", {"model.method": "nearest"}, "interpolation_unet"),
        vary("transformer", "companions", {"model.bottleneck": "transformer"}),
        vary("mixer", "companions", {"model.bottleneck": "mixer"}),
        moran("moran_learned", 1.0, learned=("mse", "moran")),
        *(
            vary(f"cells_1-{most}pct", "samples", {"train.min_share": 0.01, "train.max_share": most / 100})
            for most in (3, 20)
        ),
        counts(*PUBLISHED_RANGES[0]),
        counts(*PUBLISHED_RANGES[2]),
        vary("other_seed", "comparisons", {"seed": 1_000_003}),  # a difference smaller than this row's is chance
        moran("moran_multi", 1.0, (1, 2, 4), ("mse", "moran")),
        *(moran(f"moran_{weight:g}", weight) for weight in (0.01, 0.1, 1.0)),
    ]


def select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """The rows that `patterns` name, in that order: each is a row, a group, or has wildcards."""
    chosen: dict[str, Row] = {}
    for pattern in patterns:
        found = {row.name: row for row in rows if row.group == pattern or fnmatch.fnmatchcase(row.name, pattern)}
        if not found:
            raise InputError(f"there is no row or group {pattern!r}: `rme ablate --list` shows them")
        chosen |= found
    return list(chosen.values())
