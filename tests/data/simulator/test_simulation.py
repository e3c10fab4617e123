import argparse
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from rme_jax.cli.main import main
from rme_jax.cli.simulate import add_flags
from rme_jax.config import preset, preset_names
from rme_jax.data.maps_file import load_maps
from rme_jax.data.simulator import Simulation, run_simulation, simulate
from rme_jax.data.simulator import simulation as simulator
from rme_jax.errors import InputError
from rme_jax.scene import dilate

MIXED = Simulation(160, 24, 40, cell_m=2.0, scenario="mixed")


@pytest.fixture(scope="module")
def mixed():
    return run_simulation(MIXED)


def test_a_seed_fixes_the_maps_however_many_are_asked_for(mixed):
    few, other = (run_simulation(dataclasses.replace(MIXED, maps=11, seed=seed)) for seed in (0, 1))
    np.testing.assert_array_equal(few.db, mixed.db[:11])
    assert (few.building != other.building).any()
    assert not set(few.city) & set(other.city)


def test_street_maps_peak_at_the_transmitter_and_stay_in_radiomapseers_range(mixed):
    clean = [np.array_equal(*pair, equal_nan=True) for pair in zip(mixed.db, mixed.measured, strict=True)]
    street = np.reshape(clean, (-1, 8)).all(1).repeat(8)  # a field map can be clean too, but not a whole city
    assert 30 < sum(street) < 130
    maps = mixed.read(np.flatnonzero(street))
    np.testing.assert_array_equal(np.isnan(maps.db), maps.building)
    assert -147.01 <= np.nanmin(maps.db) < np.nanmax(maps.db) <= -47.8
    peaks = np.array([np.unravel_index(np.nanargmax(db), db.shape) for db in maps.db])
    assert np.percentile(np.abs(peaks - maps.transmitter), 95) < 1


def test_field_maps_have_what_a_drive_test_has(mixed):
    readable = np.isfinite(mixed.measured).sum((1, 2)) / np.isfinite(mixed.db).sum((1, 2))
    assert (readable < 0.3).any()  # routes
    assert np.isnan(mixed.transmitter).any()  # several transmitters
    assert (mixed.transmitter < -1).any()  # off the map
    assert (np.isnan(mixed.db) & ~mixed.building).any()  # missing from the chart
    assert len(set(mixed.cell_m)) > 2
    assert not np.isfinite(mixed.measured[mixed.building]).any()


def test_the_command_fills_the_cache_and_keeps_existing_files(mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(simulator, "cache_dir", lambda: tmp_path)
    out = tmp_path / "maps.npz"
    command = ["simulate", f"--out={out}", "--maps=9", "--size=24x40", "--cell_m=2", "--scenario=mixed", "--seed=0"]
    main(command)
    np.testing.assert_array_equal(load_maps(out).db, mixed.db[:9])
    with pytest.raises(SystemExit, match="exists"):
        main(command)

    (cached,) = (tmp_path / "simulated").iterdir()
    cached.write_bytes(cached.read_bytes()[:500])
    fresh = simulate(dataclasses.replace(MIXED, maps=9))
    monkeypatch.setattr(simulator, "run_simulation", None)
    assert simulate(dataclasses.replace(MIXED, maps=9)).fingerprint() == fresh.fingerprint()


def test_the_command_by_default_writes_no_presets_training_maps():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    assert parser.get_default("seed") not in {preset(name).data.simulation.seed for name in preset_names()}


@pytest.mark.parametrize(
    "change", [{"maps": 0}, {"maps": 10**9}, {"height": 4}, {"width": 10**5}, {"cell_m": np.nan}, {"scenario": "moon"}]
)
def test_bad_settings_are_refused_at_once(change):
    with pytest.raises(InputError, match="cannot run"):
        dataclasses.replace(MIXED, **change)


def test_a_cache_that_cannot_be_written_loses_no_maps(mixed, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RME_CACHE", str(tmp_path / "file"))
    np.testing.assert_array_equal(simulate(dataclasses.replace(MIXED, maps=9)).db, mixed.db[:9])
    assert "not cached" in caplog.text


def test_broad_maps_lie_in_the_real_city_and_record_their_transmitters(tmp_path):
    building = np.zeros((1, 256, 256), bool)
    building[0, 100:120, 110:150] = True
    np.savez(tmp_path / "cities.npz", city=[159], building=np.packbits(building, axis=-1))
    settings = {"scenario": "broad", "buildings": str(tmp_path / "cities.npz"), "fine_building": True}
    maps = run_simulation(Simulation(240, 32, 32, 2.0, **settings))
    street = maps.read(np.flatnonzero(np.isfinite(maps.power_db[:, 0])))
    assert 120 < len(street) < 220 and set(maps.city) == {159}
    assert (street.fine_building == building[:, 96:160, 96:160]).all()
    np.testing.assert_array_equal(np.isfinite(street.power_db), np.isfinite(street.transmitter[..., 0]))
    assert set(np.isfinite(street.power_db).sum(1)) == {1, 2, 3}
    # Beside each transmitter, the level is at least its own in free space.
    for db, places, powers in zip(street.db, street.transmitter, street.power_db, strict=True):
        for place, power in zip(places[np.isfinite(powers)], powers, strict=False):
            assert not db[*place.round().astype(int).clip(0, 31)] < power - 47.87 - 25 * np.log10(3)


def test_only_pixels_beside_a_building_are_walls():
    maps = simulate(Simulation(64, 64, 64, cell_m=1.0, scenario="walls", seed=77))
    assert np.isnan(maps.db).any() and dilate(jnp.asarray(maps.building))[np.isnan(maps.db)].all()
