"""Each tuned operation against its plain form, in value and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rme_jax.nets import mae
from rme_jax.nets.cbam import CBAM
from rme_jax.nets.decoder import Decoder
from rme_jax.ops import attention, backend, padding
from rme_jax.ops.convolution import convolve, plain_conv
from rme_jax.scene import Observation, Samples


def random(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def random_params(module, *inputs):
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda leaf: 0.3 * random(*leaf.shape), shapes)


def value_and_gradients(function, *inputs):
    def run(*inputs):
        out, vjp = jax.vjp(function, *inputs)
        return out, vjp(random(*out.shape))

    return jax.tree.leaves(jax.jit(run)(*inputs))


def assert_same(tuned, plain):
    for ours, theirs in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 + 1e-4 * np.abs(theirs).max())


@pytest.mark.parametrize(("width", "kernel"), [(9, (3, 3, 5, 6)), (37, (7, 7, 2, 1)), (2, (3, 3, 3, 3))])
def test_convolutions(width, kernel):
    inputs = random(2, 5, width, kernel[2]), random(*kernel)
    tuned = value_and_gradients(lambda *inputs: convolve(*inputs, "float32"), *inputs)
    assert_same(tuned, value_and_gradients(plain_conv, *inputs))


@pytest.mark.parametrize("size", [1, 3, 5])
def test_convolutions_in_bfloat16(size):
    inputs = random(2, 4, 9, 5), random(size, size, 5, 6)
    tuned = value_and_gradients(lambda *inputs: convolve(*inputs, "bfloat16"), *inputs)
    errors = [
        np.abs(a - b).max() / np.abs(b).max()
        for a, b in zip(tuned, value_and_gradients(plain_conv, *inputs), strict=True)
    ]
    assert 1e-4 < max(errors) < 0.01


def test_cbam_with_tied_maxima(monkeypatch):
    x = random(2, 3, 7, 5).repeat(2, axis=1)
    params = random_params(CBAM(5), x)
    tuned = value_and_gradients(CBAM(5).apply, params, x)
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    assert_same(tuned, value_and_gradients(CBAM(5).apply, params, x))


def test_decoder_in_uneven_pieces(monkeypatch):
    inputs = random(700, 12), random(2, 9, 12)
    valid = jnp.arange(9) < jnp.array([[9], [2]])
    params = random_params(Decoder(2, 3), *inputs, valid)

    def decode(*inputs):
        return Decoder(2, 3).apply(*inputs, valid)

    tuned = value_and_gradients(decode, params, *inputs)
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    assert_same(tuned, value_and_gradients(decode, params, *inputs))


def test_attention_in_pieces_and_with_padded_heads(monkeypatch):
    inputs = random(2, 150, 3, 12), random(2, 9, 3, 12), 1 + random(2, 9, 3, 12)
    valid = jnp.arange(9) < jnp.array([[9], [2]])
    plain = value_and_gradients(lambda *inputs: attention.attend(*inputs, valid), *inputs)
    assert_same(value_and_gradients(lambda *inputs: attention.padded_attention(*inputs, valid, "xla"), *inputs), plain)
    monkeypatch.setattr(attention, "_MOST_CPU_SCORES", 1)
    assert_same(value_and_gradients(lambda *inputs: attention.attend(*inputs, valid), *inputs), plain)


def test_the_mae_with_its_blocks_as_one_loop_and_each_map_cut_to_its_samples(monkeypatch):
    cell = jnp.stack(jnp.divmod(jnp.tile(jnp.arange(9), (3, 1)), 4), axis=-1)
    samples = Samples(cell, random(3, 9), jnp.arange(9) < jnp.array([[3], [9], [4]]))
    observation = Observation(samples, jnp.zeros((3, 4, 4), bool), jnp.ones(3), jnp.ones((3, 2)))
    model = mae.MAE((4, 4), 4, 4, depth=2, num_heads=1, decoder_embed_dim=4, decoder_depth=1, decoder_num_heads=1)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), observation, train=True))
    params = jax.tree.map(lambda leaf: 0.3 * random(*leaf.shape), shapes)

    def dense(params):
        return model.apply(params, observation, train=True).dense

    monkeypatch.setattr(padding, "_CHEAP_TOKENS", 3)
    tuned = value_and_gradients(dense, params)
    monkeypatch.setattr(backend, "on_cpu", lambda: False)
    assert_same(tuned, value_and_gradients(dense, params))
