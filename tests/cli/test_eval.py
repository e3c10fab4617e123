import dataclasses
import json

import pytest

from rme_jax.cli.main import main
from rme_jax.data.maps_file import save_maps
from rme_jax.storage.metrics import read_metrics
from rme_jax.storage.saved import load_trained
from rme_jax.storage.weights import save_weights


def scores(tmp_path, *flags):
    main(["eval", "--plots=", f"--json={tmp_path / 'scores.json'}", *flags])
    return json.loads((tmp_path / "scores.json").read_text())


def test_a_run_is_compared_on_its_own_validation_set(tiny_run, tmp_path, capsys):
    written = scores(tmp_path, f"--model={tiny_run}", "--model=kriging", f"--plots={tmp_path}")
    best = min(row["val_rmse_db"] for row in read_metrics(tiny_run) if "val_rmse_db" in row)
    assert written["rmse_db"] == pytest.approx(best, rel=1e-4)
    assert [row["model"] for row in written["models"]] == [str(tiny_run), "kriging"]
    printed = capsys.readouterr().out
    assert all(f"{row['rmse_db']:.3f}" in printed for row in written["models"])
    assert {"curves.png", "panels-2-kriging.png"} < {path.name for path in tmp_path.iterdir()}


def test_runs_with_other_data_are_not_scored_on_the_first_ones_split(tiny_run, tmp_path):
    trained = load_trained(tiny_run)
    trained.config["data"]["val_share"] = 0.5
    save_weights(tmp_path / "other.npz", dataclasses.replace(trained, data={}))
    assert scores(tmp_path, f"--model={tmp_path / 'other.npz'}")["samples"].startswith("5-24")
    with pytest.raises(SystemExit, match="--data is needed: the runs had other data"):
        scores(tmp_path, f"--model={tiny_run}", f"--model={tmp_path / 'other.npz'}")


def test_sample_flags_redraw_pre_sampled_maps(sampled_maps_path, tmp_path):
    flags = ["--model=kriging", f"--data={sampled_maps_path}"]
    assert scores(tmp_path, *flags)["by_samples"][-1]["max_samples"] <= 24
    (group,) = scores(tmp_path, *flags, "--min_samples=30", "--max_samples=30")["by_samples"]
    assert (group["min_samples"], group["maps"]) == (30, 12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max_samples=999"], "map 0: 999 samples"),
        (["--batch_size=0"], "batch size"),
        (["--split=test"], "no split"),
        (["--data="], "--data is needed"),
    ],
)
def test_bad_flags_end_in_one_line(maps_path, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=f"^rme eval: [^\n]*{message}[^\n]*$"):
        scores(tmp_path, "--model=kriging", f"--data={maps_path}", *flags)


def test_a_runs_validation_set_is_refused_once_its_file_has_changed(tiny_run, make_maps, tmp_path):
    trained = load_trained(tiny_run)
    trained.config["data"]["path"] = str(tmp_path / "maps.npz")
    save_weights(tmp_path / "new.npz", trained)
    save_weights(tmp_path / "old.npz", dataclasses.replace(trained, data={}))
    save_maps(tmp_path / "maps.npz", make_maps())
    assert scores(tmp_path, f"--model={tmp_path / 'new.npz'}")["data"] == "the run's validation set"
    assert "not confirmed" in scores(tmp_path, f"--model={tmp_path / 'old.npz'}")["data"]
    save_maps(tmp_path / "maps.npz", make_maps(20))
    with pytest.raises(SystemExit, match=r"maps\.npz is not what the run validated on"):
        scores(tmp_path, f"--model={tmp_path / 'new.npz'}")


def test_buildings_are_scored_only_for_a_model_that_learned_them(tiny_run, tmp_path):
    with pytest.raises(SystemExit, match="has not learned the cells in buildings"):
        scores(tmp_path, f"--model={tiny_run}", "--all_cells")
    trained = load_trained(tiny_run)
    trained.config["loss"]["free_space_only"] = False
    save_weights(tmp_path / "all.npz", trained)
    assert scores(tmp_path, f"--model={tmp_path / 'all.npz'}", "--all_cells")["cells"] == "all cells"


def test_a_run_that_trained_from_zero_samples_gets_at_least_one_unless_it_is_told_more(tiny_run, maps_path, tmp_path):
    trained = load_trained(tiny_run)
    trained.config["train"].update(min_samples=0, max_samples=1)
    save_weights(tmp_path / "few.npz", trained)
    assert scores(tmp_path, f"--model={tmp_path / 'few.npz'}", f"--data={maps_path}")["samples"].startswith("1 samples")
