import dataclasses

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from rme_jax import InputError, load
from rme_jax.evaluation import evaluate, format_table, radiounet


def test_the_scale_is_radiounets():
    grey = np.array([0, 51, 52, 153, 255])
    np.testing.assert_allclose(radiounet.to_scale(-147 + 99.16 * grey / 255), [0, 0, 1 / 204, 0.5, 1], atol=1e-9)


def test_scores_count_all_pixels_and_match_scikit_image(make_maps):
    maps = make_maps(shape=(24, 31), samples=(20, 30))
    walls = np.roll(maps.building, 1, axis=1) & ~maps.building & ~maps.sampled
    walls[:, 0] = False
    maps.db[walls] = np.nan
    (result,) = evaluate("nearest", maps, metrics="radiounet")
    target = np.where(walls, 0, np.maximum((maps.db + 147) / 99.16 - 0.2, 0) / 0.8)
    guess = load("nearest").predict(maps.db, maps.sampled, maps.building).db
    guess = np.where(maps.building, 0, ((guess + 147) / 99.16 - 0.2) / 0.8)
    pairs = list(zip(target, guess, strict=True))
    expected = {
        "radiounet_rmse": np.sqrt(np.mean((guess - target) ** 2)),
        "radiounet_nmse": np.mean((guess - target) ** 2) / np.mean(target**2),
        "ssim": np.mean([structural_similarity(*pair, data_range=1) for pair in pairs]),
        "psnr_db": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in pairs]),
    }
    assert {name: result.scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert format_table([result]).splitlines()[0].count("NMSE") == 1
    assert "24x31, so the scores do not compare" in format_table([result])


@pytest.mark.parametrize(("change", "message"), [(np.nan, "a level in all open ground"), (40, "for gains up to")])
def test_maps_that_are_not_complete_gains_are_refused(make_maps, change, message):
    maps = make_maps()
    maps = dataclasses.replace(maps, db=maps.db + np.float32(np.where(np.arange(16) < 8, 0, change)))
    with pytest.raises(InputError, match=message):
        evaluate("kriging", maps, metrics="radiounet")


def test_levels_of_another_power_are_no_gains(make_maps):
    with pytest.raises(InputError, match="power_db of these maps is not 0"):
        evaluate("kriging", dataclasses.replace(make_maps(), power_db=np.full(12, -30, "f4")), metrics="radiounet")
