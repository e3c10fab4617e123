import numpy as np
import pytest

from rme_jax.data.checks import checked_maps, checked_readings
from rme_jax.data.sampling import Sampling
from rme_jax.errors import InputError


@pytest.fixture
def arrays():
    building = np.zeros((3, 6, 8), bool)
    building[:, 0] = True
    building[2, 5, 7] = True
    sampled = np.zeros_like(building)
    sampled[:, 2:4, :5] = True
    return {"db": np.random.default_rng(0).uniform(-120, -60, building.shape), "sampled": sampled, "building": building}


@pytest.mark.parametrize("check", [checked_maps, checked_readings])
@pytest.mark.parametrize(
    ("name", "where", "value", "message"),
    [
        ("db", (1, 2, 3), np.nan, "map 1, row 2, column 3: a sample is NaN"),
        ("db", (1, 2, 3), -np.inf, "map 1, row 2, column 3: .*infinite"),
        ("db", (2, 2, 3), -9999, "map 2: db spans over 500 dB"),
        ("db", 1, np.linspace(0, 1, 48).reshape(6, 8), r"map 1: db is on the 0\.\.1 scale"),
        ("sampled", 2, False, "map 2: there are no samples"),
        ("sampled", (1, 0, 4), True, "map 1, row 0, column 4: a sample lies inside a building"),
    ],
)
def test_bad_values_name_the_map_and_the_cause(arrays, check, name, where, value, message):
    arrays[name][where] = value
    with pytest.raises(InputError, match=message):
        check(**arrays)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("building", np.zeros((3, 8, 6), bool), r"building has shape \(3, 8, 6\), but db has \(3, 6, 8\)"),
        ("building", np.full((3, 6, 8), -1), "building must be boolean"),
        ("db", np.zeros((3, 1, 6, 8)), "db has shape"),
        ("db", np.zeros((3, 6, 8), bool), "db is a boolean mask"),
        ("db", np.full((3, 6, 8), "a"), "db must hold real numbers"),
        ("db", [[1.0], [1.0, 2.0]], "db is ragged"),
        ("cell_m", [4, 0, 4], "map 1: cell_m must be a positive"),
        ("transmitter", [1, np.nan], "map 0: transmitter must be"),
        ("transmitter", np.zeros((2, 2)), "transmitter has shape"),
        ("transmitter", np.zeros((3, 17, 2)), "1 to 16 transmitters"),
        ("power_db", [0, np.inf, 0], "map 1: power_db must be a level"),
        ("power_db", [0, 1], "power_db has shape"),
        ("frequency_mhz", 2.4, "frequency_mhz must be 30 to 100,000 MHz"),
        ("frequency_mhz", 2.4e9, "frequency_mhz must be 30 to 100,000 MHz"),
    ],
)
def test_bad_arrays_are_named(arrays, name, value, message):
    with pytest.raises(InputError, match=message):
        checked_readings(**arrays | {name: value})


def test_readings_pass_at_any_offset(arrays):
    for offset in [*range(-200, 300, 10), 0.5 - arrays["db"][0, 2, 0]]:
        maps = checked_readings(**arrays | {"db": arrays["db"] + offset})
        np.testing.assert_allclose(maps.db[maps.sampled], arrays["db"][maps.sampled] + offset, atol=1e-4)
    assert checked_readings([[0.5, 0.0]], [[1, 0]], [[0, 0]]).db[0, 0, 0] == 0.5
    assert checked_readings([[0, 1]], [[1, 1]], [[0, 0]]).db[0, 0, 1] == 1


@pytest.mark.parametrize("filler", [np.nan, np.inf, 1e300, 0.5])
def test_unsampled_cells_are_not_read(arrays, filler):
    filled = checked_readings(**arrays | {"db": np.where(arrays["sampled"], arrays["db"], filler)})
    assert filled.fingerprint() == checked_readings(**arrays).fingerprint()


def test_cities_come_from_masks_or_names(arrays):
    assert checked_maps(**arrays).city.tolist() == [0, 0, 1]
    assert checked_maps(**arrays, city=["Ulm", "Bonn", "Ulm"]).city.tolist() == [1, 0, 1]


def test_more_samples_than_free_cells(arrays):
    Sampling(39, 39).check(checked_maps(**arrays | {"sampled": None}), np.arange(3))
    with pytest.raises(InputError, match="map 2: 40 samples were asked for, but it has only 39"):
        Sampling(39, 40).check(checked_maps(**arrays | {"sampled": None}), np.arange(3))


def test_a_finer_mask_gives_the_cells_by_majority_and_a_sample_frees_a_cell_that_is_partly_free():
    fine = np.zeros((4, 8), bool)
    fine[:2, :2], fine[0, 2:], fine[1, 2], fine[1, 4] = True, True, True, True  # cells built 4, 3, 3 and 2 of 4
    sampled = np.array([[0, 0, 1, 0], [1, 0, 0, 0]])
    for maps in (checked_readings(-50 - sampled, sampled, fine), checked_maps(-50 - sampled, fine, sampled=sampled)):
        assert maps.building[0].tolist() == [[True, True, False, False], [False] * 4]
        np.testing.assert_array_equal(maps.fine_building[0], fine)
    with pytest.raises(InputError, match="row 0, column 0: a sample lies inside a building"):
        checked_readings(-50 - sampled, np.ones((2, 4)), fine)
    with pytest.raises(InputError, match="finer by a whole factor"):
        checked_readings(-50 - sampled, sampled, fine[:, :6])


def test_several_transmitters_keep_their_powers_when_the_padding_moves_last(arrays):
    one = {name: array[0] for name, array in arrays.items()}
    maps = checked_readings(**one, transmitter=[[np.nan, np.nan], [1, 2], [3, 4]], power_db=[0, 10, 20])
    np.testing.assert_array_equal(maps.sources(), [[[1, 2], [3, 4], [np.nan, np.nan]]])
    assert maps.power_db.tolist() == [[10, 20, 0]]
    assert maps.optional_inputs() == ["transmitter", "sources", "power_db"]
    assert checked_readings(**arrays, transmitter=np.ones((3, 2)), power_db=np.nan).optional_inputs() == ["transmitter"]


@pytest.mark.parametrize("wrong", [np.flipud, np.logical_not, np.zeros_like])
def test_a_finer_mask_of_other_buildings_is_refused(wrong):
    building = np.indices((6, 6)).sum(0) < 4
    fine, db = building.repeat(2, 0).repeat(2, 1), np.full((6, 6), -70.0)
    assert checked_maps(db, building, fine_building=np.roll(fine, 1, 0)).fine_building is not None
    with pytest.raises(InputError, match="fine_building shows other buildings"):
        checked_maps(db, building, fine_building=wrong(fine))


@pytest.mark.parametrize(
    ("told", "message"),
    [({"transmitter": (5e5, 4e6)}, "as a row and a column"), ({"power_db": [1, 2]}, "without transmitter, give one")],
)
def test_coordinates_for_a_cell_and_powers_without_sources_are_refused(arrays, told, message):
    with pytest.raises(InputError, match=message):
        checked_readings(**arrays, **told)
