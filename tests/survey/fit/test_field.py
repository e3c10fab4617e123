from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist, pdist

from rme_jax import kriging
from rme_jax.survey.fit import layer
from rme_jax.survey.fit.devices import fit_offsets
from rme_jax.survey.fit.evidence import gather
from rme_jax.survey.fit.field import fit_field
from rme_jax.survey.fit.grid_model import GridModel, Joined
from rme_jax.survey.fit.layer import LayerFit, Settings, find_sites
from rme_jax.survey.fit.priors import DEFAULT
from rme_jax.survey.fit.suggest import next_places
from rme_jax.survey.fit.validation import validate
from rme_jax.survey.grid import Grid
from rme_jax.survey.places import clusters
from rme_jax.units import Z90

GRID = Grid(0.0, 256.0, 8.0, (32, 32))
MASTS = np.array([[40.0, 60.0], [220.0, 200.0]])


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def shadowed(seed, count, exponent=3.0, fading_db=2.0):
    """Places, and the levels of two masts there."""
    rng = np.random.default_rng(seed)
    xy = rng.uniform(0, 256, (count, 2))
    noise = np.linalg.cholesky(25 * np.exp(-cdist(xy, xy) / 40) + fading_db**2 * np.eye(count)) @ rng.normal(
        size=(count, 2)
    )
    return xy, (-40 - 10 * exponent * np.log10(10 + cdist(xy, MASTS)) + noise).T


def field_of(xy, db, **options):
    return fit_field(xy, db, np.zeros(len(db), bool), DEFAULT, **options)


def layer_of(xy, db, transmitter=None, **settings):
    transmitter = np.zeros(len(db), int) if transmitter is None else transmitter
    known = pd.DataFrame(
        {"title": range(transmitter.max() + 1), "unique": True, "nameless": False, "x": np.nan, "y": np.nan}
    ).astype({"title": str})
    evidence = gather(xy, db, transmitter, 0.25)
    return LayerFit(evidence, Settings(known, **settings), find_sites(evidence, known, 1))


@pytest.mark.parametrize(("exponent", "most"), [(3.0, 0.98), (0.0, 1.06)], ids=["a mast", "no physics"])
def test_it_beats_kriging_where_there_is_a_mast_and_intervals_cover(exponent, most):
    errors, baseline, inside = [], [], []
    for seed in range(12):
        xy, (db, _) = shadowed(seed, 240, exponent)
        mean, variance = field_of(xy[:40], db[:40]).predict(xy[40:])
        errors.append(mean - db[40:])
        baseline.append(kriging.fit(xy[:40], db[:40]).predict(xy[40:])[0] - db[40:])
        inside.append(np.abs(errors[-1]) < Z90 * np.sqrt(variance))
    assert rmse(errors) < most * rmse(baseline)
    assert 0.85 < np.mean(inside) < 0.96


@pytest.mark.parametrize(("scale", "origin", "offset_db"), [(1, 0, 25), (0.03, 0, 0), (400, 5e6, 0)])
def test_the_fit_is_the_same_at_any_scale_place_and_power(scale, origin, offset_db):
    xy, (db, _) = shadowed(1, 50)
    mean, variance = field_of(xy, db).predict(xy + 9)
    moved = field_of(xy * scale + origin, db + offset_db).predict((xy + 9) * scale + origin)
    np.testing.assert_allclose(moved, (mean + offset_db, variance), atol=0.05, rtol=0.002)


def test_the_mast_is_found_or_taken_as_given(town):
    xy = np.random.default_rng(0).uniform(0, 256, (60, 2))
    db = town.level(xy, MASTS[0])
    assert np.linalg.norm(field_of(xy, db).transmitter - MASTS[0]) < 8
    np.testing.assert_allclose(field_of(xy, db, mast=MASTS[1]).transmitter, MASTS[1])


def test_away_from_a_road_the_signal_falls_and_doubt_grows(town):
    xy = np.column_stack([np.linspace(4, 250, 60), np.full(60, 100.0)])
    db = town.level(xy, np.array([100.0, 150.0])) + np.random.default_rng(0).normal(0, 1, 60)
    mean, variance = field_of(xy, db).predict(np.array([[128.0, 100 + away] for away in (0, 140, 1000, 20_000)]))
    assert (np.diff(variance) > 0).all() and variance[0] < 2.5**2 and variance[2] > 10**2
    assert mean[3] < mean[2] < db.min()


