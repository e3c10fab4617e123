import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

from rme_jax import InputError
from rme_jax.data.sampling import Resampled, Sampling
from rme_jax.evaluation import evaluate, format_table, plots
from rme_jax.evaluation.intervals import intervals
from rme_jax.inference.estimator import Estimator
from rme_jax.units import Output


class Oracle:
    """Errs by 1 dB on even maps and 3 dB on odd ones, by 10 dB in buildings, and by 5 cells on the transmitter."""

    reads = ("transmitter",)

    def __init__(self, truth):
        self.truth, self.shown = truth, []

    def check(self, maps, indices):
        self.indices = indices

    def __call__(self, maps):
        self.shown.append(maps)
        truth = self.truth.read(self.indices)
        error = np.where(truth.building, 10, (1 + 2 * (self.indices % 2))[:, None, None]).astype(np.float32)
        return Output(truth.db + error, None, np.ones_like(error), truth.transmitter + np.float32([3, 4]))


def test_scores_are_pooled_over_counted_cells(make_maps, tmp_path):
    maps = make_maps(samples=(10, 10))
    maps.db[:, 0][~maps.sampled[:, 0]] = np.nan
    oracle = Oracle(dataclasses.replace(maps, db=np.nan_to_num(maps.db)))
    known = np.isfinite(maps.db)
    even, odd = ((known & ~maps.building)[start::2].sum() for start in (0, 1))
    (result,) = evaluate([Estimator("oracle $^$", oracle)], maps, batch_size=3)
    expected = {
        "rmse_db": np.sqrt((even + 9 * odd) / (even + odd)),
        "mae_db": (even + 3 * odd) / (even + odd),
        "nmse": (even + 9 * odd) / np.sum((maps.db[known & ~maps.building] + 147) ** 2),
        "inside_90": (even - 60) / (even + odd - 120),
        "transmitter_error_m": 20,
    }
    assert result.scores == pytest.approx(expected, rel=1e-4)
    assert "20.00" in format_table([result])
    plots.draw_panels(tmp_path / "panels.png", result.example_maps, result.example_output, result.model)
    assert (tmp_path / "panels.png").stat().st_size > 10_000

    inside = (known & maps.building).sum()
    (result,) = evaluate([Estimator("oracle", oracle)], maps, all_cells=True)
    assert result.scores["mae_db"] == pytest.approx((even + 3 * odd + 10 * inside) / known.sum(), rel=1e-4)


def test_models_see_the_same_samples_and_nothing_else(make_maps):
    maps = make_maps()
    first, second = Oracle(maps), Oracle(maps)
    evaluate([Estimator("a", first), Estimator("b", second)], maps)
    (shown,) = first.shown
    np.testing.assert_array_equal(shown.db, second.shown[0].db)
    np.testing.assert_array_equal(np.isfinite(shown.db), shown.sampled)
    assert shown.transmitter is None

    (result,) = evaluate([Estimator("a", first)], maps, known_transmitter=True)
    np.testing.assert_array_equal(first.shown[-1].transmitter, maps.transmitter)
    assert "transmitter_error_m" not in result.scores
    with pytest.raises(InputError, match="do not say where"):
        evaluate(["kriging"], dataclasses.replace(maps, transmitter=None), known_transmitter=True)


def test_the_seed_changes_scores_and_the_batch_size_does_not(make_maps):
    maps, sampling = make_maps(), Sampling(3, 30)
    options = [{}, {"batch_size": 1}, {"batch_size": 5}, {"seed": 1}]
    *same, other = (evaluate(["kriging"], maps, sampling=sampling, **each)[0].to_json() for each in options)
    assert same[0] == same[1] == same[2] != other
    groups = other["by_samples"]
    assert sum(group["maps"] for group in groups) == 12
    assert groups[0]["max_samples"] < groups[1]["min_samples"]
    assert groups[0]["rmse_db"] > groups[-1]["rmse_db"]


