"""Open whatever `data.path` or `--data` names."""

from collections.abc import Sequence
from pathlib import Path

from rme_jax.data.maps import DB_RANGE, MapSource, require_layers
from rme_jax.data.maps_file import load_maps
from rme_jax.data.sources.pickles import SUFFIXES, open_pickles, pickle_paths
from rme_jax.errors import InputError
from rme_jax.files import StrPath


def split_names(path: StrPath) -> tuple[str, ...]:
    """The splits at `path` that have maps. Only a dataset has any; RadioMapSeer's are train, validation and test."""
    folder = _dataset_folder(Path(path).expanduser())
    if folder is None:
        return ()
    from rme_jax.data.sources.dataset import dataset_splits  # imports TFDS

    return tuple(dataset_splits(folder))


def open_maps(
    path: StrPath,
    split: str | None = None,
    db_range: tuple[float, float] = DB_RANGE,
    layers: Sequence[str] = (),
    fine_building: bool = True,
) -> MapSource:
    """The maps of a maps file, a folder of pickles, or a dataset's `split` (by default `test`, or its only one).

    Pickles do not record their unit: `db_range` is what their 0 and 1 stand for. `layers` are the further arrays
    to read, such as "height". Without `fine_building` the finer mask, which is large, is left out.
    """
    path = Path(path).expanduser()
    if folder := _dataset_folder(path):
        from rme_jax.data.sources.dataset import open_dataset  # imports TFDS

        return open_dataset(folder, _choose_split(folder, split), layers, fine_building)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.suffix.lower() == ".zip" or (path / "gain").is_dir():
        raise InputError(f"{path} must be made a dataset first: run `rme prepare` on it")
    if split is not None:
        raise InputError(f"{path} has no split {split!r}: only datasets have splits")
    if not path.is_dir() and path.suffix.lower() not in SUFFIXES:
        maps = load_maps(path, layers)
        return maps if fine_building else maps.without("fine_building")
    if paths := pickle_paths(path) if path.is_dir() else [path]:
        require_layers(layers, ())
        return open_pickles(paths, db_range)
    raise InputError(f"{path} holds neither a dataset (dataset_info.json) nor pickles (*.pickle, *.pkl)")


def _dataset_folder(path: Path) -> Path | None:
    """`path` itself, or the only dataset below it, as TFDS nests them: name, config, version."""
    if (path / "dataset_info.json").is_file():
        return path
    if not path.is_dir() or (path / "gain").is_dir() or pickle_paths(path):
        return None
    found = sorted(info.parent for depth in (1, 2, 3) for info in path.glob("[!.]*/" * depth + "dataset_info.json"))
    if len(found) > 1:
        raise InputError(f"{path} holds {len(found)} datasets: name one, such as {found[0]}")
    return found[0] if found else None


def _choose_split(folder: Path, split: str | None) -> str:
    names = split_names(folder)
    wanted = split or (names[0] if len(names) == 1 else "test")
    wanted = "validation" if wanted == "val" and wanted not in names else wanted
    if wanted not in names:
        raise InputError(f"{folder} has no maps in a split {wanted!r}; choose from {', '.join(names)}")
    return wanted
