"""Cases that the usual table does not show, on real RadioMapSeer maps, and the time that a map takes.

    python -m benchmarks.hard_cases RadioMapSeer --model pretrained-1 pretrained propagation

It takes the cities outside the validation split, on which the physics was calibrated. Pairs are of city 0.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rme_jax
from rme_jax.data.maps import Maps
from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.sources.radiomapseer import decode_city, open_archive, split_of_cities
from rme_jax.inference.estimator import Estimator
from rme_jax.runtime import keep_compiled_code
from rme_jax.units import Z90

_MOST_MAPS = 40


def read(source: Path, size: int) -> Maps:
    """Ten maps of each city at most."""
    with open_archive(source, "DPM") as archive:
        files = [archive.files(city) for city in archive.cities if split_of_cities().get(city) != "validation"]
    few = (each._replace(gains=dict(list(each.gains.items())[:10])) for each in files[:_MOST_MAPS])
    parts = [decode_city(each, size).arrays() for each in few]
    return Maps.of({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def draw(maps: Maps, low: int, high: int) -> np.ndarray:
    return freeze_samples(maps, Sampling(low, high), 0, np.arange(len(maps))).arrays()["sampled"]


def cases(small: Maps, large: Maps) -> Iterator[tuple[str, Callable[[Estimator], str]]]:
    """Each case's name, and how to score a model on it."""

    def error(maps: Maps, sampled: np.ndarray, noise_db: float = 0.0, **told: Any) -> Callable[[Estimator], str]:
        readings = maps.db + np.random.default_rng(0).normal(0, noise_db, maps.db.shape)

        def score(model: Estimator) -> str:
            try:
                out = model.predict(readings, sampled, maps.building, maps.cell_m, **told)
            except rme_jax.InputError:
                return "-"
            missed = np.abs(out.db - maps.db)
            inside = (missed < Z90 * out.std_db)[np.isfinite(missed) & ~sampled].mean()
            return f"{np.sqrt(np.nanmean(missed**2)):.2f} ({inside:.0%})"

        return score

    def worst(sampled: np.ndarray) -> Callable[[Estimator], str]:
        return lambda model: (
            f"{np.abs(model.predict(small.db, sampled, small.building).db - small.db)[sampled].max():.2f}"
        )

    def span(model: Estimator) -> str:
        db = model.predict(np.full(small.db.shape, -80.0), draw(small, 60, 60), small.building).db
        return f"{np.nanmax(db) - np.nanmin(db):.2f}"

    pairs = np.array([*itertools.combinations(np.flatnonzero(small.city == 0), 2)] * 2)
    summed = small.read(pairs[:, 0])
    summed.db[:] = 10 * np.log10((10 ** (small.db[pairs] / 10)).sum(1))
    yield "Two summed maps, 42-82 samples", error(summed, draw(summed, 42, 82))
    yield "The same, with both positions", error(summed, draw(summed, 42, 82), transmitter=small.sources()[pairs, 0])
    yield "1,500 samples with 8 dB of noise", error(small, draw(small, 1500, 1500), 8.0)
    yield "1,500 exact samples", error(small, draw(small, 1500, 1500))
    for name, part in {"left third": np.s_[:, :, :21], "lower left tenth": np.s_[:, 44:, :20]}.items():
        there = dataclasses.replace(small, measured=np.full_like(small.db, np.nan))
        there.measured[part] = small.db[part]
        yield f"300 samples, all in the {name}", error(small, draw(there, 300, 300))
    yield "Largest miss of one sample at its own cell", worst(draw(small, 1, 1))
    yield "Largest miss of 60 samples", worst(draw(small, 60, 60))
    yield "Largest miss on a fully sampled map", worst(np.isfinite(small.db) & ~small.building)
    yield "Span of the map from 60 equal samples", span
    at = np.zeros_like(large.building)
    at[np.arange(len(large)), *large.sources()[:, 0].astype(int).T] = True
    told = {"transmitter": large.transmitter}
    yield "256x256, the transmitter and its power, no samples", error(large, at & False, power_db=0, **told)
    yield "256x256, one sample at the known transmitter", error(large, at, **told)
    for count in (9, 62, 1000):
        yield f"256x256, {count:,} samples", error(large, draw(large, count, count))


def main() -> None:
    """Print a Markdown table in dB, with the share of cells in the 90% interval in brackets."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", nargs="+", default=["pretrained-1", "pretrained"])
    parser.add_argument("--only_time", action="store_true")
    flags = parser.parse_args()
    keep_compiled_code()
    models, small = [rme_jax.load(name) for name in flags.model], read(flags.source, 64)
    print(f"| Case | {' | '.join(flags.model)} |\n|---|{'--:|' * len(models)}")
    for name, score in () if flags.only_time else cases(small, read(flags.source, 256)):
        print(f"| {name} | {' | '.join(map(score, models))} |", flush=True)

    maps = small.read(np.arange(128) % len(small))
    sampled = draw(maps, 42, 82)

    def milliseconds(model: Estimator) -> float:
        start = time.perf_counter()
        model.predict(maps.db, sampled, maps.building)
        return 1e3 * (time.perf_counter() - start) / len(maps)

    best = np.min([[*map(milliseconds, models)] for _ in range(4)], axis=0)
    print(f"| Milliseconds a map, 42-82 samples | {' | '.join(f'{each:.1f}' for each in best)} |")


if __name__ == "__main__":
    main()
