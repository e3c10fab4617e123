import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter

from rme_jax.data.sources import open_maps
from rme_jax.data.sources.prepare import prepare
from rme_jax.errors import InputError


@pytest.fixture
def dataset(radiomapseer, tmp_path):
    prepare(radiomapseer, tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("encoding", ["none", "bytes", "zlib"])
def test_a_users_own_dataset(tmp_path, make_maps, encoding):
    maps = make_maps(4, shape=(6, 9))
    maps.db[maps.building] = -np.inf
    features = tfds.features.FeaturesDict(
        {
            "db": tfds.features.Tensor(shape=(6, 9), dtype=np.float32, encoding=encoding),
            "building": tfds.features.Tensor(shape=(6, 9), dtype=np.bool_, encoding=encoding),
            "height": tfds.features.Tensor(shape=(6, 9), dtype=np.float32, encoding=encoding),
            "city": tfds.features.Text(),
            "note": tfds.features.ClassLabel(num_classes=2),
        }
    )
    writer = ArrayRecordWriter(str(tmp_path / "mine-train.array_record-00000-of-00001"), "group_size:1")
    for db, building, city in zip(maps.db, maps.building, ["Ulm", "Bonn", "Bonn", "Ulm"], strict=True):
        example = {"db": db, "building": building, "height": np.float32(9 * building), "city": city, "note": 1}
        writer.write(features.serialize_example(example))
    writer.close()
    features.save_config(str(tmp_path))
    splits = '[{"name": "train", "shardLengths": ["4"]}]'
    (tmp_path / "dataset_info.json").write_text(f'{{"fileFormat": "array_record", "splits": {splits}}}')
    loaded = open_maps(tmp_path, layers=["height"]).read(np.arange(4))
    np.testing.assert_array_equal(loaded.layers["height"], 9 * maps.building)
    np.testing.assert_array_equal(loaded.db, np.where(maps.building, np.nan, maps.db))
    np.testing.assert_array_equal(loaded.building, maps.building)
    assert loaded.city.tolist() == [0, 1, 1, 0]


def test_a_module_named_by_a_dataset_is_not_imported(dataset):
    path = dataset / "features.json"
    path.write_text(path.read_text().replace("tensorflow_datasets.core.features.tensor_feature", "tabnanny"))
    assert open_maps(dataset).read(np.arange(3)).shape == (64, 64)
    assert "tabnanny" not in sys.modules


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*-test.*", lambda content: content[:1000], "test.array_record.* is truncated"),
        ("*-test.*", lambda content: content[:500] + bytes(8) + content[508:], "test.array_record.* is corrupt"),
        ("dataset_info.json", lambda content: content[:50], "dataset_info.json is missing, truncated"),
        ("metadata.json", lambda content: content.replace(b'version": 2', b'version": 3'), "format version 3"),
    ],
)
def test_damage_is_named(dataset, pattern, damage, message):
    (path,) = dataset.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_maps(dataset).read(np.arange(3))


def test_paths_that_are_no_source_say_what_to_do(dataset, radiomapseer):
    with pytest.raises(InputError, match="run `rme prepare`"):
        open_maps(radiomapseer)
    with pytest.raises(InputError, match="neither a dataset"):
        open_maps(radiomapseer / "antenna")
    next(dataset.glob("*-test.*")).unlink()
    with pytest.raises(InputError, match="only 0 of the 1 files of its test split"):
        open_maps(dataset)
