"""What all files share: the cache, atomic writes, the `.npz` loader, and format versions."""

import contextlib
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rme_jax.errors import InputError

StrPath = str | os.PathLike
T = TypeVar("T")


def cache_dir() -> Path:
    """`RME_CACHE`, or else `rme_jax` in the user's cache folder. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rme_jax"
    return Path(os.environ.get("RME_CACHE") or default).expanduser().absolute()


def compiled_dir() -> Path:
    """Where the cache has compiled code and the traces that lead to it."""
    return cache_dir() / "compiled"


@contextlib.contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a draft path at which to create a file or a folder, and rename it to `path` if the block succeeds.

    The draft has the same name, for libraries that read the format from it. Missing parents are created. A file
    replaces an older file; a folder never replaces one that holds anything (that raises `OSError`).
    """
    path = Path(path).expanduser()
    if path.is_char_device() or path.is_fifo():  # /dev/stdout must be written to, not replaced
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=draft_prefix(path), dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def draft_prefix(path: Path) -> str:
    """The prefix of the hidden folders that hold drafts of `path`. Only a killed process leaves one behind."""
    return f".{path.name[:50]}.partial-"


def trim(folder: Path, most_bytes: float) -> None:
    """Delete a cache's least recently used files until the rest fit, and the empty ones that a full disk leaves."""
    files = {}
    for path in folder.glob("[!.]*"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            files[path] = path.stat()
    for path, status in sorted(files.items(), key=lambda file: -max(file[1].st_atime, file[1].st_mtime)):
        most_bytes -= status.st_size
        if most_bytes < 0 or not status.st_size:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def open_npz(path: StrPath, kind: str) -> Iterator[Mapping[str, Any]]:
    """Yield the arrays of an `.npz`, each read when it is asked for. Nothing is unpickled.

    Take the file apart inside the block: whatever goes wrong there becomes one line that names the file. `kind` says
    what it should have been, as in "a maps file".
    """
    import numpy as np

    path = Path(path).expanduser()
    try:
        with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as file:
            size = sum(member.file_size for member in archive.infolist())
            if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise InputError(f"{kind} is read whole, and its {size / 1e9:.0f} GB exceed this machine's memory")
            yield file
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except Exception as error:  # damage can raise nearly anything, and a corrupt header a MemoryError
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InputError(f"{path}: truncated, or not {kind} (an .npz of plain arrays): {cause:.200}") from error


def migrate(content: T, version: Any, migrations: Sequence[Callable[[T], T]]) -> T:
    """`content` of format `version` in the newest format. The first of `migrations` takes version 1 to 2, and so on."""
    newest = len(migrations) + 1
    if version not in range(1, newest + 1):
        raise InputError(f"it has format version {version}, and this rme_jax reads up to version {newest}: upgrade it")
    for migration in migrations[int(version) - 1 :]:
        content = migration(content)
    return content