def test_power_and_a_finer_mask_are_given_only_when_asked_for_and_results_say_so(make_maps):
    maps = make_maps()
    maps = dataclasses.replace(
        maps, power_db=np.full(12, 3, "f4"), fine_building=maps.building.repeat(2, 1).repeat(2, 2)
    )
    oracle = Oracle(maps)
    oracle.reads = ("power_db", "fine_building")
    models = [Estimator("oracle", oracle), "kriging"]
    assert evaluate(models, maps)[0].used == ()
    assert oracle.shown[-1].power_db is oracle.shown[-1].fine_building is None
    results = evaluate(models, maps, known_power=True, fine_building=True)
    assert (oracle.shown[-1].power_db == 3).all() and oracle.shown[-1].fine_building.shape == (12, 32, 32)
    assert results[0].to_json()["used"] == results[1].to_json()["ignored"] == ["power_db", "fine_building"]
    assert "oracle used the power and the finer building mask" in format_table(results)
    evaluate(models[0], make_maps(), power_db=-2)
    assert (oracle.shown[-1].power_db == -2).all()
    for option in ("known_power", "fine_building"):
        with pytest.raises(InputError, match="cannot be given to the models"):
            evaluate(models, make_maps(), **{option: True})


def test_seeds_pool_their_draws_and_the_saved_file_gives_the_same_scores(make_maps, tmp_path):
    maps, options = make_maps(), {"sampling": Sampling(5, 20), "batch_size": 5}
    first, second = evaluate(["kriging", "nearest"], maps, seed=4, seeds=3, save=tmp_path / "all.npz", **options)
    alone = [evaluate("kriging", maps, seed=seed, **options)[0].scores["rmse_db"] for seed in (4, 5, 6)]
    assert first.scores["rmse_db"] == pytest.approx(np.sqrt(np.mean(np.square(alone))))
    gap = second.scores["rmse_db"] - first.scores["rmse_db"]
    assert np.mean(second.differences["rmse_db"]) == pytest.approx(gap)
    assert json.loads(json.dumps(second.to_json()))["intervals"]["rmse_db"] == list(second.intervals["rmse_db"])
    assert [path.name for path in tmp_path.iterdir()] == ["all.npz"]
    with np.load(tmp_path / "all.npz") as saved:
        assert (saved["model"].tolist(), saved["seed"].tolist()) == (["kriging", "nearest"], [4, 5, 6])
        squared = (saved["db"] - maps.db) ** 2
        np.testing.assert_allclose(np.sqrt(np.nanmean(squared, (3, 4))), saved["rmse_db"], rtol=1e-4)
        assert np.sqrt(np.nanmean(squared[1])) == pytest.approx(second.scores["rmse_db"], rel=1e-4)
        assert np.abs(saved["db"][1] - maps.db)[saved["sampled"]].max() < 1e-3
        assert np.isnan(saved["std_db"][1]).all()


def test_the_interval_of_a_mean_is_students_and_pairing_removes_what_cities_share():
    errors = np.random.default_rng(0).uniform(1, 5, 9)
    first, second = ({"absolute": errors + shift, "cells": np.ones(9)} for shift in (0, 0.1))
    assert intervals(first)["mae_db"] == pytest.approx(stats.t.interval(0.95, 8, errors.mean(), stats.sem(errors)))
    assert intervals(second, first)["mae_db"] == pytest.approx((0.1, 0.1))
    assert intervals({name: values[:1] for name, values in first.items()}) == {}


def test_names_stay_text_in_markdown_and_latex(make_maps):
    maps = make_maps(samples=(5, 5))
    results = evaluate([Estimator("a_b|<i>50% \\input{x}", Oracle(maps))], maps, seeds=1)
    assert r"| a_b\|\<i\>50% \\input{x} |" in format_table(results, "markdown")
    latex = format_table(results, "latex")
    assert r"a\_b\textbar{}\textless{}i\textgreater{}50\% \textbackslash{}input\{x\} &" in latex
    assert latex.isascii() and latex.count(r"$\pm$") > 3


def test_samples_drawn_from_a_few_known_cells_are_not_scored(make_maps):
    maps = make_maps(samples=(20, 20))
    routes = Resampled(dataclasses.replace(maps, db=np.where(maps.sampled, maps.db, np.float32("nan"))))
    (result,) = evaluate([Estimator("oracle", Oracle(maps))], routes, sampling=Sampling(15, 15))
    assert result.by_city["cells"].sum() == 12 * 5
    with pytest.raises(InputError, match="nothing to score"):
        evaluate([Estimator("oracle", Oracle(maps))], routes, sampling=Sampling(min_share=0.5, max_share=0.5))
