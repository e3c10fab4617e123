import dataclasses

import numpy as np
import pytest

import rme_jax
from rme_jax import InputError
from rme_jax.data.simulator import Simulation, run_simulation
from rme_jax.data.splits import split_by_city
from rme_jax.evaluation import evaluate, format_table, leaks
from rme_jax.storage.saved import load_trained


def test_a_model_is_not_scored_on_the_maps_that_it_simulated_for_training(tiny_run):
    simulation = Simulation(32, 24, 40, cell_m=2.0, scenario="mixed")
    data = {"path": "", "val_path": "", "val_share": 0.25, "simulation": dataclasses.asdict(simulation)}
    train, held_out = split_by_city(run_simulation(simulation), 0.25)
    trained = dataclasses.replace(rme_jax.load(tiny_run).trained, trained_on=leaks.describe_training_maps(data, train))
    with pytest.raises(InputError, match="mine trained on map 0, which is simulated with seed 0"):
        leaks.refuse_own_simulation("mine", trained, train.read(np.arange(11, 14)))

    alike = dataclasses.replace(run_simulation(dataclasses.replace(simulation, maps=24, seed=5)), city=train.city)
    for maps in (held_out, alike):
        assert leaks.refuse_own_simulation("mine", trained, maps) is None


def test_pretrained_knows_its_training_maps(make_maps, monkeypatch):
    wanted, maps = Simulation(8, scenario="mixed", seed=1), make_maps(8, (64, 64))
    maps = dataclasses.replace(maps, db=np.where(maps.building, np.nan, maps.db), city=wanted.cities.repeat(8))
    monkeypatch.setattr(leaks, "run_simulation", lambda simulation, first: {(wanted, 0): maps}[simulation, first])
    with pytest.raises(InputError, match=r"pretrained trained on map 0, .* seed 1"):
        evaluate("pretrained", maps)


def test_own_simulated_maps_with_levels_in_buildings_are_refused(make_maps, monkeypatch):
    entry = {"simulation": dataclasses.asdict(Simulation(8, 16, 16, 1.0, "walls")), "val_share": 0}
    trained, maps = dataclasses.replace(load_trained("pretrained"), trained_on=[entry]), make_maps(8)
    monkeypatch.setattr(leaks, "run_simulation", lambda simulation, first: maps)
    with pytest.raises(InputError, match="mine trained on map 0"):
        leaks.refuse_own_simulation("mine", trained, maps)


def test_maps_of_a_file_that_it_trained_on_are_marked(tiny_run, maps_path, sampled_maps_path):
    own, other = (evaluate([tiny_run, "kriging"], path) for path in (maps_path, sampled_maps_path))
    assert [result.on_training_maps for result in own + other] == [True, False, False, False]
    assert "this is no test" in format_table(own)
