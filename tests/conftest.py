"""What all tests share: two CPU devices, a cache of compiled code, and tiny synthetic maps."""

import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from rme_jax import runtime
from rme_jax.data.maps import Maps

# Set in the environment, so that commands which tests start as processes get the same.
os.environ.setdefault("RME_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "rme_jax"))
os.environ.setdefault("JAX_PLATFORMS", "cpu")  # JAX_PLATFORMS=cuda,cpu runs the tests on a GPU
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # compiling is most of the tests' time
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])  # a pytest plugin has imported JAX already
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_matmul_precision", None if os.environ["JAX_PLATFORMS"] == "cpu" else "highest")
runtime.keep_compiled_code()


def synthetic_maps(count=12, shape=(16, 16), seed=0, samples=None):
    """Log-distance loss round a random transmitter, two maps to a city; pre-sampled if `samples` is (least, most)."""
    rng = np.random.default_rng(seed)
    city = np.arange(count) // 2
    blocks = rng.random((count, -(-shape[0] // 3), -(-shape[1] // 3))) < 0.2
    building = blocks.repeat(3, axis=1).repeat(3, axis=2)[city, : shape[0], : shape[1]]
    free = [np.argwhere(~mask) for mask in building]
    transmitter = np.array([rng.choice(cells) for cells in free], np.float32)
    offset = np.indices(shape).transpose(1, 2, 0) - transmitter[:, None, None]
    db = (-50 - 30 * np.log10(1 + 4 * np.linalg.norm(offset, axis=-1))).astype(np.float32)
    db[building] = -147
    sampled = None
    if samples is not None:
        sampled = np.zeros_like(building)
        for mask, cells in zip(sampled, free, strict=True):
            mask[tuple(rng.permutation(cells)[: rng.integers(*samples, endpoint=True)].T)] = True
    return Maps(db, building, np.full(count, 4, np.float32), city, sampled=sampled, transmitter=transmitter)


@pytest.fixture(scope="session")
def make_maps():
    """`make_maps(count=12, shape=(16, 16), seed=0, samples=None)` gives `Maps`."""
    return synthetic_maps


@pytest.fixture(scope="session")
def maps_path(tmp_path_factory):
    """A maps file of 12 complete 16x16 maps of 6 cities."""
    path = tmp_path_factory.mktemp("maps") / "complete.npz"
    np.savez(path, **synthetic_maps().arrays())
    return path


@pytest.fixture(scope="session")
def sampled_maps_path(tmp_path_factory):
    """A maps file of 12 other 16x16 maps, with 5 to 24 samples each."""
    path = tmp_path_factory.mktemp("maps") / "sampled.npz"
    np.savez(path, **synthetic_maps(seed=1, samples=(5, 24)).arrays())
    return path


@pytest.fixture(scope="session")
def tiny_config(maps_path):
    """`tiny_config({"dotted.key": value})` gives a one-level UNet's config: 12 steps of 3 maps from `maps_path`."""
    from rme_jax.config import preset, update

    settings = {
        "model.features": (4,),
        "model.latent_channels": 4,
        "data.path": str(maps_path),
        "train.steps": 12,
        "train.batch_size": 3,
        "train.min_samples": 5,
        "train.max_samples": 24,
        "train.log_every": 2,
        "train.eval_every": 4,
        "optimizer.learning_rate": 0.02,
    }
    return lambda changes=(): update(preset("unet"), settings | dict(changes))


@pytest.fixture(scope="session")
def tiny_run(tiny_config, tmp_path_factory):
    """The folder of a finished run of `tiny_config()`. Copy it before changing it."""
    from rme_jax.training.loop import train_and_evaluate

    return train_and_evaluate(tiny_config(), tmp_path_factory.mktemp("run"))


@pytest.fixture
def no_pictures(tiny_run, monkeypatch):
    """Drawing costs more than a tiny run does."""
    from rme_jax.evaluation import plots

    for name in ("draw_loss", "draw_panels"):
        monkeypatch.setattr(plots, name, lambda path, *args: path.touch())


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")
