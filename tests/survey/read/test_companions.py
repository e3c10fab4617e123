"""What is read beside a log: a list of sites, and an earlier run."""

import json

import numpy as np
import pytest
import rasterio

from rme_jax.survey.read.earlier import read_earlier
from rme_jax.survey.read.flags import Flags
from rme_jax.survey.read.log import read_log
from rme_jax.survey.read.sites import read_sites


def test_a_sites_height_is_that_above_the_ground(town, save):
    columns = {"Ground level height": 410, "Height above ground (m)": 30, "EIRP (kW)": 2}
    path = save(town.rows[:1].drop(columns="rsrp").assign(**columns), "sites.csv")
    site = read_sites(path, read_log([save(town.rows)], Flags(), None), None)[0]
    assert (site.height_m, site.power_dbm) == pytest.approx((30, 63), abs=0.1)


def test_an_earlier_offset_of_zero_is_known(tmp_path):
    for name in ("coverage.tif", "signal.tif"):
        grid = {"width": 1, "height": 1, "transform": rasterio.Affine(4, 0, 8, 0, -4, 8)}
        with rasterio.open(tmp_path / name, "w", driver="GTiff", count=2, dtype="float32", **grid) as raster:
            raster.write(np.ones((2, 1, 1)))
    layer = dict.fromkeys(["name", "operator", "technology", "floor", "measure", "folder"], "")
    devices = [{"name": "b", "offset_db": 0.0}, {"name": "c", "offset_db": None}]
    layer |= {"devices": devices, "reference_device": "a", "fading_db": 3}
    (tmp_path / "summary.json").write_text(json.dumps({"columns": {"signal": "rsrp"}, "layers": [layer]}))
    assert read_earlier(tmp_path)[0].offsets == {"a": 0, "b": 0}
