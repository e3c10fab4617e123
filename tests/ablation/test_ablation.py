import json
import re
import shutil

import pytest

from rme_jax.ablation.plan import SCORES, Plan, row_folder, write_record
from rme_jax.ablation.prepare import make_plan, row_config
from rme_jax.ablation.rows import Row, all_rows, select
from rme_jax.ablation.runner import run_row, run_rows
from rme_jax.ablation.table import write_table
from rme_jax.cli.main import main
from rme_jax.config import flatten
from rme_jax.data.maps_file import load_maps
from rme_jax.errors import InputError
from rme_jax.evaluation import evaluate

TINY = {"model.features": 8, "model.latent_channels": 8, "train.batch_size": 4, "train.max_samples": 50}


@pytest.fixture
def overrides(maps_path):
    return [f"--config.{key}={value}" for key, value in {**TINY, "train.steps": 2, "data.path": maps_path}.items()]


def test_rows_share_data_and_steps_and_each_variation_changes_something():
    rows = [row for row in all_rows() if row.changes]
    configs = {row.name: flatten(row_config({"train.steps": 7}, row)) for row in rows}
    assert len({json.dumps(config) for config in configs.values()}) == len(rows)
    for key in configs["unet"]:
        if key.startswith(("data.", "optimizer.", "train.steps", "train.batch_size")):
            assert len({config[key] for config in configs.values()}) == 1, key
    assert all(configs[row.against]["model.name"] == configs[row.name]["model.name"] for row in rows if row.against)


def test_rows_are_chosen_by_name_group_or_pattern():
    names = [row.name for row in select(all_rows(), ["cbam", "published", "*moran_0*"])]
    assert (names[0], len(names), names[-1]) == ("cbam", 8, "unet+moran_0.1")
    with pytest.raises(InputError, match="no row or group 'mea_cbam'"):
        select(all_rows(), ["mea_cbam"])


def test_a_trained_row_is_scored_kept_and_not_repeated(overrides, maps_path, sampled_maps_path, tmp_path, capsys):
    data = [str(sampled_maps_path), str(maps_path)]
    plan = make_plan(tmp_path, "unet", overrides, data)
    run_row(tmp_path, plan, *select(all_rows(), ["unet+moran_multi"]))
    main(["ablate", f"--workdir={tmp_path}", "--data", *data, "--rows=*multi", *overrides])
    printed = capsys.readouterr()
    assert "started" not in printed.err
    (row,) = json.loads((tmp_path / "table.json").read_text())["rows"]
    alone = evaluate([tmp_path / "rows" / row["name"]], load_maps(sampled_maps_path))[0]
    assert row["scores"]["sampled"] == pytest.approx(alone.scores)
    assert row["scores"]["complete"] == {"refused": "it trained on some of these maps"}
    assert f"{alone.scores['rmse_db']:.2f}" in printed.out
    assert [point["step"] for point in row["curve"]] == [1, 2]
    assert (tmp_path / "curves.png").exists()

    with pytest.raises(InputError, match=r"train\.batch_size=4, not 2"):
        make_plan(tmp_path, "unet", [*overrides, "--config.train.batch_size=2"], [])
    assert Plan.load(tmp_path) == plan
    make_plan(tmp_path, "unet", overrides, [])
    assert "| unet+moran_multi" not in write_table(tmp_path)  # its scores are of other maps


def test_a_failing_row_loses_no_other(overrides, tmp_path, caplog):
    plan = make_plan(tmp_path, "unet", overrides, [])
    rows = [Row("unet", "published", {"model.name": "mae_unet", "model.depth": -1}), *select(all_rows(), ["kriging"])]
    assert run_rows(tmp_path, plan, rows, jobs=2) == ["unet"]
    assert "depth must be at least 1" in caplog.text
    assert "| kriging" in write_table(tmp_path)
    assert list(json.loads((tmp_path / "table.json").read_text())["rows"][0]["scores"]) == [
        "validation",
        *(f"validation-{counts}" for counts in ("3-41", "42-82", "83-123")),
    ]


def test_seeds_repeat_each_row_and_give_paired_intervals(overrides, tmp_path):
    plan = make_plan(tmp_path, "unet", [*overrides, "--config.data.val_share=0.5"], [], seeds=2)
    first, second = (row.runs(2) for row in select(all_rows(), ["unet", "unet+other_seed"]))
    assert [row_config(plan.settings, run).seed for run in first] == [0, 1]
    for seed, run in enumerate([*first, *second]):
        sums = {"squared": [(seed + 1) ** 2 * weight for weight in (1, 2, 3)], "cells": [2, 2, 2]}
        tests = {"tests": [{"rmse_db": seed + 1}] * 4, "by_city": [sums] * 4}
        assert "| unet+other_seed" not in write_table(tmp_path)
        write_record(
            row_folder(tmp_path, run.name) / SCORES, {"plan": plan.digest, "parameters": 0, "curve": [], **tests}
        )
    assert re.search(r"unet\+other_seed .* 3.54 ± \S+ \(\+1.95 ± ", write_table(tmp_path))
    assert r"unet+other\_seed &" in (tmp_path / "table.tex").read_text()


def test_a_users_own_validation_file_is_kept_and_has_its_own_column(overrides, sampled_maps_path, tmp_path):
    mine = shutil.copy(sampled_maps_path, tmp_path / "validation.npz")
    plan = make_plan(tmp_path, "unet", overrides, [str(mine)])
    assert [test["label"] for test in plan.tests] == ["validation", str(mine)]
    assert mine.read_bytes() == sampled_maps_path.read_bytes()