@pytest.mark.parametrize("count", [1, 2, 3, 7, 12])
def test_very_few_readings_give_a_map(count):
    xy, (db, _) = shadowed(0, count)
    fit = layer_of(xy, db)
    assert np.isfinite(fit.best(GRID.centres().reshape(-1, 2))[:2]).all()
    assert (validate(fit, fit.sites)[1][0] is None) == (count < 8)


@pytest.mark.parametrize("seed", range(3))
def test_a_serving_log_keeps_each_cell_down_where_the_other_served(seed):
    xy, db = shadowed(seed, 500)
    db[:, np.hypot(*(xy - 128).T) < 35] -= 20  # a hole in both
    fit = layer_of(xy[:400], db.max(axis=0)[:400], db.argmax(axis=0)[:400])
    best, hole = fit.best(xy[400:]), np.hypot(*(xy[400:] - 128).T) < 25
    assert fit.evidence.kind == "serving"
    assert (best.db - db.max(axis=0)[400:])[hole].mean() < 5
    assert np.mean(np.abs(best.db - db.max(axis=0)[400:]) < Z90 * best.std_db) > 0.8
    assert (fit.sites[0].predict(xy[400:]).db < best.db + 8).all()


@pytest.mark.parametrize("seed", range(3))
def test_separate_walks_invent_no_holes(seed):
    xy, db = shadowed(seed, 400)
    walk = (xy[:300, 0] // 16 % 2).astype(int)
    fit = layer_of(xy[:300], db[walk, np.arange(300)], walk)
    assert fit.evidence.kind == "walks"
    assert rmse(fit.best(xy[300:]).db - db.max(axis=0)[300:]) < 4


def test_an_access_point_that_scans_lack_is_weak_there_but_a_missed_beacon_is_not():
    xy, db = shadowed(0, 400)
    missed = np.random.default_rng(0).random(db.shape) < 0.15
    transmitter, place = np.nonzero((db > -108) & ~missed)
    fit = layer_of(xy[place], db[transmitter, place], transmitter)
    own, visited = fit.sites[0].predict(xy), np.isin(np.arange(400), place)
    assert fit.evidence.kind == "scans"
    assert own.heard[visited & (db[0] < -115)].mean() < 0.3 and own.heard[db[0] > -95].all()
    assert abs((own.db - db[0])[missed[0] & (db[0] > -100)].mean()) < 2


def test_no_service_is_a_level_below_the_weakest():
    xy, (db, _) = shadowed(0, 400)
    estimate = layer_of(xy[:300], np.where(db < -108, np.nan, db)[:300]).best(xy[300:])
    deep, fine = db[300:] < -113, db[300:] > -100
    assert (estimate.db[deep] < -108).mean() > 0.9 and estimate.heard[deep].mean() < 0.15
    assert estimate.heard[fine].all() and rmse((estimate.db - db[300:])[fine]) < 4


def test_readings_on_a_noise_floor_are_upper_bounds():
    xy, (db, _) = shadowed(0, 300)
    (site,) = layer_of(xy, np.maximum(db, -102 + np.random.default_rng(0).normal(0, 0.3, 300))).sites
    deep = db < -112
    assert site.floor_db == pytest.approx(-102, abs=0.3)
    assert site.field.predict(xy[deep])[0].mean() < -106 and not site.predict(xy[deep]).heard.any()


def test_validation_shows_the_estimator_none_of_the_readings_that_it_scores(monkeypatch):
    xy, (db, _) = shadowed(0, 400)
    fit, shown = layer_of(xy, db), []
    monkeypatch.setattr(
        layer, "fit_field", lambda xy, *rest, **options: shown.append(len(xy)) or fit_field(xy, *rest, **options)
    )
    (checked,) = validate(fit, fit.sites)[1]
    assert len(shown) == 5 and sum(shown) == 4 * checked.readings == 4 * len(fit.sites[0].rows)
    assert 0.8 < checked.inside_90 < 0.97


def test_a_large_survey_has_no_seams():
    xy, (db, _) = shadowed(0, 2000)
    line = np.column_stack([np.linspace(0, 256, 4000), np.full(4000, 131.0)])
    mean, variance = field_of(xy, db).predict(line)
    assert np.abs(np.diff(mean)).max() < 0.25 and np.abs(np.diff(np.sqrt(variance))).max() < 0.05


class Misleading:
    """Honours the readings, and is confidently wrong between them."""

    def predict(self, db, sampled, building, cell_m=None, transmitter=None):
        distance, nearest = ndimage.distance_transform_edt(~sampled, return_indices=True)
        ripple = 12 * np.sin(np.arange(len(db)) / 1.5)[:, None] * np.minimum(distance, 1)
        return SimpleNamespace(db=db[tuple(nearest)] + ripple, std_db=np.full(db.shape, 0.5), transmitter=None)


def test_a_grid_model_that_misleads_does_no_harm():
    xy, (db, _) = shadowed(0, 400)
    alone, joined = (layer_of(xy[:80], db[:80], model=model) for model in (None, GridModel(Misleading, None, True)))
    assert joined.sites[0].field.weight < 0.2
    assert rmse(joined.best(xy[80:]).db - db[80:]) < 1.04 * rmse(alone.best(xy[80:]).db - db[80:])


def test_validation_asks_the_grid_model_once_a_fold_and_weighs_it_without_the_hidden_readings(fitting):
    xy, (db, _) = shadowed(0, 80)
    fit = layer_of(xy, db, model=GridModel(lambda: fitting, None, True))
    validate(fit, fit.sites)
    assert len(fitting.calls) == 5 + 5
    rest = fit.only(fit.evidence.xy[:, 0] < 150).sites[0]
    np.testing.assert_array_equal(rest.field.trial.xy, rest.xy)
    assert rest.field.opinion.grid == fit.sites[0].field.opinion.grid


@pytest.mark.parametrize(("wall_db", "drift", "asked"), [(0, True, False), (25, True, True), (0, False, True)])
def test_the_default_model_is_asked_where_walls_explain_the_levels_or_fixes_are_exact(fitting, wall_db, drift, asked):
    def in_block(xy):
        return (np.abs(xy - [100, 100]) < [12, 60]).all(axis=-1)

    xy, (db, _) = shadowed(0, 100, fading_db=1.0)
    behind = in_block(MASTS[0] + (xy - MASTS[0]) * np.linspace(0, 1, 50)[:, None, None]).any(axis=0)
    buildings = SimpleNamespace(bounds=None, mask=lambda grid: in_block(grid.centres()))
    kept = ~in_block(xy)
    kept[np.abs(xy - 100).max(axis=1).argmin()] = drift  # one fix lies in the building
    fit = layer_of(xy[kept], (db - wall_db * behind)[kept], model=GridModel(lambda: fitting, buildings, False))
    assert isinstance(fit.sites[0].field, Joined) == bool(fitting.calls) == asked


def test_suggestions_favour_uncertainty_and_keep_apart():
    xy = GRID.centres().reshape(-1, 2)
    chosen = xy[next_places(xy, 0 * xy[:, 0], np.where(xy[:, 0] > 128, 8.0, 1.0), np.full(len(xy), np.inf), 8.0, 20, 6)]
    assert (chosen[:, 0] > 128).sum() >= 5
    assert pdist(chosen).min() > 40


def test_phones_are_compared_where_they_meet_not_by_their_averages():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 600, 500), rng.uniform(400, 800, 300), rng.uniform(3000, 3100, 100)])
    device = np.repeat([0, 1, 2, 3], [500, 300, 50, 50])  # the last two meet only each other
    db = -60 - 0.05 * x + np.array([0, 6, 9, 9])[device] + rng.normal(0, 2, len(x))
    offsets = fit_offsets(np.column_stack([x, 0 * x]), db, 0 * device, device, 4, 4.0)
    np.testing.assert_allclose(offsets.db, [0, 6, 0, 0], atol=0.7)
    assert offsets.known.tolist() == [True, True, False, False]


def test_distant_groups_are_sites_but_a_thin_survey_is_one():
    rng = np.random.default_rng(0)
    two = np.vstack([rng.uniform(0, 300, (30, 2)), rng.uniform(2000, 2300, (50, 2))])
    assert clusters(two).tolist() == [1] * 30 + [0] * 50
    assert not clusters(rng.uniform(0, 20_000, (40, 2))).any()


@pytest.mark.parametrize("seed", range(6))
def test_a_flat_patch_may_be_heard_from_afar_and_need_not_fall_away_steeply(seed):
    rng = np.random.default_rng(seed)
    field = fit_field(rng.uniform(0, 60, (30, 2)), rng.normal(-100, 2, 30), np.zeros(30, bool), DEFAULT)
    db, variance = field.predict(np.array([[200.0, 30.0]]))
    assert abs(db[0] + 100) < 8 < np.sqrt(variance[0])
