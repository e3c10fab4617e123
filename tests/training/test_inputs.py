"""Layers and the transmitter, from a maps file to the model."""

import contextlib
import dataclasses

import numpy as np
import pytest

import rme_jax
from rme_jax import InputError
from rme_jax.data.maps_file import load_maps, save_maps
from rme_jax.data.sampling import Sampling
from rme_jax.evaluation import evaluate, format_table
from rme_jax.storage.metrics import read_metrics
from rme_jax.training.datasets import open_datasets
from rme_jax.training.loop import train_and_evaluate
from rme_jax.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_pictures")

TOLD = {"model.layers": "height", "train.known_transmitter_share": 1.0}


@pytest.fixture(scope="module")
def hilly(make_maps, tmp_path_factory):
    """Maps whose level also follows a layer that nothing else tells."""
    maps = make_maps(48, samples=(2, 3))
    height = np.random.default_rng(0).uniform(0, 20, maps.db.shape).astype(np.float32)
    path = tmp_path_factory.mktemp("hilly") / "maps.npz"
    save_maps(path, dataclasses.replace(maps, db=maps.db + height - 20, layers={"height": height}))
    return path


def test_a_model_gains_a_layer_and_a_transmitter_channel_unharmed_and_learns_both(
    tiny_run, tiny_config, hilly, tmp_path
):
    settings = {"init_from": tiny_run, "data.path": hilly, "train.freeze_batch_stats": False, "train.keep_every": 600}
    steps = {"train.steps": 600, "train.eval_every": 600, "train.log_every": 600, "train.batch_size": 4}
    run = train_and_evaluate(tiny_config(TOLD | settings | steps), tmp_path)
    maps, model = load_maps(hilly, ["height"]), rme_jax.load(run)
    arrays, given = (maps.db, maps.sampled, maps.building), {"transmitter": maps.transmitter, "layers": maps.layers}
    assert model.reads == ("height", "transmitter")
    start = rme_jax.load(run / "checkpoints" / "0").predict(*arrays, **given)
    np.testing.assert_allclose(start.db, rme_jax.load(tiny_run).predict(*arrays).db, atol=1e-3)

    def error(**changes):
        return np.sqrt(np.nanmean((model.predict(*arrays, **given | changes).db - maps.db) ** 2))

    assert error() < 0.7 * error(transmitter=maps.transmitter[::-1])
    assert error() < 0.7 * error(layers={"height": maps.layers["height"][::-1]})
    assert read_metrics(run)[-1]["val_rmse_db"] < 1.3 * error()

    for changes, message in [
        ({"transmitter": None}, "needs transmitter="),
        ({"layers": None}, "reads the layer 'height'"),
        ({"layers": {**maps.layers, "trees": maps.db}}, "does not read the trees"),
        ({"layers": {"height": np.full((16, 16), np.nan)}}, "map 0, row 0, column 0: the layer height is NaN"),
        ({"layers": {"height": np.zeros((8, 8))}}, "height has shape"),
    ]:
        with pytest.raises(InputError, match=message):
            error(**changes)

    results = evaluate([model, tiny_run], hilly, known_transmitter=True)
    assert results[0].scores["rmse_db"] == pytest.approx(error(), rel=1e-3)
    assert [result.to_json()["ignored"] for result in results] == [[], ["height", "transmitter"]]
    assert f"{tiny_run} does not read the height or the transmitter" in format_table(results)
    with pytest.raises(InputError, match="init_from reads the layer height"):
        train_and_evaluate(
            tiny_config({"init_from": run, "model.layers": "cell", "data.path": _with_cell(hilly)}), run / "b"
        )


def _with_cell(path):
    maps = load_maps(path, ["height"])
    save_maps(other := path.with_name("other.npz"), dataclasses.replace(maps, layers={"cell": maps.layers["height"]}))
    return other


@pytest.mark.parametrize("name", ["run", "kriging", "linear"])
def test_a_transmitter_that_would_not_be_read_is_refused(name, tiny_run, make_maps):
    maps, model = make_maps(samples=(5, 5)), rme_jax.load(tiny_run if name == "run" else name)
    with pytest.raises(InputError, match="does not read the transmitter"):
        model.predict(maps.db, maps.sampled, maps.building, transmitter=(3, 4))


def test_training_refuses_inputs_that_the_maps_lack(tiny_config, tiny_run, hilly, make_maps, tmp_path):
    save_maps(tmp_path / "bare.npz", dataclasses.replace(make_maps(), transmitter=None))
    for changes, message in [
        ({"train.known_transmitter_share": 0.5, "data.path": tmp_path / "bare.npz"}, "do not say where"),
        ({"train.known_power_share": 0.5}, "have no power_db"),
        ({"train.fine_building": True}, "no finer mask"),
        ({"train.min_samples": 0, "model.name": "mae_unet"}, "mae_unet needs samples"),
        ({"train.min_samples": 0, "data.path": tmp_path / "bare.npz"}, "need a transmitter"),
        ({"fresh_stage1": True}, "needs init_from"),
        ({"model.layers": "height"}, "complete.npz: the model reads the layer 'height'"),
        ({"model.layers": "db"}, "cannot be named db"),
        ({"model.layers": "height", "data.path": ""}, "simulated maps have no layers"),
        (TOLD | {"data.path": hilly, "init_from": tiny_run, "lora.rank": 1}, "LoRA cannot add the channel"),
    ]:
        with pytest.raises(InputError, match=message):
            train_and_evaluate(tiny_config(changes), tmp_path / "run")


def test_a_unet_learns_maps_without_samples_and_others_refuse_them(tiny_config, tiny_run, make_maps, tmp_path):
    save_maps(tmp_path / "maps.npz", make_maps(48))
    settings = {"train.min_samples": 0, "train.max_samples": 0, "data.path": tmp_path / "maps.npz"}
    steps = {f"train.{key}": 300 for key in ("steps", "eval_every", "log_every")}
    model, maps = rme_jax.load(train_and_evaluate(tiny_config(settings | steps), tmp_path / "run")), make_maps(seed=3)
    (result,) = evaluate(model, maps, sampling=Sampling(0, 0), known_transmitter=True)
    assert result.scores["rmse_db"] < 0.5 * maps.db[~maps.building].std()
    for other, told, message in [(model, False, "needs transmitter="), (tiny_run, True, "model needs some")]:
        with pytest.raises(InputError, match=f"map 0: there are no samples.*{message}"):
            evaluate(other, maps, sampling=Sampling(0, 0), known_transmitter=told)


def test_further_sets_take_turns_by_their_cells_without_the_validation_cities(tiny_config, make_maps, tmp_path):
    save_maps(tmp_path / "Wide.npz", make_maps(12, (16, 48), seed=5))
    config = tiny_config({"data.more": str(tmp_path / "Wide.npz"), "train.steps": 100, "train.batch_size": 6})
    data = open_datasets(config)
    assert len(data.more[0]) == 10 and not set(data.more[0].city) & set(data.validation.city)
    with contextlib.closing(Trainer.create(config, data)) as trainer:
        calls = list(trainer.calls())
        assert [span.start for _, span, _ in calls] == list(range(100))
        wide = [work for _, _, work in calls if work.maps["db"].shape[-1] == 48]
        assert 73 <= len(wide) <= 77 and wide[0].valid.sum() == 2
        for train_step, _, work in calls[:4]:
            trainer.state, metrics = train_step(trainer.state, work)
            assert np.isfinite(metrics["loss"]).all()
