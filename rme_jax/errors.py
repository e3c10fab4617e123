"""The one error that users are meant to see."""

import contextlib
from collections.abc import Iterator


class InputError(ValueError):
    """Bad input or set-up. The message is one line that names the cause; commands print it without a traceback."""


@contextlib.contextmanager
def about(subject: object) -> Iterator[None]:
    """Begin the message of an `InputError` from this block with what it is about, such as a file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional extra, so that a missing one names its install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        # pip keeps the installed rme_jax, and adds only the extra's packages.
        raise InputError(f"{error.name} is not installed: run `pip install 'rme_jax[{extra}]'`") from error
