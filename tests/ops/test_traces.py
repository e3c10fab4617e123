import jax
import numpy as np
import pytest

from rme_jax.ops import traces


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`run(x, name)` doubles `x` as a new process would, and says whether it had to trace."""
    monkeypatch.setattr(traces, "compiled_dir", lambda: tmp_path)
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": str(tmp_path)})

    def run(x, name="double"):
        traced = []
        out = jax.jit(lambda x: traces.call_kept(lambda x: traced.append(1) or {"y": 2 * x, "none": None}, name, x))(x)
        np.testing.assert_array_equal(out["y"], 2 * x)
        assert out["none"] is None
        return bool(traced)

    return run


def test_a_trace_is_reused_only_for_the_same_source_name_and_shapes(run, monkeypatch):
    assert [run(np.ones(2)), run(np.arange(2.0)), run(np.ones(3)), run(np.ones(2), "other")] == [
        True,
        False,
        True,
        True,
    ]
    monkeypatch.setattr(traces, "_SOURCE", "edited")
    assert run(np.ones(2))


def test_a_damaged_trace_is_replaced(run, tmp_path):
    run(np.ones(2))
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    assert [run(np.ones(2)), run(np.ones(2))] == [True, False]
