import pytest

from rme_jax.cli.main import main


@pytest.mark.parametrize("arguments", [["simulate", "--out=~/mine.npz"], ["export", "pretrained", "~/mine.npz"]])
def test_a_file_named_with_a_tilde_is_not_replaced(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine.npz").write_text("mine")
    with pytest.raises(SystemExit, match="exists"):
        main(arguments)
    assert (tmp_path / "mine.npz").read_text() == "mine"
