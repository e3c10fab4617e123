import numpy as np
import pytest

from rme_jax.data.checks import checked_maps
from rme_jax.data.maps_file import load_maps, save_maps
from rme_jax.errors import InputError

DB = np.random.default_rng(0).uniform(-120, -60, (2, 4, 6))
FREE = np.zeros(DB.shape, bool)


def test_every_array_survives_a_round_trip(tmp_path):
    maps = checked_maps(DB, FREE, sampled=~FREE, measured=DB + 1, transmitter=[1, 2], cell_m=[2, 8], city=[7, 3])
    save_maps(tmp_path / "maps", maps)
    assert load_maps(tmp_path / "maps").fingerprint() == maps.fingerprint()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"buildings": FREE}, "no array named building"),
        ({"building": FREE, "Samples": FREE}, "rename it to sampled"),
        ({"building": FREE, "frequency_mHz": 900}, "rename it to frequency_mhz"),
        ({"building": FREE, "format_version": 2}, "format version 2"),
        ({"building": FREE, "city": np.array([{}, {}])}, "plain arrays"),
        ({"building": ~FREE}, "map 0: no free cell"),
    ],
)
def test_bad_content_names_the_file(tmp_path, arrays, message):
    np.savez(tmp_path / "maps.npz", db=DB, **arrays)
    with pytest.raises(InputError, match=f"maps.npz: .*{message}"):
        load_maps(tmp_path / "maps.npz")


def test_missing_and_truncated_files(tmp_path):
    path = tmp_path / "maps.npz"
    with pytest.raises(InputError, match="no such file"):
        load_maps(path)
    save_maps(path, checked_maps(DB, FREE))
    whole = path.read_bytes()
    for length in (0, 100, len(whole) - 30):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            load_maps(path)


def test_a_file_keeps_the_fingerprint_that_it_had_before_its_power_was_read(make_maps, tmp_path):
    maps = make_maps().without("power_db", "frequency_mhz")
    np.savez(tmp_path / "maps.npz", **maps.arrays(), power_db=20.0, frequency_mhz=900.0)
    assert load_maps(tmp_path / "maps.npz").fingerprint() == maps.fingerprint()
