"""Field measurements: coverage maps (start at `predict.predict_survey`) and positioning."""

import importlib.util

from rme_jax.errors import needs_extra

with needs_extra("survey"):
    for _name in ("bokeh", "jinja2", "openpyxl", "pandas", "pyarrow", "pyogrio", "pyproj", "rasterio", "shapely"):
        if importlib.util.find_spec(_name) is None:  # importing them all would take a second
            raise ModuleNotFoundError(name=_name)
