import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from rme_jax.data.drawing import Drawing, choose
from rme_jax.data.sampling import Sampling
from rme_jax.scene import rasterize
from rme_jax.units import Scale


def draw(maps, **options):
    drawing = Drawing(Sampling(5, 24), Scale(), tokens=24, **options)

    @jax.jit
    def run(arrays):
        batch = drawing(arrays, jax.random.split(jax.random.key(0), len(maps)), jnp.ones(len(maps), bool))
        return batch, *rasterize(batch.observation.samples, maps.shape)

    return jax.device_get(run(maps.arrays()))


def test_every_set_of_cells_is_equally_likely():
    allowed = jnp.array([0, 1, 1, 0, 1, 1, 1, 0, 1, 1, 1], bool)
    uniform = np.random.default_rng(0).random((20_000, 7), np.float32)
    index, valid = jax.device_get(jax.jit(jax.vmap(choose, (None, None, 0)))(allowed, jnp.array(6), uniform))
    assert (valid == (np.arange(7) < 6)).all()
    chosen = np.sort(index[:, :6])
    assert (np.diff(chosen) > 0).all()
    assert np.asarray(allowed)[chosen].all()
    counts = np.unique(chosen, axis=0, return_counts=True)[1]
    assert len(counts) == 28
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("shape", "symmetries"), [((16, 16), 8), ((10, 14), 4)])
def test_a_turned_map_takes_its_samples_and_transmitter_along(make_maps, shape, symmetries):
    maps = make_maps(shape=shape, seed=2).read(np.zeros(96, int))
    batch, values, sampled = draw(maps, known_transmitter_share=0.5)
    observation = batch.observation
    assert len(np.unique(batch.target, axis=0)) == symmetries
    np.testing.assert_array_equal(observation.building, batch.target == 0)
    assert not (sampled & observation.building).any()
    np.testing.assert_array_equal(sampled.sum((1, 2)), observation.samples.valid.sum(1))
    assert (sampled.sum((1, 2)).min(), sampled.sum((1, 2)).max()) == (5, 24)
    np.testing.assert_allclose(values[sampled], batch.target[sampled], atol=1e-6)

    known = np.isfinite(observation.transmitter[:, 0])
    assert 0.3 < known.mean() < 0.7
    peak = np.column_stack(np.unravel_index(batch.target.reshape(96, -1).argmax(1), shape))
    np.testing.assert_array_equal(observation.transmitter[known], peak[known])


def test_samples_read_measured_levels_only_where_there_are_any(make_maps):
    maps = make_maps()
    measured = np.full_like(maps.db, np.nan)
    measured[1:, 4, :4] = -60
    batch, values, sampled = draw(dataclasses.replace(maps, measured=measured), augment=False)
    expected = np.isfinite(measured) & ~maps.building
    np.testing.assert_array_equal(batch.valid, expected.any((1, 2)))
    np.testing.assert_array_equal(sampled[batch.valid], expected[batch.valid])
    np.testing.assert_allclose(values[expected], Scale().to_unit(-60), atol=1e-6)
    assert np.isfinite(values).all()
    assert np.isnan(batch.observation.transmitter).all()


def test_pre_sampled_maps_show_all_their_samples_unless_they_are_sparse(make_maps):
    maps = make_maps(samples=(20, 20))
    maps.db[6:][~maps.sampled[6:]] = np.nan
    batch, _, sampled = draw(maps, augment=False)
    np.testing.assert_array_equal(sampled[:6], maps.sampled[:6])
    assert np.isfinite(batch.target[:6]).all()
    assert set((sampled & maps.sampled)[6:].sum((1, 2))) == {14}
    np.testing.assert_array_equal(np.isfinite(batch.target[6:]), (maps.sampled & ~sampled)[6:])


def test_only_a_map_that_knows_its_transmitter_and_power_goes_without_samples_and_is_told_both(make_maps):
    maps = make_maps(400)
    maps = dataclasses.replace(maps, power_db=np.float32(np.where(np.arange(400) % 2, np.nan, 7)))
    drawing = Drawing(Sampling(0, 24, log_uniform=True), Scale(), tokens=24)
    batch = jax.jit(drawing)(maps.arrays(), jax.random.split(jax.random.key(0), 400), jnp.ones(400, bool))
    empty, told = ~batch.observation.samples.valid.any(1), batch.observation.sources
    assert batch.valid.all() and 10 < empty.sum() < 45 and not empty[1::2].any()
    np.testing.assert_array_equal(told.power_db[:, 0] == 7, empty)
    np.testing.assert_array_equal(np.isfinite(told.position[:, 0, 0]), empty)
