import numpy as np
import pytest

from rme_jax.data.checks import checked_maps
from rme_jax.data.reduce import reduce_maps


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_each_cell_follows_the_rule(factor):
    rng = np.random.default_rng(factor)
    db = rng.uniform(-140, -50, (2, 12, 24))
    db[rng.random(db.shape) < 0.2] = np.nan
    building = rng.random(db.shape) < 0.5
    corner = np.full(2, (factor - 1) / 2)
    small = reduce_maps(checked_maps(db, building, measured=db + 3, cell_m=1, transmitter=corner), factor)
    for index, row, column in np.ndindex(small.db.shape):
        block = np.s_[index, row * factor : (row + 1) * factor, column * factor : (column + 1) * factor]
        is_building = np.mean(~building[block]) < 0.5
        values = db[block][(building[block] == is_building) & ~np.isnan(db[block])]
        assert small.building[index, row, column] == is_building
        np.testing.assert_allclose(small.db[index, row, column], values.mean() if len(values) else np.nan, atol=1e-4)
    np.testing.assert_allclose(small.measured, small.db + 3, atol=1e-4)
    assert (small.transmitter == 0).all() and (small.cell_m == factor).all()
