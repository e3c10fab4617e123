import json
import shutil

import filelock
import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from rme_jax.cli.main import main
from rme_jax.data import tfds_builder
from rme_jax.data.simulator.real_cities import open_cities
from rme_jax.data.sources import open_maps, split_names
from rme_jax.data.sources.prepare import prepare
from rme_jax.data.sources.radiomapseer import split_of_cities
from rme_jax.data.tfds_builder import RadioMapSeer, RadioMapSeerConfig
from rme_jax.errors import InputError


def read_all(path, split=None):
    source = open_maps(path, split)
    return source.read(np.arange(len(source)))


def test_full_size_maps_are_the_files_in_db(radiomapseer, tmp_path):
    prepare(radiomapseer, tmp_path / "out", RadioMapSeerConfig(size=256))
    cities = {split: set(open_maps(tmp_path / "out", split).city) for split in split_names(tmp_path / "out")}
    assert cities == {"train": {159, 501}, "validation": {124}, "test": {419}, "unassigned": {0}}
    maps = read_all(tmp_path / "out")
    grey = np.asarray(Image.open(radiomapseer / "gain/DPM/419_11.png"))
    np.testing.assert_allclose(maps.db[2], -147 + 99.16 * grey / 255, atol=1e-4)
    np.testing.assert_array_equal(maps.building[2], grey == 0)
    x, y = json.loads((radiomapseer / "antenna/419.json").read_text())[11]
    assert maps.transmitter[2].tolist() == [255 - y, x]
    assert maps.sampled is None and maps.cell_m[2] == 1


def test_a_zip_on_all_cores_gives_the_same_maps(radiomapseer, tmp_path, monkeypatch):
    prepare(radiomapseer, tmp_path / "from_folder")
    monkeypatch.setattr(tfds_builder, "_SHARD_MAPS", 3)
    monkeypatch.setattr("rme_jax.ops.processes.core_count", lambda: 2)
    prepare(shutil.make_archive(tmp_path / "download", "zip", tmp_path, "RadioMapSeer"), tmp_path / "from_zip")
    assert len(list(tmp_path.glob("from_zip/*-train.*"))) == 2
    order = np.array([5, 0, 3, 3])
    first, second = (open_maps(tmp_path / name, "train").read(order) for name in ("from_folder", "from_zip"))
    assert first.fingerprint() == second.fingerprint()
    assert first.shape == (64, 64) and first.city.tolist() == [501, 159, 501, 501] and (first.cell_m == 4).all()


def test_tfds_reads_what_the_builder_writes(radiomapseer, tmp_path, monkeypatch):
    for name in ("gcs_dataset_info_files", "is_dataset_on_gcs"):
        monkeypatch.setattr(tfds.core.utils.gcs_utils, name, lambda _: pytest.fail("asked for the cloud"))
    builder = RadioMapSeer(source=radiomapseer, config="dpm_32", data_dir=tmp_path / "tfds")
    builder.download_and_prepare()
    example = tfds.builder_from_directory(builder.data_dir).as_data_source("train")[4]
    for name, array in read_all(tmp_path / "tfds", "train").arrays().items():
        np.testing.assert_array_equal(example[name], array[4])


@pytest.mark.parametrize("flag", ["--samples=42-82", "--share=1%-40%", "--share=0.4"])
def test_frozen_samples_are_the_same_in_a_partial_copy(radiomapseer, tmp_path, flag):
    main(["prepare", str(radiomapseer), f"--out={tmp_path / 'whole'}", flag])
    whole = read_all(tmp_path / "whole")
    counts, free = whole.sampled.sum((1, 2)), (~whole.building).sum((1, 2))
    low, high = {"2": (42, 82), "%": (0.01 * free - 1, 0.4 * free + 1), "4": (0.4 * free - 1, 0.4 * free + 1)}[flag[-1]]
    assert ((low <= counts) & (counts <= high)).all() and not (whole.sampled & whole.building).any()
    assert read_all(tmp_path / "whole", "train").sampled is None
    (radiomapseer / "gain/DPM/419_0.png").unlink()
    main(["prepare", str(radiomapseer), f"--out={tmp_path / 'part'}", flag])
    np.testing.assert_array_equal(read_all(tmp_path / "part").sampled, whole.sampled[1:])


