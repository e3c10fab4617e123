"""The step in the form that accelerators run, which no other test reaches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rme_jax.config import model_spec, preset, update
from rme_jax.data.batching import Work
from rme_jax.data.drawing import Drawing
from rme_jax.data.sampling import Sampling
from rme_jax.nets import Estimate, propagation
from rme_jax.nets.propagation import Propagation
from rme_jax.ops import backend
from rme_jax.training.hosts import make_mesh
from rme_jax.training.state import create_state
from rme_jax.training.step import make_train_step
from rme_jax.units import Scale


@pytest.mark.parametrize(("name", "dtype"), [("mae_cbam", "bfloat16"), ("interpolation_unet", "float32")])
def test_the_step_lowers_for_cuda_and_tpu_with_no_call_to_the_host(name, dtype, make_maps, monkeypatch):
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    sizes = {"model.features": (8,), "model.depth": 1, "model.decoder_depth": 1}
    config = update(preset(name), {**sizes, "model.dtype": dtype})
    spec = model_spec(config, map_shape=(16, 16))
    step = make_train_step(config, spec, Drawing(Sampling(3, 9), Scale(), 9), make_mesh(4), resident=True)
    work = Work(make_maps().arrays(), np.zeros((3, 4), np.int32), np.ones((3, 4), bool))
    shapes = jax.eval_shape(lambda: (create_state(config, spec), work))
    exported = jax.export.export(step, platforms=("cuda", "tpu"))(*shapes)
    assert exported.platforms == ("cuda", "tpu")
    assert "_callback" not in exported.mlir_module()


def test_tracing_ahead_for_several_steps_trains_as_tracing_in_each_does(make_maps, monkeypatch):
    traced = []

    def one_map(self, observation):  # the real physics takes half a minute to compile
        dense = observation.samples.value.mean() + observation.building / 9
        return Estimate(dense, jnp.stack([dense] * len(self.channels), -1), dense / 50, observation.transmitter)

    monkeypatch.setattr(Propagation, "_one_map", one_map)
    monkeypatch.setattr(propagation, "map_with_branches", lambda f, x, _: traced.append(len(x[1])) or jax.vmap(f)(x))
    monkeypatch.setattr("rme_jax.training.step._AHEAD_CELLS", 2 * 16 * 16)
    config = update(preset("propagation_unet"), {"model.features": (4,), "model.latent_channels": 4})
    spec, rows = model_spec(config, map_shape=(16, 16)), np.arange(4, dtype=np.int32)[:, None]
    step = make_train_step(config, spec, Drawing(Sampling(3, 9), Scale(), 9), make_mesh(1), resident=True)
    state, maps, losses = create_state(config, spec), make_maps().arrays(), []
    together = step(jax.tree.map(jnp.copy, state), Work(maps, rows, rows >= 0))[1]["loss"]
    assert traced == [2]
    for row in rows[:, None]:
        state, metrics = step(state, Work(maps, row, row >= 0))
        losses.append(metrics["loss"][0])
    np.testing.assert_allclose(together, losses, rtol=1e-5)
