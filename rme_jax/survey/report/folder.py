"""The output folder. Only files that an earlier run recorded as its own are replaced or removed."""

import contextlib
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from rme_jax.errors import InputError

SUMMARY = "summary.json"
_FIRST = ["signal.tif", "coverage.png", "report.html"]  # what every run of version 0.1.0 wrote
USUAL = [SUMMARY, *_FIRST, "coverage.tif", "holes.geojson"]  # what every run writes now
_DRAFT, _LOCK = ".partial-", "lock"


def check(out: Path, overwrite: bool, inputs: Sequence[Path], names: Sequence[str]) -> list[Path]:
    """Refuse a folder where writing `names` would fail or lose something. Returns the earlier results."""
    for folder in {out / "cells", *(parent for name in names for parent in (out / name).parents)}:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and --out needs it to be a folder")
    earlier = _earlier_results(out)
    taken = [out / name for name in names if (out / name).exists() or (out / name).is_symlink()]
    for path in (*earlier, *taken):
        if any(given.exists() and path.exists() and path.samefile(given) for given in inputs):
            raise InputError(f"{path} is an input and would be replaced by a result: choose another --out")
        if path not in earlier:
            raise InputError(
                f"{path} is not a result of an earlier run, or has been changed: move it, or choose another --out"
            )
    if earlier and not overwrite:
        raise InputError(f"{earlier[0]} exists: choose another --out, or pass --overwrite")
    return earlier


@contextlib.contextmanager
def replacing(out: Path, overwrite: bool, inputs: Sequence[Path], summary: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder for results. Once complete they replace the earlier ones, and `summary` lists them."""
    out.mkdir(parents=True, exist_ok=True)
    for stale in out.glob(f"{_DRAFT}*"):
        if stale.is_dir() and not stale.is_symlink():
            with contextlib.suppress(filelock.Timeout, OSError), filelock.FileLock(stale / _LOCK, timeout=0):
                shutil.rmtree(stale, ignore_errors=True)  # no running command holds it
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=out) as temporary, filelock.FileLock(Path(temporary, _LOCK)):
        draft = Path(temporary, "results")
        draft.mkdir()
        yield draft
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        summary["files"] = {path.relative_to(draft).as_posix(): _digest(path) for path in files}
        (draft / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
        names = [*summary["files"], SUMMARY]
        earlier = check(out, overwrite, inputs, names)
        for name in names:
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(out / name)
        for path in set(earlier) - {out / name for name in names}:
            path.unlink()
            with contextlib.suppress(OSError):
                for parent in path.relative_to(out).parents[:-1]:
                    (out / parent).rmdir()  # if that left it empty


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _earlier_results(out: Path) -> list[Path]:
    """The files that the folder's summary lists, as far as they are unchanged."""
    try:
        summary = json.loads((out / SUMMARY).read_bytes())
        recorded = summary["files"] if "layers" in summary else _files_of_first_release(out, summary)
        paths = {out / name: digest for name, digest in recorded.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []
    inside = [path for path in paths if path.is_file() and path.resolve().is_relative_to(out.resolve())]
    return [out / SUMMARY, *(path for path in inside if paths[path] in (None, _digest(path)))]


def _files_of_first_release(out: Path, summary: dict[str, Any]) -> dict[str, None]:
    """Version 0.1.0 listed no files, but its summary implies them."""
    from rme_jax.survey.report.summary import file_stem

    names = _FIRST + ["next.csv"] * bool(summary["next"])
    if len(summary["sites"]) > 1:
        names += [
            "best_server.tif",
            *(f"cells/{file_stem(site['number'], site['name'])}.tif" for site in summary["sites"]),
        ]
    with contextlib.suppress(OSError), (out / "points.csv").open("rb") as points:
        names += ["points.csv"] * (b"predicted_db" in points.readline())
    return dict.fromkeys(names)
