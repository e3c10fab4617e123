"""Files that released versions wrote. Never regenerate them: every later release must open them as they are."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import rme_jax
from rme_jax.config import preset, update
from rme_jax.data.maps_file import load_maps
from rme_jax.data.sources import open_maps
from rme_jax.storage.metrics import read_metrics
from rme_jax.training.loop import train_and_evaluate

VERSIONS = sorted((Path(__file__).parents[1] / "stored").iterdir())


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    expected = {}
    for path in Path().glob("expected*.npz"):
        with np.load(path) as file:
            expected |= file
    return expected


@pytest.mark.parametrize("model", ["run", "weights.npz", "adapter.npz", "lora_run"])
def test_models_predict_what_they_did(stored, model):
    maps = load_maps("maps.npz")
    out = rme_jax.load(model).predict(maps.db, maps.sampled, maps.building)
    np.testing.assert_allclose(out.db, stored[model], atol=1e-3)


@pytest.mark.parametrize("model", ["propagation_run", "pretrained_adapter.npz"])
def test_models_on_the_propagation_stage_predict_what_they_did(stored, model):
    """Its search amplifies rounding, so another machine may differ in a few cells."""
    maps = load_maps("maps.npz")
    out = rme_jax.load(model).predict(maps.db, maps.sampled, maps.building)
    assert np.nanmean(np.abs(out.db - stored[model])) < 0.02


SMALL = {"model.features": (4,), "model.latent_channels": 4}
ADAPTING = {"init_from": "weights.npz", "lora.rank": 1, "train.known_transmitter_share": 0.5}


@pytest.mark.parametrize(
    ("run", "name", "settings"),
    [
        ("run", "unet", SMALL),
        ("propagation_run", "propagation_unet", SMALL | {"optimizer.learning_rate": 0.02}),
        ("lora_run", "unet", ADAPTING | {"optimizer.learning_rate": 0.003}),
    ],
)
def test_a_run_resumes_with_the_command_that_began_it_and_learns_on(stored, run, name, settings):
    settings = settings | {"data.path": "maps.npz", "train.batch_size": 2, "train.steps": 60}
    train_and_evaluate(update(preset(name), settings), run)
    assert rme_jax.load(Path(run) / "checkpoints" / "60").trained.step == 60
    before, after = (row["val_rmse_db"] for row in read_metrics(Path(run)) if row["step"] in (4, 60))
    assert after < before


def test_the_propagation_stage_gives_trained_weights_the_input_they_know(stored):
    """`pretrained-1` reads all its constants and channels, so a change in their meaning shows in its map."""
    maps = load_maps("street.npz")
    out = rme_jax.load("pretrained-1").predict(maps.db, maps.sampled, maps.building)
    assert np.nanmean(np.abs(out.db - stored["pretrained"])) < 0.02


def test_a_prepared_dataset_opens_as_it_was_and_says_what_is_wrong_with_it(stored, caplog):
    maps = open_maps("dataset").read(np.arange(2))
    np.testing.assert_array_equal(maps.db, stored["dataset"])
    assert maps.power_db is maps.fine_building is None
    assert "prepare it again" in caplog.text


def test_a_kept_positioning_fit_places_scans_where_it_did(stored):
    placed = rme_jax.locate("fit.npz", "scans.csv").table
    np.testing.assert_allclose(placed[["x", "y"]].astype(float), stored["placed"], atol=0.05)
