import dataclasses

import numpy as np
import pytest

from rme_jax import InputError
from rme_jax.data.maps_file import save_maps
from rme_jax.data.sampling import Sampling
from rme_jax.training.datasets import most_samples, open_datasets


def test_validation_holds_out_whole_cities_whatever_the_seed(tiny_config):
    data, other = (open_datasets(tiny_config({"data.val_share": 0.34, "seed": seed})) for seed in (0, 1))
    assert (len(data.train), len(data.validation)) == (8, 4)
    assert not set(data.train.city) & set(data.validation.city)
    assert data.fingerprint() == other.fingerprint()


def test_pre_sampled_maps_keep_their_samples_unless_resampled(tiny_config, sampled_maps_path, make_maps):
    original = make_maps(seed=1, samples=(5, 24))
    paths = {"data.val_path": sampled_maps_path, "data.val_maps": 6, "train.min_samples": 24}
    np.testing.assert_array_equal(open_datasets(tiny_config(paths)).validation.sampled, original.sampled[::2])
    assert set(open_datasets(tiny_config(paths | {"data.resample": True})).validation.sampled.sum((1, 2))) == {24}
    assert most_samples(original, Sampling()) == original.sampled.sum((1, 2)).max()


def test_validating_on_the_training_maps_is_refused(tiny_config, maps_path):
    with pytest.raises(InputError, match="is the training data"):
        open_datasets(tiny_config({"data.val_path": maps_path}))


def test_a_model_cannot_claim_buildings_that_it_never_saw(tiny_config, make_maps, tmp_path):
    maps = make_maps()
    save_maps(tmp_path / "maps.npz", dataclasses.replace(maps, db=np.where(maps.building, np.nan, maps.db)))
    with pytest.raises(InputError, match="no levels inside buildings"):
        open_datasets(tiny_config({"data.path": tmp_path / "maps.npz", "loss.free_space_only": False}))


def test_further_maps_lose_the_held_out_cities_however_they_are_numbered(tiny_config, make_maps, tmp_path):
    maps = make_maps()
    save_maps(path := tmp_path / "again.npz", dataclasses.replace(maps, city=100 - maps.city))
    data = open_datasets(tiny_config({"data.more": str(path)}))
    np.testing.assert_array_equal(data.more[0].db, data.train.db)
