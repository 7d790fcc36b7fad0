"""The examples at small size, and every Python block of the README and docs/."""

import re
import runpy
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"```python\n(.*?)```", re.S)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.fixture(autouse=True)
def as_a_user_runs_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
    plt.close("all")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(path, monkeypatch, capsys):
    """Each example asserts what it claims."""
    monkeypatch.setattr(sys, "argv", [str(path), "--small"])
    runpy.run_path(str(path))
    assert "nan" not in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, capsys):
    exec("\n".join(BLOCK.findall(page.read_text())), {})
    assert not re.search(r"\bnan\b", capsys.readouterr().out)
