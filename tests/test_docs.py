"""The code in the README, the docs, the notebooks and the docstrings runs."""

import doctest
import importlib
import json
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxsim as js

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXSIM_NOTEBOOK_SCALE", "0.002")
    yield
    plt.close("all")


def run_in_order(blocks, source):
    names = {}
    for block in blocks:
        exec(compile(block, str(source), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    run_in_order(re.findall(r"```python\n(.*?)```", text, re.DOTALL), page)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_notebooks(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert any("image/png" in output.get("data", ()) for cell in code for output in cell["outputs"])
    run_in_order(["".join(cell["source"]) for cell in code], path)


@pytest.mark.slow
def test_docstrings():
    names = [found.name for found in pkgutil.walk_packages(js.__path__, "jaxsim.")]
    modules = [importlib.import_module(name) for name in names if name != "jaxsim.__main__"]
    results = [doctest.testmod(module, extraglobs={"js": js}) for module in modules]
    assert sum(result.attempted for result in results) > 20
    assert not sum(result.failed for result in results)
