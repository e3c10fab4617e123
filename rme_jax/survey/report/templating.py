"""The templates beside this file. Each escapes what it is given."""

import functools
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from rme_jax.survey.report.words import area_of, percent


def render(template: str, **values: Any) -> str:
    """The text of the template with this file name."""
    return _environment().get_template(template).render(values)


def printable(value: Any) -> Any:
    """XML cannot hold control characters, even escaped."""
    return "".join(filter(str.isprintable, value)) if type(value) is str else value


def encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    """An image as a file of that format."""
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@functools.cache
def _environment() -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"n": "{:,}".format, "db": "{:.1f}".format, "percent": percent, "g": "{:g}".format}
    pages.filters["area"] = lambda km2: area_of(km2).replace("m2", "m²")
    # Bokeh defines each model where it first names it, so the order of keys matters.
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return pages
