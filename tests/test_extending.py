"""The examples of docs/extending.md, and what else a stage from outside may count on."""

import json
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rme_jax
from rme_jax import InputError
from rme_jax.cli.main import main
from rme_jax.config import checked, flatten, load_config, preset, update
from rme_jax.evaluation import evaluate
from rme_jax.nets import (
    STAGE1,
    STAGE2,
    Estimate,
    ModelSpec,
    Prediction,
    Stage1Traits,
    published_estimate,
    rasterize,
    stored,
)
from rme_jax.storage.metrics import read_metrics
from rme_jax.training.loop import train_and_evaluate

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text()
STAGES, OWN_STEP, GRADIENTS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
COMMANDS = [shlex.split(line)[1:] for line in re.findall(r"^rme .*", PAGE, re.MULTILINE)]
SHORT = ["--config.train.steps=6", "--config.train.batch_size=3", "--config.train.log_every=1"]
BUILT_IN = dict(STAGE1), dict(STAGE2)


def forget():
    """As in a new process."""
    sys.modules.pop("my_stages", None)
    for registry, built_in in zip((STAGE1, STAGE2), BUILT_IN, strict=True):
        registry.clear()
        registry.update(built_in)


@pytest.fixture(autouse=True)
def folder(maps_path, tmp_path, monkeypatch, no_pictures):
    shutil.copy(maps_path, tmp_path / "maps.npz")
    (tmp_path / "my_stages.py").write_text(STAGES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    forget()


def install(entry):
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("mine-1.dist-info/entry_points.txt").write_text(f"[rme_jax.stages]\nmine = {entry}\n")
    sys.path.append(str(Path.cwd()))


def test_stages_from_outside_train_evaluate_and_export_and_loading_runs_none_of_their_code(capsys):
    for command in COMMANDS:
        forget()
        main(command + SHORT * (command[0] == "train"))
    best = min(row.get("val_rmse_db", np.inf) for row in read_metrics(Path("runs/idw")))
    assert f"{best:.3f}" in capsys.readouterr().out

    forget()
    for model in ("runs/idw", "idw.npz"):
        with pytest.raises(InputError, match=r"idw.*: its stage 'idw' is unknown: import my_stages first"):
            rme_jax.load(model)
    assert "my_stages" not in sys.modules

    install("my_stages")
    trained = rme_jax.load("idw.npz").trained
    assert trained.spec.build().stage1.power == 3
    assert trained.variables["batch_stats"] == {}
    with pytest.raises(SystemExit, match=r"model\.idw\.power is 3\.0 there and 2\.0 here"):
        main(["train", "--config=idw_residual", "--config.data.path=maps.npz", "--workdir=runs/idw", *SHORT])


def test_an_entry_point_brings_keys_that_are_checked_and_leave_with_their_stage():
    install("my_stages")
    config = load_config("idw_unet", ["--config.model.idw.power=4"])
    assert repr(config.model.idw.power) == "4.0"
    assert flatten(update(config, {"model.name": "unet"})) == flatten(preset("unet"))
    for argument, message in [("power=-1", "must be positive"), ("powr=1", r"did you mean model\.idw\.power")]:
        with pytest.raises(InputError, match=message):
            checked(load_config("idw_unet", [f"--config.model.idw.{argument}"]))


def test_what_cannot_be_imported_is_named():
    with pytest.raises(SystemExit, match=r"^rme train: --import=my_stage failed: ModuleNotFoundError[^\n]*$"):
        main(["train", "--import=my_stage"])
    install("my_stage")
    with pytest.raises(InputError, match="entry point my_stage of"):
        preset("idw_unet")


def test_dropout_differs_by_step_and_fine_tuning_freezes_flaxs_own_batch_norm(tiny_config):
    @STAGE2.register("noisy")
    class Noisy(nn.Module):
        @nn.compact
        def __call__(self, estimate, *, train, valid):
            x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(estimate.channels)
            # The deviation's loss term then shows what was dropped, whichever maps the step has.
            kept = nn.Dropout(0.5, deterministic=not train)(jnp.ones(64)).mean()
            return Prediction(x[..., 0], estimate.dense, jnp.full_like(estimate.dense, 1e3) * kept)

    settings = {"model.name": "noisy", "train.steps": 4, "train.log_every": 1, "optimizer.learning_rate": 0}
    run = train_and_evaluate(tiny_config(settings | {"loss.free_space_only": False}), "run")
    assert len({round(row["std"], 3) for row in read_metrics(run)}) > 2
    tuned = train_and_evaluate(tiny_config(settings | {"init_from": "run"}), "tuned")
    before, after = (rme_jax.load(path / "checkpoints" / "4").trained.variables for path in (run, tuned))
    assert before["batch_stats"]["stage2"]["BatchNorm_0"]["mean"].all()
    np.testing.assert_equal(after, before)


def test_a_model_keeps_its_stored_constants_and_refuses_other_channels():
    def register(offset):
        @STAGE1.register("flat")
        class Flat(nn.Module):
            constants: Mapping = stored({"offset": [offset]})

            def __call__(self, observation, *, train):
                dense = observation.building + self.constants["offset"][0]
                return Estimate(dense, dense[..., None])

    register(0.5)
    record = ModelSpec.of("flat_unet").record()
    register(0.7)
    assert ModelSpec.from_record(record).build().stage1.constants["offset"] == (0.5,)
    with pytest.raises(InputError, match="trained on the channels"):
        ModelSpec.from_record(record | {"channels": ["dense"]})
    with pytest.raises(InputError, match="gives 1 channels, but its traits name 3"):
        ModelSpec.of("flat_unet").initialize(jax.random.key(0))
    with pytest.raises(InputError, match=r"taken by rme_jax\.nets\.mae"):
        STAGE1.register("mae")(STAGE1["flat"].kind)


def test_format_1_weights_of_a_stage_that_a_user_added_open_once_it_is_registered(make_maps):
    stored_file = Path(__file__).parent / "stored" / "1" / "weights.npz"
    with np.load(stored_file) as file:
        record = json.loads(file["record.json"].item())
        record["model"] |= {"name": "scaled_unet", "factor": 1.0}
        np.savez("old.npz", **dict(file) | {"record.json": json.dumps(record)})
    with pytest.raises(InputError, match="its stage 'scaled' is unknown"):
        rme_jax.load("old.npz")

    @STAGE1.register("scaled", section=False)
    class Scaled(nn.Module):
        factor: float = 9.0

        def __call__(self, observation, *, train):
            values, sampled = rasterize(observation.samples, observation.building.shape[1:])
            return published_estimate(self.factor * values, sampled, observation.building)

    maps = make_maps(samples=(5, 24))
    ours, plain = (
        rme_jax.load(path).predict(maps.db, maps.sampled, maps.building) for path in ("old.npz", stored_file)
    )
    np.testing.assert_allclose(ours.db, plain.db, atol=1e-3)


def test_a_train_step_of_ones_own_learns_and_gives_a_model():
    exec(OWN_STEP, names := {})
    assert names["losses"][-1] < 0.3 * names["losses"][0]
    saved_db = evaluate("weights.npz", names["maps"])[0].scores["mae_db"]
    assert saved_db * names["counted"].mean() == pytest.approx(99.16 * names["losses"][-1], rel=0.1)


def test_the_gradient_of_pretrained_is_that_of_finite_differences():
    exec(GRADIENTS, names := {})
    both, seen, influence = names["with_gradient"], names["observation"], names["influence"][0]
    assert influence.sum() == pytest.approx(1, abs=1e-3)
    values, seen = seen.samples.value, seen._replace(transmitter=jnp.array([[3.0, 4.0]]))  # a search would jump
    influence, steps = both(values, seen)[1][0], 3e-5 * np.eye(len(influence), dtype=np.float32)
    differences = np.array([(both(values + step, seen)[0] - both(values - step, seen)[0]) / 6e-5 for step in steps])
    assert np.median(np.abs(influence - differences)) < 0.1 * np.abs(differences).mean()
    for changes in ({"building": seen.building & False}, {}):
        assert both(values, seen._replace(**changes))[1].sum() == pytest.approx(1, abs=1e-3)


def test_interpolation_has_the_gradients_that_the_page_says(make_maps):
    maps = make_maps(1, samples=(9, 9))
    for name, differentiate in (("nearest", jax.jacrev), ("linear", jax.jacfwd)):
        model = rme_jax.load(name)
        seen = model.observe(maps.db, maps.sampled, maps.building)

        def dense(values, model=model, seen=seen):
            return model.apply(seen._replace(samples=seen.samples._replace(value=values))).final

        weights = jax.jit(differentiate(dense))(seen.samples.value)  # of each sample in each cell
        np.testing.assert_allclose((weights * seen.samples.value).sum((-2, -1)), dense(seen.samples.value), atol=1e-5)
    with pytest.raises(InputError, match="kriging does not run in JAX"):
        rme_jax.load("kriging").observe(maps.db, maps.sampled, maps.building)


def dense_stage(name, layer, **options):
    @STAGE2.register(name, **options)
    class Own(nn.Module):
        @nn.compact
        def __call__(self, estimate, *, train, valid):
            return Prediction(layer(self, estimate.channels, train)[..., 0], estimate.dense)


@pytest.mark.parametrize(
    "layer",
    [
        lambda own, x, train: nn.Dense(1, name="scale_0.5")(x),
        lambda own, x, train: x * own.param("w", lambda key: [jnp.ones(1), jnp.ones(1)])[0],
    ],
)
def test_variables_that_could_not_be_stored_are_refused_before_training(layer):
    dense_stage("odd", layer)
    with pytest.raises(InputError, match="single arrays, named without a dot"):
        ModelSpec.of("odd").initialize(jax.random.key(0))


def test_fine_tuning_freezes_statistics_that_a_stage_writes_itself(tiny_config):
    def layer(own, x, train):
        steps = own.variable("batch_stats", "steps", jnp.zeros, ())
        if train:
            steps.value += 1
        return x * own.param("gain", nn.initializers.ones, ())

    dense_stage("counts", layer)
    settings = {"model.name": "counts", "train.steps": 2}
    train_and_evaluate(tiny_config(settings), "run")
    tuned = train_and_evaluate(tiny_config(settings | {"init_from": "run"}), "tuned")
    assert rme_jax.load(tuned / "checkpoints" / "2").trained.variables["batch_stats"]["stage2"]["steps"] == 2
    with pytest.raises(InputError, match="named kernel, and this model has none"):
        train_and_evaluate(tiny_config(settings | {"init_from": "run", "lora.rank": 2}), "lora")


@pytest.mark.parametrize(("name", "section"), [("flat", False), ("features", True), ("layers", True), ("same", True)])
def test_keys_that_would_overwrite_others_are_refused(name, section):
    @STAGE1.register("same")
    class First(nn.Module):
        depth: int = 3

    class Second(nn.Module):
        depth: int = 2

    with pytest.raises(InputError, match="of Second clashes with an existing model"):
        STAGE2.register(name, section)(Second)


def test_a_stage_1_that_is_always_told_the_transmitter_is_validated_with_it_also_when_fine_tuned(tiny_config):
    @STAGE1.register("told")
    class Told(nn.Module):
        traits = Stage1Traits(reads=("transmitter",))

        def __call__(self, observation, *, train):
            dense = jnp.isnan(observation.transmitter[:, :1, None]) * 100.0 + 0.5 * ~observation.building
            return published_estimate(dense, observation.building, observation.building)

    dense_stage("gain", lambda own, x, train: x * own.param("gain", nn.initializers.ones, ()))
    settings = {"model.name": "told_gain", "train.steps": 1, "optimizer.learning_rate": 0}
    for run, changes in {"run": {"train.known_transmitter_share": 1}, "tuned": {"init_from": "run"}}.items():
        assert read_metrics(train_and_evaluate(tiny_config(settings | changes), run))[-1]["val_rmse_db"] < 99
        with pytest.raises(InputError, match="needs transmitter="):
            evaluate(run, "maps.npz")


def test_a_layer_that_the_model_was_not_given_is_named():
    @STAGE1.register("hilly")
    class Hilly(nn.Module):
        def __call__(self, observation, *, train):
            return observation.layers["height"]

    with pytest.raises(InputError, match=r"looks up 'height'.*model\.layers"):
        ModelSpec.of("hilly_unet").initialize(jax.random.key(0))
