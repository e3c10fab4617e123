"""The propagation stage, alone and under the shipped weights, through the public `predict`."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import rme_jax
from rme_jax.config import checked, flatten, preset
from rme_jax.data.maps_file import load_maps
from rme_jax.data.simulator import Simulation, run_simulation
from rme_jax.propagation.inference import MAX_READINGS, choose_samples
from rme_jax.scene import Samples

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def street():
    """Cities that no constant or weight was fitted on, with 60 samples each."""
    maps = run_simulation(Simulation(24, scenario="dpm", seed=991, fine_building=True))
    return maps, draw(maps.db, 60)


def draw(db, count):
    lots = np.random.default_rng(count).random(db.shape) + np.isnan(db)
    return lots < np.sort(lots.reshape(len(db), -1))[:, count, None, None]


@pytest.fixture(scope="module", params=["propagation", "pretrained"])
def model(request):
    return rme_jax.load(request.param)


def rmse(error):
    return np.sqrt(np.nanmean(error**2))


def test_it_finds_the_transmitter_beats_kriging_and_knows_its_error(model, street):
    maps, sampled = street
    out = model.predict(maps.db, sampled, maps.building)
    kriged = rme_jax.load("kriging").predict(maps.db, sampled, maps.building)
    assert rmse(out.db - maps.db) < 0.65 * rmse(kriged.db - maps.db)
    assert np.median(np.hypot(*(out.transmitter - maps.transmitter).T)) * 4 < 3.5
    inside = (np.abs(out.db - maps.db) < 1.645 * out.std_db)[~maps.building & ~sampled]
    assert 0.84 < inside.mean() < 0.96


@pytest.mark.parametrize("offset_db", [-31.5, 150.0])
def test_a_constant_added_to_every_reading_is_added_to_the_map(model, street, offset_db):
    maps, sampled = street
    plain, moved = (model.predict(maps.db[:4] + add, sampled[:4], maps.building[:4]) for add in (0, offset_db))
    np.testing.assert_allclose(moved.db - offset_db, plain.db, atol=0.02)
    np.testing.assert_allclose(moved.std_db, plain.std_db, atol=0.02)


def test_the_cell_size_is_read(model, street):
    maps, sampled = street
    small, large = (model.predict(maps.db[:2], sampled[:2], maps.building[:2], cell_m).db for cell_m in (4, 40))
    assert np.nanmax(np.abs(small - large)) > 1


def test_a_known_transmitter_is_used_and_returned(model, street):
    maps, sampled = street
    given = maps.transmitter[:8]
    right, wrong = (model.predict(maps.db[:8], sampled[:8], maps.building[:8], 4, at) for at in (given, given - 40))
    np.testing.assert_array_equal(right.transmitter, given)
    assert rmse(right.db - maps.db[:8]) < 0.7 * rmse(wrong.db - maps.db[:8])


def test_a_transmitter_off_the_map_is_found_on_the_right_side(model, street):
    sampled = street[1][0]
    db = -30 - 30 * np.log10(4 * np.hypot(*(np.indices((64, 64)) - np.array([-25, 40])[:, None, None])))
    out = model.predict(db, sampled, np.zeros_like(sampled))
    assert out.transmitter[0] < -5
    assert abs(out.transmitter[1] - 40) < 8
    assert rmse(out.db - db) < 0.7


def test_a_large_map_follows_the_samples_that_the_process_leaves_out(model):
    rows, columns = np.indices((136, 200))
    db = -80 + 8 * np.sin(rows / 7) * np.sin(columns / 7)  # too fine for 128 readings
    sampled = np.random.default_rng(0).random(db.shape) < 0.08
    assert rmse(model.predict(db, sampled, np.zeros_like(sampled)).db - db) < 0.4 * db.std()


def test_the_shipped_weights_are_those_of_their_config():
    shipped = rme_jax.load().trained
    stored, given = flatten(checked(shipped.config)), flatten(preset("pretrained"))
    card = (Path(__file__).parents[2] / "docs" / "model_card.md").read_text()
    changed = {key for key in given if stored[key] != given[key]} - {"model.head", "train.steps_per_call"}  # filled in
    assert all(f"--config.{key}=" in card for key in changed)
    assert shipped.step == shipped.config["train"]["steps"]


def test_the_shipped_weights_predict_what_they_did():
    """They read all of the stage, so a change in the meaning of a constant or a channel shows here."""
    maps, expected = load_maps(STORED / "1" / "street.npz"), np.load(Path(__file__).with_name("pretrained-2.npy"))
    out = rme_jax.load("pretrained-2").predict(maps.db, maps.sampled, maps.building)
    assert np.nanmedian(np.abs(out.db - expected)) < 0.05


@pytest.mark.parametrize("power_db", [None, 0.0])
def test_equal_readings_give_a_flat_map(model, street, power_db):
    maps, sampled = street
    out = model.predict(np.full((4, 64, 64), -80.0), sampled[:4], maps.building[:4], power_db=power_db)
    assert np.nanmax(np.abs(out.db + 80)) < 0.3


@pytest.mark.parametrize("count", [1, 5, 60, 900])
def test_exact_samples_are_honoured(model, street, count):
    maps = street[0].read(np.arange(8))
    sampled = draw(maps.db, count)
    out = model.predict(maps.db, sampled, maps.building)
    assert np.abs(out.db - maps.db)[sampled].max() < 0.1


def test_noisy_samples_are_smoothed_better_than_by_kriging(model, street):
    maps = street[0].read(np.arange(0, 24, 6))
    arrays = maps.db + np.random.default_rng(0).normal(0, 8, maps.db.shape), draw(maps.db, 1000), maps.building
    out = model.predict(*arrays)
    assert rmse(out.db - maps.db) < rmse(rme_jax.load("kriging").predict(*arrays).db - maps.db)
    assert (np.abs(out.db - maps.db) < 1.645 * out.std_db)[np.isfinite(maps.db)].mean() > 0.84


def test_the_deviation_falls_with_samples_past_those_that_the_process_takes(model, street):
    maps = street[0].read(np.arange(0, 24, 3))
    deviations = []
    for sampled in (draw(maps.db, 128), draw(maps.db, 1000)):
        out, rest = model.predict(maps.db, sampled, maps.building), np.isfinite(maps.db) & ~sampled
        deviations.append(out.std_db[rest].mean())
        assert 0.84 < (np.abs(out.db - maps.db) < 1.645 * out.std_db)[rest].mean() < 0.96
    assert deviations[1] < 0.92 * deviations[0]


def test_samples_from_one_corner_leave_the_rest_of_the_map_in_doubt(model, street):
    maps, corner = street[0], np.zeros((64, 64), bool)
    corner[40:, :24] = True
    out = model.predict(maps.db, draw(np.where(corner, maps.db, np.nan), 100) & np.isfinite(maps.db), maps.building)
    assert (np.abs(out.db - maps.db) < 1.645 * out.std_db)[np.isfinite(maps.db) & ~corner].mean() > 0.8


def test_a_wall_of_one_pixel_in_a_finer_mask_casts_a_shadow(model):
    walls, nothing = np.zeros((5, 256, 256), bool), np.zeros((5, 64, 64), bool)
    walls[range(1, 5), :, range(128, 132)] = True
    behind = model.predict(nothing * 1.0, nothing, walls, transmitter=(32, 20), power_db=0).db[:, 32, 40]
    assert (behind[1:] < behind[0] - 5).all()


def test_a_transmitter_and_its_power_need_no_samples_and_samples_refine_that_map(model, street):
    maps = street[0]
    told = {"building": maps.building, "transmitter": maps.transmitter, "power_db": 0}
    errors = [rmse(model.predict(maps.db, draw(maps.db, count), **told).db - maps.db) for count in (0, 10, 100)]
    assert 4 > errors[0] > errors[1] > errors[2]
    with pytest.raises(rme_jax.InputError, match="no samples, so it needs power_db="):
        model.predict(maps.db, draw(maps.db, 0), **told | {"power_db": None})


def test_in_the_open_the_level_follows_the_power_and_the_frequency(model):
    nothing = np.zeros((64, 64), bool)
    distance_m = 4 * np.hypot(*(np.indices((64, 64)) - 30))
    out = model.predict(nothing * 1.0, nothing, nothing, transmitter=(30, 30), power_db=23, frequency_mhz=590)
    expected = 23 - (47.87 - 20) - 25 * np.log10(distance_m.clip(1))
    assert np.abs(out.db - expected)[distance_m > 8].max() < 1.5


def test_one_sample_at_a_known_transmitter_gives_the_whole_map(model, street):
    maps = street[0]
    sampled = np.zeros_like(maps.building)
    sampled[np.arange(24), *maps.transmitter.round().astype(int).T] = True
    maps, sampled = (maps.read(usable := np.flatnonzero(np.isfinite(maps.db[sampled]))), sampled[usable])
    assert rmse(model.predict(maps.db, sampled, maps.building, transmitter=maps.transmitter).db - maps.db) < 4.5


def test_few_samples_gain_from_reciprocity_and_from_the_power(street):
    maps = street[0].read(np.arange(72) % 24)
    arrays = maps.db, draw(maps.db, 12), maps.building
    first, second = (rmse(rme_jax.load(name).predict(*arrays).db - maps.db) for name in ("pretrained-1", "pretrained"))
    assert rmse(rme_jax.load().predict(*arrays, power_db=0).db - maps.db) < second < 0.95 * first


def test_readings_overrule_a_wrong_power(model, street):
    maps, sampled = street
    unknown, wrong = (model.predict(maps.db, sampled, maps.building, power_db=db).db - maps.db for db in (None, 30))
    assert rmse(wrong) < 1.15 * rmse(unknown)


def test_a_finer_mask_lowers_the_error(street):
    (maps, sampled), model = street, rme_jax.load()
    coarse, fine = (model.predict(maps.db, sampled, mask).db - maps.db for mask in (maps.building, maps.fine_building))
    assert rmse(fine) < 0.92 * rmse(coarse)


def test_two_transmitters_are_fitted_as_two_whether_known_or_not(model, street):
    maps = street[0]
    db = 10 * np.log10(10 ** (maps.db[::2] / 10) + 10 ** (maps.db[1::2] / 10))
    arrays, true = (db, draw(db, 80), maps.building[::2]), maps.transmitter.reshape(12, 2, 2)
    found, told, half = (model.predict(*arrays, transmitter=given) for given in (None, true, true[:, 0]))
    missed = np.fmin.reduce(np.linalg.norm(found.sources[:, :, None] - true[:, None], axis=-1), axis=1)
    assert (missed.max(1) < 1.5).sum() >= 6
    np.testing.assert_array_equal(told.sources[:, :2], true)
    assert max(rmse(told.db - db), rmse(found.db - db)) < 0.8 * rmse(half.db - db)
    alone = model.predict(maps.db, street[1], maps.building)
    assert np.isfinite(alone.sources[:, 1, 0]).sum() <= 2


@pytest.mark.parametrize("count", [5, MAX_READINGS, 700])
def test_the_chosen_readings_ignore_order_and_padding_and_keep_the_strongest(count):
    rng = np.random.default_rng(count)
    cell, value = np.stack(np.divmod(rng.choice(4096, count, replace=False), 64), -1), rng.normal(size=count)

    def chosen(order, padding):
        padded = (np.pad(cell[order], ((0, padding), (0, 0))), np.pad(value[order], (0, padding), constant_values=9))
        readings = choose_samples(Samples(*map(jnp.asarray, (*padded, np.arange(count + padding) < count))))
        return np.asarray(readings.db)[np.asarray(readings.valid)]

    first = chosen(np.arange(count), 0)
    np.testing.assert_array_equal(first, chosen(rng.permutation(count), 200))
    assert len(first) == min(count, MAX_READINGS)
    assert first.max() == np.float32(value.max())