def test_a_partial_copy_says_what_it_lacks(radiomapseer, tmp_path):
    for name in ("png/buildings_complete/419.png", "png/buildings_complete/124.png", "antenna/0.json"):
        (radiomapseer / name).unlink()
    assert prepare(radiomapseer, tmp_path / "out") == [
        "train: 6 maps of cities 159, 501",
        "unassigned: 3 maps of city 0",
        "left out, for lack of png/buildings_complete/<city>.png: cities 124, 419",
        "transmitters unknown, for lack of antenna/<city>.json: city 0",
    ]
    assert np.isnan(read_all(tmp_path / "out", "unassigned").transmitter).all()
    with pytest.raises(InputError, match="no maps in a split 'test'; choose from train, unassigned"):
        open_maps(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("gain/DPM/419_2.png", lambda content: content[:-200]),
        ("gain/DPM/419_2.png", lambda content: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]),
        ("png/buildings_complete/0.png", lambda content: b""),
        ("antenna/0.json", lambda content: b"[[1, 2]]"),
        ("antenna/0.json", lambda content: json.dumps([[1, None]] * 12).encode()),
    ],
)
def test_a_corrupt_file_is_named_and_nothing_is_left(radiomapseer, tmp_path, name, damage):
    (radiomapseer / name).write_bytes(damage((radiomapseer / name).read_bytes()))
    with pytest.raises(SystemExit, match=name):
        main(["prepare", str(radiomapseer), f"--out={tmp_path / 'out'}"])
    assert list(tmp_path.iterdir()) == [radiomapseer]


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--simulation=IRT2", "only DPM"), ("--size=100", "one of 32"), ("--samples=5000", "free cells")],
)
def test_bad_flags(radiomapseer, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        main(["prepare", str(radiomapseer), f"--out={tmp_path / 'out'}", flag])


def test_only_a_dead_process_loses_its_draft(radiomapseer, tmp_path):
    draft = tmp_path / ".out.partial-abc" / "out.tfds"
    draft.mkdir(parents=True)
    with filelock.FileLock(tmp_path / ".out.lock"), pytest.raises(InputError, match="another process"):
        prepare(radiomapseer, tmp_path / "out")
    assert draft.exists()
    prepare(radiomapseer, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["RadioMapSeer", "out"]
    with pytest.raises(InputError, match="already exists"):
        prepare(radiomapseer, tmp_path / "out")


def test_the_split_is_radiounets():
    cities = list(split_of_cities().items())
    assert sorted(city for city, _ in cities) == list(range(1, 701))
    firsts = [(159, "train"), (124, "validation"), (419, "test")]
    assert [cities[index] for index in (0, 501, 601)] == firsts
    assert [cities[index][1] for index in (500, 600, 699)] == ["train", "validation", "test"]


def test_black_pixels_beside_a_building_have_no_level_and_those_in_the_open_do(radiomapseer, tmp_path):
    building, grey = np.zeros((256, 256), np.uint8), np.full((256, 256), 102, np.uint8)
    building[8:16, 8:16], grey[7:16, 8:17], grey[100:104, 100:104] = 255, 0, 0
    Image.fromarray(building).save(radiomapseer / "png/buildings_complete/419.png")
    Image.fromarray(grey).save(radiomapseer / "gain/DPM/419_0.png")
    for size in (256, 64):
        prepare(radiomapseer, tmp_path / str(size), RadioMapSeerConfig(size=size))
    pixels, cells = (read_all(tmp_path / str(size)).read(np.arange(1)) for size in (256, 64))
    assert np.isnan(pixels.db).sum() == 17
    assert np.unique(cells.db[~cells.building].round(2)).tolist() == pytest.approx([-147, -107.34])
    assert (cells.db[~cells.building] < -108).sum() == 1
    np.testing.assert_array_equal(cells.fine_building, pixels.building)
    assert (cells.power_db.tolist(), cells.frequency_mhz.tolist()) == ([0], [5900])
    assert open_maps(tmp_path / "64", fine_building=False).read(np.arange(1)).fine_building is None


def test_real_cities_come_from_the_training_split_alone(radiomapseer, tmp_path):
    cities = open_cities(str(radiomapseer), ())
    assert cities.city.tolist() == [159, 501]
    np.savez(tmp_path / "cities.npz", city=[501, 419], building=np.packbits(cities.building[::-1], axis=-1))
    packed = open_cities(str(tmp_path / "cities.npz"), ())
    assert packed.digest == open_cities(str(radiomapseer), (159,)).digest
    np.testing.assert_array_equal(packed.mask(0, 0, (256, 256), 1.0), cities.building[1])
    np.testing.assert_array_equal(packed.mask(0, 0, (256, 512), 1.0)[:, 128:384], cities.building[1])
    with pytest.raises(InputError, match="no city"):
        open_cities(str(radiomapseer), (159, 501))
