"""Score models and baselines on identical samples."""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from rme_jax.data.checks import MAX_SPAN_DB
from rme_jax.data.maps import Maps, MapSource
from rme_jax.data.sampling import Sampling, is_sparse, pose_task, readings
from rme_jax.data.sources import open_maps
from rme_jax.errors import InputError
from rme_jax.evaluation import leaks, predictions, radiounet, scores
from rme_jax.evaluation.intervals import Interval, by_city, intervals
from rme_jax.files import StrPath
from rme_jax.inference.estimator import Estimator, load
from rme_jax.units import Output, Scale

_EXAMPLES = 4  # maps kept for the panels
_MAX_BATCH_CELLS = 2**24  # a larger batch would cost memory and gain nothing
METRICS = ("db", "radiounet")


@dataclasses.dataclass(frozen=True)
class Result:
    """One model's scores, and a few maps to draw."""

    model: str
    maps: int
    scores: dict[str, float]  # as `scores.summarize` gives them
    by_samples: list[dict[str, Any]]  # the same, with min_samples, max_samples and maps
    example_maps: Maps = dataclasses.field(repr=False)
    example_output: Output = dataclasses.field(repr=False)
    ignored: tuple[str, ...] = ()  # inputs that the models were given and this one does not read
    on_training_maps: bool = False  # some of the maps are known to be among those that it trained on
    used: tuple[str, ...] = ()  # the given inputs that it does read
    intervals: dict[str, Interval] = dataclasses.field(default_factory=dict)  # of the scores, if seeds were asked for
    differences: dict[str, Interval] = dataclasses.field(default_factory=dict)  # paired with the first model
    by_city: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, repr=False)  # the sums behind both

    def to_json(self) -> dict[str, Any]:
        marks = {"used": list(self.used), "ignored": list(self.ignored), "on_training_maps": self.on_training_maps}
        marks |= {"intervals": self.intervals, "differences": self.differences} if self.intervals else {}
        return {"model": self.model, "maps": self.maps, **self.scores, "by_samples": self.by_samples, **marks}


@dataclasses.dataclass(frozen=True)
class _Told:
    """What the models are given beside the samples."""

    transmitter: bool
    power: bool
    power_db: float | int | None
    fine_building: bool

    def shown(self, truth: Maps) -> Maps:
        """The models' input: the readings at the samples, NaN elsewhere, and only the inputs that were asked for."""
        if self.power_db is not None:
            truth = dataclasses.replace(truth, power_db=np.full(len(truth), self.power_db, np.float32))
        wanted = {
            "transmitter": (self.transmitter, "where it is"),
            "power_db": (self.power or self.power_db is not None, "what it is (--power_db does)"),
            "fine_building": (self.fine_building, "where the walls are more finely than their cells do"),
        }
        for name, (told, what) in wanted.items():
            if told and name not in truth.arrays():
                raise InputError(f"the {name} cannot be given to the models: these maps do not say {what}")
        db = np.where(truth.arrays()["sampled"], readings(truth), np.nan)
        return dataclasses.replace(truth, db=db).without("measured", *(name for name in wanted if not wanted[name][0]))


