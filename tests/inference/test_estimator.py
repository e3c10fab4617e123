import dataclasses

import jax
import numpy as np
import pytest
from scipy.interpolate import griddata

import rme_jax
from rme_jax import InputError
from rme_jax.inference.estimator import Estimator
from rme_jax.nets.model import ModelSpec
from rme_jax.storage.weights import TrainedModel


@pytest.fixture(scope="module")
def model():
    sizes = {"embed_dim": 4, "pos_dim": 4, "depth": 1, "decoder_embed_dim": 4, "decoder_depth": 1}
    spec, rng = (
        ModelSpec.of("mae_cbam", map_shape=(16, 16), features=(4,), latent_channels=4, **sizes),
        np.random.default_rng(0),
    )
    shapes = jax.eval_shape(lambda: spec.initialize(jax.random.key(0)))
    variables = {
        "params": jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes["params"]),
        "batch_stats": jax.tree.map(lambda x: np.full(x.shape, 0.1, np.float32), shapes["batch_stats"]),
    }
    return Estimator.of(TrainedModel(spec, variables, {}))


@pytest.fixture(scope="module")
def maps(make_maps):
    return make_maps(samples=(1, 60))


def test_a_map_is_predicted_alike_in_any_company_whatever_its_unsampled_cells_hold(model, maps):
    together = model.predict(maps.db, maps.sampled, maps.building)
    np.testing.assert_array_equal(np.isnan(together.db), maps.building)
    assert np.nanstd(together.dense_db, axis=0).max() > 1
    assert (together.std_db, together.transmitter) == (None, None)
    for index, junk in enumerate([np.nan, np.inf, 1e30, 0.5] * 3):
        alone = model.predict(
            np.where(maps.sampled[index], maps.db[index], junk), maps.sampled[index], maps.building[index]
        )
        np.testing.assert_allclose(alone.db, together.db[index], atol=1e-3)
        np.testing.assert_allclose(alone.dense_db, together.dense_db[index], atol=1e-3)


def test_the_padded_batches_of_an_accelerator_give_the_same_maps(model, maps, monkeypatch):
    maps = maps.read(np.flatnonzero(maps.sampled.sum((1, 2)) <= 32))
    expected = model.predict(maps.db, maps.sampled, maps.building).db
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batched = Estimator.of(model.trained).predict(maps.db, maps.sampled, maps.building).db
    np.testing.assert_allclose(batched, expected, atol=1e-3)


def test_a_model_trained_in_buildings_predicts_there(model, maps):
    trained = dataclasses.replace(model.trained, config={"loss": {"free_space_only": False}})
    assert np.isfinite(Estimator.of(trained).predict(maps.db, maps.sampled, maps.building).db).all()


def test_the_linear_baseline_is_scipys():
    db, sampled = np.zeros((9, 12)), np.zeros((9, 12), bool)
    cells, levels = np.array([[0, 1], [8, 2], [3, 11], [4, 4]]), [-60.0, -90.0, -75.0, -100.0]
    db[*cells.T], sampled[*cells.T] = levels, True
    expected = griddata(cells, levels, tuple(np.indices(db.shape)), fill_value=np.median(levels))
    np.testing.assert_allclose(rme_jax.load("linear").predict(db, sampled, db > 0).db, expected, atol=1e-3)


def test_kriging_takes_any_range_and_gives_a_deviation(maps):
    kriging = rme_jax.load("kriging")
    plain, shifted = (kriging.predict(maps.db + shift, maps.sampled, maps.building, cell_m=2) for shift in (0, 150))
    np.testing.assert_allclose(shifted.db, plain.db + 150, atol=1e-2)
    assert (plain.std_db[~maps.building] > 0).all()


def test_bad_input_names_the_map(model, maps):
    def second(array, value):
        return np.where(np.arange(len(maps))[:, None, None] == 1, value, array)

    for arguments, message in [
        ((second(maps.db, np.nan), maps.sampled, maps.building), "map 1.*NaN"),
        ((maps.db, second(maps.sampled, False), maps.building), "map 1.*no samples"),
        ((maps.db, maps.sampled, second(maps.building, True)), "map 1.*inside a building"),
        ((second(maps.db, -maps.db), maps.sampled, maps.building), "map 1.*only gives -147 to -47.84 dB"),
        (((maps.db + 147) / 99.16, maps.sampled, maps.building), r"0\.\.1 scale"),
        ((maps.db, maps.sampled[:, :8], maps.building), "shape"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(*arguments)


@pytest.mark.parametrize(("side", "message"), [(100, "at most 8192 samples"), (1600, "maps of at most")])
def test_sizes_past_the_limits_are_refused(model, side, message):
    with pytest.raises(InputError, match=message):
        model.predict(np.full((side, side), -90.0), np.ones((side, side), bool), np.zeros((side, side), bool))


def test_an_unknown_model_lists_the_choices():
    with pytest.raises(InputError, match=r"krigging: no such run.*kriging"):
        rme_jax.load("krigging")
