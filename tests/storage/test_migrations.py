import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rme_jax
from rme_jax import config
from rme_jax.nets import STAGE1, ModelSpec
from rme_jax.propagation.constants import released_stage
from rme_jax.storage import migrations, shipped
from rme_jax.storage.saved import load_trained
from rme_jax.storage.weights import save_weights
from rme_jax.training.loop import train_and_evaluate

STORED = Path(__file__).parents[1] / "stored" / "1"


@pytest.mark.parametrize("name", [name for name in config.preset_names() if not name.startswith(("walls", "radio"))])
def test_format_1_of_every_preset_becomes_the_model_that_it_was(name, monkeypatch):
    monkeypatch.setitem(STAGE1, "propagation", STAGE1["propagation"].changed(released_stage(1)))
    settings = config.preset(name)
    spec, record = config.model_spec(settings), json.loads((STORED / "run" / "run.json").read_text())
    record["model"] |= settings.model.to_dict() | {"head": spec.stage2.settings["head"], "map_shape": [64, 64]}
    assert ModelSpec.from_record(migrations.upgraded(record | {"step": 4})["model"]) == spec


def test_old_files_keep_their_stage_and_base_when_newer_ones_ship(tmp_path, monkeypatch):
    names = ("propagation_run", "pretrained_adapter.npz")
    before = [load_trained(STORED / name) for name in names]
    assert before[1].builds_on == before[1].config["init_from"] == "pretrained-1"

    constants = STAGE1["propagation"].settings["constants"].unfreeze()
    constants["physics"]["exponent_db"] = 30.0
    monkeypatch.setitem(
        STAGE1, "propagation", STAGE1["propagation"].changed({"constants": constants, "channels": ["std"]})
    )
    monkeypatch.setattr(shipped, "FOLDER", shutil.copytree(shipped.FOLDER, tmp_path / "shipped"))
    shutil.copy(STORED / "weights.npz", shipped.FOLDER / "pretrained-10.npz")
    assert load_trained("pretrained").builds_on == "pretrained-10"
    assert ModelSpec.of("propagation_unet").channels == ("std",)
    for name, model in zip(names, before, strict=True):
        assert load_trained(STORED / name).spec == model.spec
        np.testing.assert_equal(load_trained(STORED / name).variables, model.variables)


def test_a_run_on_the_bare_name_records_its_version_and_resumes_on_it(
    tiny_run, tiny_config, tmp_path, monkeypatch, no_pictures
):
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    save_weights(tmp_path / "pretrained-1.npz", load_trained(tiny_run))
    settings = {"init_from": "pretrained", "lora.rank": 1, "train.steps": 1}
    run = train_and_evaluate(tiny_config(settings), tmp_path / "run")
    shutil.copy(STORED / "weights.npz", tmp_path / "pretrained-2.npz")
    train_and_evaluate(tiny_config(settings | {"train.steps": 2}), run)
    assert [load_trained(path).builds_on for path in (run / "checkpoints" / "2", run / "adapter.npz")] == [
        "pretrained-1"
    ] * 2


def test_a_later_version_and_a_renamed_key_still_open_and_resume_a_run(tiny_run, tiny_config, tmp_path, monkeypatch):
    def next_version(record):
        record["config"]["train"]["flips"] = record["config"]["train"].pop("augment")
        return record

    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, next_version])
    run = shutil.copytree(tiny_run, tmp_path / "run")
    for path in (STORED / "weights.npz", run):
        record = rme_jax.load(path).trained.record()
        assert (record["format_version"], record["config"]["train"]["flips"]) == (3, True)
    monkeypatch.setitem(config.RENAMED, "train.flips", "train.augment")
    assert train_and_evaluate(tiny_config(), run) == run
    assert config.load_config("unet", ["--config.train.flips=false"]).train.augment is False
