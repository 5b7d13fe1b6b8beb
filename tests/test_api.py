"""The names that programs are written against are public, and documented."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import jaxsim as js

PROMISED = {
    "js": """
        Network Reaction Steps Interpolated Event load Stationary
        simulate statistics first_passage trace open Ensemble Statistics Distribution Moments
        Direct FirstReaction NextReaction Rejection FixedStep TauLeap Langevin Hybrid ODE
        expect sensitivity Snapshots TimeCourse Normal Poisson NegativeBinomial log_likelihood fit
        posterior abc LogUniform Uniform ModelError SimulationError
    """,
    "js.models": """
        birth_death gene_expression telegraph schlogl michaelis_menten sir toggle_switch
        yeast_switch lac_operon lac_tmg vilar repressilator lotka_volterra
    """,
    "js.master": "solve stationary first_passage",
    "js.moments": "equations solve stationary linear_noise",
    "js.fokker_planck": "solve stationary",
    "js.ode": "steady_states bifurcation",
    "js.metropolis": "sample ising",
    "js.switching": "rates rare",
}
every_module = pytest.mark.parametrize("path", PROMISED)


def public(path):
    module = js if path == "js" else getattr(js, path.removeprefix("js."))
    return {name: getattr(module, name) for name in module.__all__}


@every_module
def test_promised_names_are_public(path):
    members = public(path)
    assert [name for name in PROMISED[path].split() if not callable(members.get(name))] == []
    assert path == "js" or path.removeprefix("js.") in js.__all__


def test_nothing_at_the_root_is_left_out_of_all():
    found = {name for name, member in vars(js).items() if callable(member) and name[0] != "_"}
    assert found <= set(js.__all__)


@every_module
def test_functions_have_examples_and_classes_docstrings(path):
    examples = doctest.DocTestParser().get_examples

    def is_documented(member):
        text = member.__doc__ or ""
        if inspect.isclass(member):  # a dataclass without one is given its signature
            return text and not text.startswith(f"{member.__name__}(")
        return text and (inspect.ismodule(member) or examples(text))

    bare = [name for name, member in public(path).items() if not is_documented(member)]
    assert not bare, ", ".join(bare)


@pytest.mark.slow
def test_the_site_builds_with_every_public_name(tmp_path):
    pytest.importorskip("mkdocstrings")
    from mkdocs.commands.build import build
    from mkdocs.config import load_config

    build(load_config(str(Path(__file__).parents[1] / "mkdocs.yml"), site_dir=str(tmp_path)))
    for path in PROMISED:
        page = (tmp_path / "reference" / path / "index.html").read_text(encoding="utf-8")
        headings = re.findall(r"<h2 [^>]*>(?:\s|<[^>]*>)*([\w.]+)", page)
        names = [name for name, member in public(path).items() if not inspect.ismodule(member)]
        assert [name for name in names if f"{path}.{name}" not in headings] == []
