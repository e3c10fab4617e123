import dataclasses

import numpy as np
import pytest

from rme_jax import InputError
from rme_jax.data.sampling import Sampling, freeze_samples, pose_task

EVEN = (np.arange(6000) + 0.5) / 6000


def test_counts_are_uniform_log_uniform_or_shares():
    assert np.bincount(Sampling(3, 8).count(EVEN, 0)).tolist() == [0] * 3 + [1000] * 6
    counts = Sampling(10, 999, log_uniform=True).count(EVEN, 0)
    assert (counts.min(), counts.max(), np.mean(counts < 100)) == (10, 999, 0.5)
    counts = Sampling(min_share=0.01, max_share=0.4).count(EVEN, np.int64(1000))
    assert (counts.min(), counts.max()) == (10, 400)


@pytest.mark.parametrize("bad", [(-1, 5), (6, 5), (1, 2, 0.1), (1, 2, None, 0.1), (1, 2, 0.2, 0.1), (1, 2, 0.1, 2.0)])
def test_bad_ranges_are_refused(bad):
    with pytest.raises(InputError, match="need"):
        Sampling(*bad)


def test_frozen_samples_depend_on_the_seed_and_the_map_alone(make_maps):
    maps, some = make_maps(), np.array([7, 2])
    sampled = freeze_samples(maps, Sampling(), 0, np.arange(12)).sampled
    assert not (sampled & maps.building).any()
    assert all(42 <= count <= 82 for count in sampled.sum((1, 2)))
    np.testing.assert_array_equal(freeze_samples(maps.read(some), Sampling(), 0, some).sampled, sampled[some])
    assert (freeze_samples(maps, Sampling(), 1, np.arange(12)).sampled != sampled).any()


def test_routes_give_what_they_have_but_too_few_known_cells_are_refused(make_maps):
    maps = make_maps()
    route = np.full_like(maps.db, np.nan)
    route[:, 4] = maps.db[:, 4]
    frozen = freeze_samples(dataclasses.replace(maps, measured=route), Sampling(), 0, np.arange(12))
    np.testing.assert_array_equal(frozen.sampled, np.isfinite(route) & ~maps.building)
    with pytest.raises(InputError, match=r"map \d+: 82 samples .* have a level"):
        freeze_samples(dataclasses.replace(maps, db=route), Sampling(), 0, np.arange(12))


def test_a_sparse_map_is_scored_on_samples_that_it_hides(make_maps):
    maps = make_maps(samples=(20, 20))
    sparse = dataclasses.replace(maps, db=np.where(maps.sampled, maps.db, np.nan))
    posed = pose_task(sparse, Sampling(), 0, np.arange(12))
    assert set(posed.sampled.sum((1, 2))) == {14}
    np.testing.assert_array_equal(np.isfinite(posed.db), maps.sampled & ~posed.sampled)
    np.testing.assert_array_equal(posed.measured[posed.sampled], maps.db[posed.sampled])
