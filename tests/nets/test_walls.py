import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rme_jax import InputError, load
from rme_jax.config import preset
from rme_jax.data.simulator import Simulation, simulate
from rme_jax.evaluation import radiounet
from rme_jax.inference.estimator import Estimator
from rme_jax.nets import Estimate, ModelSpec, Prediction, TwoStage
from rme_jax.nets.walls import _outlines
from rme_jax.scene import Batch, Observation
from rme_jax.storage.weights import TrainedModel
from rme_jax.training.losses import Loss
from rme_jax.units import Scale


def test_an_outline_is_followed_both_ways_until_its_corners():
    building = np.zeros((30, 30), bool)
    building[10:20, 5:25], building[9, 14:25] = True, True  # the roof steps up at column 14
    built, corner, features = map(np.asarray, jax.jit(_outlines)(building))
    assert (built[9, 11], built[10, 11], built[9, 5]) == (2, 4, 1)
    (index,) = np.flatnonzero((corner.T == (9, 11)).all(1))  # between the columns 10 and 11
    for way, (length, rises) in enumerate([(5, []), (13, [2])]):
        own = features[index, 77 * way :]
        drop, _, going = own[:72].reshape(24, 3).T
        assert ((going > 0).sum(), np.flatnonzero(drop < 0).tolist(), own[72]) == (length, rises, -1)


@pytest.fixture(scope="module")
def model():
    spec = ModelSpec.of("walls_unet", features=(4,), latent_channels=4, map_shape=(8, 8))
    return spec, spec.initialize(jax.random.key(0))


def test_the_map_is_the_mean_of_a_wall_and_the_level_on_radiounets_scale(model):
    spec, variables = model
    wall = jnp.broadcast_to(jnp.array([-20.0, -1, 0, 2, 20, 0, -20, 20]), (1, 8, 8))
    dense = jnp.broadcast_to(jnp.array([0.6] * 5 + [0.1] * 3), (1, 8, 8))
    estimate = Estimate(dense, jnp.zeros((1, 8, 8, len(spec.channels))), dense / 50, wall=wall)
    db = Scale().to_db(np.asarray(spec.build().apply(variables, estimate, train=False, method="refine").final))
    expected = jax.nn.sigmoid(-wall) * radiounet.to_scale(Scale().to_db(np.asarray(dense)))
    np.testing.assert_allclose(radiounet.to_scale(db), expected, atol=1e-5)
    np.testing.assert_allclose(db[0, 0, 4:], [-147, -137.084, -137.084, -147], atol=1e-3)


def test_training_flips_the_input_of_stage_2_and_flips_its_map_back(model, monkeypatch):
    spec, variables = model
    dense = jnp.arange(64.0).reshape(1, 8, 8)
    estimate, seen = Estimate(dense, dense[..., None], transmitter=jnp.ones((1, 2))), set()

    def refine(self, estimate, **_):
        seen.add(np.asarray(estimate.channels).tobytes())
        return Prediction(estimate.channels[..., 0], estimate.dense, transmitter=estimate.transmitter)

    monkeypatch.setattr(TwoStage, "estimate", lambda *_, **__: estimate)
    monkeypatch.setattr(TwoStage, "refine", refine)
    for seed in range(40):
        prediction = spec.build().apply(variables, Observation(*[None] * 4), train=True, rngs=jax.random.key(seed))
        np.testing.assert_array_equal(prediction.final, dense)
    assert len(seen) == 8


def test_the_loss_is_radiounets_error_and_knows_the_walls(model):
    building = jnp.array([[[True, False, False, False]]])
    target, final = jnp.array([[[0.0, jnp.nan, 0.6, 0.1]]]), jnp.array([[[0.1, 0.6, 0.52, 0.0]]])
    batch = Batch(Observation(None, building, None, None), target, jnp.ones(1, bool))
    loss = Loss.from_config(model[0], preset("radiomapseer").loss)
    terms = loss({}, Prediction(final, final, wall=jnp.array([[[30.0, 30, -30, -30]]])), batch)
    assert terms["radiounet"][0] == pytest.approx((0.5**2 + 0.1**2) / 4)
    assert terms["walls"][0] < 1e-6


def test_it_refuses_other_cells_powers_and_frequencies(model):
    spec, variables = model
    estimator, nothing = Estimator.of(TrainedModel(spec, variables, {})), np.zeros((8, 8), bool)
    for name, value in {"cell_m": 4, "power_db": 20, "frequency_mhz": 900}.items():
        with pytest.raises(InputError, match=f"whose {name} is .*, not {value};"):
            estimator.predict(nothing - 80.0, ~nothing, nothing, **{name: value})


def test_the_shipped_weights_need_no_samples_gain_from_some_and_take_black_ones_for_walls():
    maps, model = simulate(Simulation(64, 64, 64, cell_m=1.0, scenario="walls", seed=77)), load("radiomapseer")
    maps = maps.read(np.arange(0, 64, 8))  # one of each city
    db = np.nan_to_num(maps.db, nan=-147)
    anywhere = np.random.default_rng(0).random(db.shape) < 0.025
    anywhere[np.isnan(maps.db) & (np.cumsum(np.isnan(maps.db).reshape(8, -1), 1).reshape(db.shape) < 4)] = True

    def error(sampled, levels=db):
        out = model.predict(levels, sampled, maps.building, transmitter=maps.transmitter)
        return np.sqrt(np.mean((radiounet.to_scale(out.db) - radiounet.to_scale(db)) ** 2))

    lit = error(anywhere & (db > -147) & ~maps.building)
    assert lit < error(anywhere & False) < 0.05
    assert max(error(anywhere), error(anywhere, np.maximum(db, -127.168))) < 1.02 * lit
