"""Print lines that hold names from a user's files."""

from collections.abc import Iterable
from typing import Any


def show(lines: Iterable[str], stream: Any) -> None:
    """Replace control characters, and escape what the stream cannot encode."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    for line in lines:
        text = "".join(letter if letter.isprintable() else "?" for letter in line)
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
