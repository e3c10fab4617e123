import jax
import numpy as np
import pytest
from scipy import ndimage

from rme_jax.propagation.residuals import block_sums, follow, noise_db

SHAPE = (70, 90)


def field(seed):
    smooth = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 4)
    return np.float32(3 * smooth / smooth.std())


def test_block_sums_are_interpolated_as_an_image_is():
    grid = np.random.default_rng(0).random((1, 16, 24), np.float32)
    expected = jax.image.resize(grid.reshape(1, 4, 4, 6, 4).sum((2, 4)), grid.shape, "linear")
    np.testing.assert_allclose(block_sums(jax.numpy.asarray(grid), 4), expected, rtol=1e-5)


@pytest.mark.parametrize("noise", [0.0, 2.0, 8.0])
def test_noise_is_told_from_shadows(noise):
    rng = np.random.default_rng(1)
    db, sampled = field(0) + 15 * (field(1) > 0) + noise * rng.normal(size=SHAPE), rng.random(SHAPE) < 0.3
    found = jax.jit(noise_db)(db, 0 * db, sampled, np.float32(np.argwhere(sampled)), 1.0)
    assert found == pytest.approx(noise, rel=0.25, abs=0.05)


@pytest.mark.parametrize(("signal", "noise", "left"), [(1, 0.0, 0.9), (1, 4.0, 1.9), (0, 4.0, 0.4)])
def test_residuals_are_followed_as_far_as_they_are_signal_and_the_variance_knows_it(signal, noise, left):
    rng = np.random.default_rng(2)
    truth, rest = signal * field(3), rng.random(SHAPE) < 0.2
    arguments = truth + noise * rng.normal(size=SHAPE), rest, np.full(SHAPE, 9.0), noise
    added, var = jax.jit(follow, static_argnums=4)(*arguments, 128)
    error = np.sqrt(np.mean((added - truth) ** 2))
    assert error < left
    assert not signal or 0.5 * error < np.sqrt(var.mean()) < 3 * error
