import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from rme_jax.ops import backend
from rme_jax.ops.chunks import map_with_branches, run_if
from rme_jax.ops.numerics import inverse_cholesky, unravel


def test_inverse_cholesky_by_blocks_equals_the_plain_form():
    root = np.random.default_rng(0).normal(size=(67, 67))
    matrix = root @ root.T / 67 + np.eye(67)
    expected = np.linalg.inv(np.linalg.cholesky(matrix))
    np.testing.assert_allclose(jax.jit(inverse_cholesky)(np.float32(matrix)), expected, atol=1e-5)


@pytest.mark.parametrize("values", [[1.0, 2, 3, 4], [1.0, -2, 3, 4], [-1.0, 2, 3, -4]])
def test_an_accelerator_skips_a_branch_that_no_item_of_its_chunk_wants(values, monkeypatch):
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    ran = []

    def negate(x):
        jax.debug.callback(ran.append, x)
        return -x

    def absolute(items):
        return map_with_branches(lambda x: run_if(x < 0, lambda: negate(x), x), items, 2**24)  # two to a chunk

    np.testing.assert_array_equal(jax.jit(absolute)(np.float32(values)), np.abs(values))
    jax.effects_barrier()
    assert len(ran) == 2 * sum(x < 0 for x in values)
    np.testing.assert_array_equal(jax.grad(lambda x: absolute(x).sum())(np.float32(values)), np.sign(values))


@pytest.mark.parametrize("first", [0.0, -3e38, np.inf, -np.inf, np.nan])
def test_unravel_undoes_ravel_whatever_the_values(first):
    tree = {"a": np.float32([[first, 2], [3, 4]]), "b": {}, "c": [np.float32(5), np.float32([6, 7])]}
    jax.tree.map(np.testing.assert_array_equal, jax.jit(unravel)(ravel_pytree(tree)[0], tree), tree)