def evaluate(
    models: Sequence[Estimator | StrPath] | Estimator | StrPath,
    maps: MapSource | StrPath,
    *,
    sampling: Sampling | None = None,
    seed: int = 0,
    seeds: int | None = None,
    batch_size: int = 64,
    all_cells: bool = False,
    known_transmitter: bool = False,
    known_power: bool = False,
    power_db: float | int | None = None,
    fine_building: bool = False,
    metrics: str = "db",
    save: StrPath | None = None,
) -> list[Result]:
    """One result for each model. The batch size changes neither the samples nor the scores.

    Pre-sampled maps keep their samples. Complete maps get seeded ones by `sampling`, by default 42 to 82, and `seeds`
    pools so many draws and adds intervals. The other keywords are the flags of `eval.py`.
    """
    rules = {
        "seeds must be at least 1": seeds is None or seeds >= 1,
        f"metrics must be {' or '.join(METRICS)}": metrics in METRICS,
        "power_db must be a level in dB": power_db is None or abs(power_db) <= MAX_SPAN_DB,
    }
    if broken := [rule for rule in rules if not rules[rule]]:
        raise InputError(broken[0])
    listed = [models] if isinstance(models, Estimator | str | os.PathLike) else models
    estimators = [model if isinstance(model, Estimator) else load(model) for model in listed]
    maps = open_for(estimators, maps, None, fine_building) if isinstance(maps, str | os.PathLike) else maps
    trained = {number: each.trained for number, each in enumerate(estimators) if each.trained}
    for number, model in trained.items():
        name = estimators[number].name
        if all_cells and not estimators[number].predicts_buildings:
            raise InputError(f"{name} has not learned the cells in buildings (loss.free_space_only): drop --all_cells")
        leaks.refuse_own_simulation(name, model, maps)

    told, sampling = _Told(known_transmitter, known_power, power_db, fine_building), sampling or Sampling()
    draws = range(seed, seed + ((seeds or 1) if _is_drawn(maps, sampling) else 1))
    familiar, given, examples, city = set[int](), dict[str, None](), [], []
    sums: list[list[scores.Sums]] = [[] for _ in estimators]
    outputs: list[list[Output]] = [[] for _ in estimators]
    names = [estimator.name for estimator in estimators]
    with predictions.saving(save, names, draws, maps.city) if save else contextlib.nullcontext() as keep:
        for draw, indices in _batches(maps, batch_size, len(draws)):
            batch = maps.read(indices)
            familiar.update(number for number, model in trained.items() if leaks.has_training_maps(model, batch))
            truth = pose_task(batch, sampling, draws[draw], indices)
            shown = told.shown(truth)
            given |= dict.fromkeys(shown.optional_inputs())
            city.append(batch.city)
            if kept := np.count_nonzero(indices < _EXAMPLES) * (draw == 0):
                examples.append(truth.read(np.arange(kept)).arrays())
            for number, estimator in enumerate(estimators):
                output = estimator.predict_all_cells(shown, indices)
                hidden = truth.building & (not estimator.predicts_buildings)
                measured = scores.measure(output, truth, all_cells)
                measured |= radiounet.measure(output.db, hidden, truth) if metrics == "radiounet" else {}
                sums[number].append(measured)
                if kept:
                    outputs[number].append(output[:kept])
                if keep:
                    grids = dataclasses.replace(output, dense_db=None, sources=None).without(hidden).arrays()
                    keep((number, draw, indices), grids | scores.ratios(measured))
                    keep((draw, indices), {"sampled": truth.arrays()["sampled"]})
        if not any(part["cells"].any() for part in sums[0]):
            raise InputError("there is nothing to score: the maps have no level outside their samples")

    shared = set.intersection(*map(set, examples))
    example_maps = Maps.of({name: np.concatenate([part[name] for part in examples]) for name in shared})
    results: list[Result] = []
    for number, (estimator, joined) in enumerate(zip(estimators, map(scores.join, sums), strict=True)):
        if known_transmitter:
            joined.pop("transmitter_m", None)
        totals = by_city(joined, np.concatenate(city))
        results.append(
            Result(
                estimator.name,
                len(maps),
                scores.summarize(joined),
                scores.by_sample_count(joined),
                example_maps,
                Output.join(outputs[number]),
                ignored=tuple(name for name in given if name not in (*estimator.reads, "frequency_mhz")),
                on_training_maps=number in familiar,
                used=tuple(name for name in given if name in estimator.reads),
                intervals=intervals(totals) if seeds else {},
                differences=intervals(totals, results[0].by_city) if seeds and results else {},
                by_city=totals,
            )
        )
    return results


def open_for(
    estimators: Sequence[Estimator], path: StrPath, split: str | None = None, fine_building: bool = False
) -> MapSource:
    """Maps with the layers that any of these reads. Pickles have no unit, and take the first trained model's."""
    specs = [each.trained.spec for each in estimators if each.trained]
    scale = specs[0].scale if specs else Scale()
    layers = sorted({name for spec in specs for name in spec.layers})
    return open_maps(path, split, (scale.db_min, scale.db_max), layers, fine_building)


def _is_drawn(maps: MapSource, sampling: Sampling) -> bool:
    """Whether the seed changes the samples."""
    first = maps.read(np.arange(1))
    if first.sampled is None:
        return bool(sampling.max_samples or sampling.max_share)
    return bool(is_sparse(first.db, first.sampled, first.building).any())


def _batches(maps: MapSource, batch_size: int, draws: int) -> Iterator[tuple[int, Int[np.ndarray, "batch"]]]:
    if batch_size < 1:
        raise InputError(f"the batch size must be at least 1, not {batch_size}")
    size = min(batch_size, max(1, _MAX_BATCH_CELLS // math.prod(maps.shape)))
    with tqdm(total=draws * len(maps), unit="map", delay=2.0, leave=False, disable=None) as bar:
        for draw, start in itertools.product(range(draws), range(0, len(maps), size)):
            indices = np.arange(start, min(start + size, len(maps)))
            yield draw, indices
            bar.update(len(indices))
