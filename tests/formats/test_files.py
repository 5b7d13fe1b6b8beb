"""Antimony, BioNetGen, and what can be wrong with a file of any format."""

import contextlib
import subprocess
import sys

import antimony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxsim as js

ANTIMONY = "model decay\n  J: A => B; k*A  # é\n  A = 10; B = 0; k = 0.5\nend\n"
NET = """# Created by BioNetGen
begin parameters
    1 k     0.5  # Constant
    2 A0    4/k + 2  # ConstantExpression
end parameters
begin functions
    1 slow() if(Total > 5, k, 2*k)
end functions
begin species
    1 A(b) A0
    2 A(b!1).A(b!1) 0
    3 $Source() 3
end species
begin reactions
    1 1,1 2 0.5*k #_R1
    2 3 1 k
    3 1 0 slow
end reactions
begin groups
    1 Total 1,2*2
    2 Nothing
end groups
"""


def as_sbml(text):
    antimony.clearPreviousLoads()
    antimony.loadAntimonyString(text)
    return antimony.getSBMLString(antimony.getMainModuleName())


TEXTS = {".ant": ANTIMONY, ".net": NET, ".xml": as_sbml(ANTIMONY)}


def written(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_antimony(tmp_path):
    network = js.load(written(tmp_path / "a.ant", ANTIMONY))
    assert (network.initial, network.params["k"]) == ({"A": 10, "B": 0}, 0.5)
    assert_allclose(network.propensities(network.initial), [5])


def test_antimony_names_a_character_that_it_cannot_read(tmp_path):
    with pytest.raises(js.ModelError, match=r"Line 3: .*'\\xa0'"):
        js.load(written(tmp_path / "a.ant", ANTIMONY.replace("A = 10", "A =\xa010")))


def test_imports_are_found_beside_the_file(tmp_path):
    folder = tmp_path / "modèles 100%"
    folder.mkdir()
    written(folder / "part.ant", ANTIMONY)
    whole = written(folder / "whole.ant", 'import "part.ant"\nmodel *main\n one: decay()\nend')
    assert js.load(whole).initial == {"one_A": 10, "one_B": 0}


def test_external_comp_models_must_be_local(tmp_path):
    folder = tmp_path / "modèles 2"
    folder.mkdir()
    written(folder / "part.xml", TEXTS[".xml"])
    text = """<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2"
      xmlns:comp="http://www.sbml.org/sbml/level3/version1/comp/version1" comp:required="true">
      <model><comp:listOfSubmodels><comp:submodel comp:id="one" comp:modelRef="part"/>
      </comp:listOfSubmodels></model><comp:listOfExternalModelDefinitions>
      <comp:externalModelDefinition comp:id="part" comp:source="{}" comp:modelRef="decay"/>
      </comp:listOfExternalModelDefinitions></sbml>"""
    path = folder / "whole.xml"
    assert js.load(written(path, text.format("part.xml"))).initial == {"one__A": 10, "one__B": 0}
    for source, words in (("https://example.invalid/a.xml", "not a local"), ("no.xml", "no.xml")):
        with pytest.raises(js.ModelError, match=words):
            js.load(written(path, text.format(source)))


def test_bionetgen(tmp_path):
    path = written(tmp_path / "a.net", NET)
    network = js.load(path)
    assert network.initial == {"A(b)": 10, "A(b!1).A(b!1)": 0, "Source()": 3}
    assert network.replace(params={"k": 1}).initial["A(b)"] == 6
    assert network.stoichiometry.tolist() == [[-2, 1, -1], [1, 0, 0], [0, 0, 0]]
    assert_allclose(network.propensities([[4, 0, 3], [4, 1, 3]]), [[3, 1.5, 4], [3, 1.5, 2]])
    assert network.structure.totals["Total"] == {"A(b)": 1, "A(b!1).A(b!1)": 2}
    scaled = js.load(path, molecules_per_unit=10)
    assert_allclose(scaled.propensities([40, 0, 30]), [0.025 * 40 * 39, 15, 40])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("2 3 1 k", "2 9 1 k", "Line 16 .*no species number '9'"),
        ("2 3 1 k", "2 3 1 K", "Line 16 .*Did you mean 'k'"),
        ("2 3 1 k", "2 3 1 MM k k", "MM rate law"),
        ("2 3 1 k", "2 3 1", "Line 16 .*columns"),
        ("2 3 1 k\n    3 1", "2 3 1\n    k 3 1", "Line 16 .*columns"),
        ("2 A0 ", "2 k ", "defined twice"),
        ("begin parameters", "begin model", "generate_network"),
    ],
)
def test_bionetgen_faults(tmp_path, old, new, words):
    with pytest.raises(js.ModelError, match=words):
        js.load(written(tmp_path / "a.net", NET.replace(old, new)))


@pytest.mark.parametrize("suffix", TEXTS)
def test_windows_files_load_as_clean_ones_do(tmp_path, suffix):
    clean = js.load(written(tmp_path / f"a{suffix}", TEXTS[suffix]))
    windows = TEXTS[suffix].replace("\n", "\r\n").encode("utf-8-sig")
    assert str(js.load(written(tmp_path / f"模型 é{suffix.upper()}", windows))) == str(clean)


@pytest.mark.parametrize("suffix", TEXTS)
def test_broken_files_are_named(tmp_path, suffix):
    text, path = TEXTS[suffix], tmp_path / f"broken{suffix}"
    with pytest.raises(js.ModelError, match=r"broken.*No such file"):
        js.load(path)
    others = [other for other in TEXTS.values() if other != text]
    for content in (text[: len(text) // 2], text.encode("utf-16"), *others):
        with pytest.raises(js.ModelError, match=r"broken.*Line \d+"):
            js.load(written(path, content))
    for content in ("", " \n", "# nothing\n"):
        with pytest.raises(js.ModelError, match="broken"):
            js.load(written(path, content))


def test_limits_and_arguments(tmp_path):
    path = written(tmp_path / "a.ant", ANTIMONY)
    for options in ({"max_bytes": 10}, {"volume": -1}, {"volume": 1, "molecules_per_unit": 1}):
        with pytest.raises(js.ModelError, match=next(iter(options))):
            js.load(path, **options)
    with pytest.raises(js.ModelError, match=r"\.sbml"):
        js.load(written(tmp_path / "a.txt", ANTIMONY))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('<!DOCTYPE sbml [<!ENTITY e SYSTEM "other.txt">]><sbml>&e;</sbml>', "entities"),
        ("<sbml>" + "<a>" * 5000, "nested"),
        ("<html/>", "not SBML"),
    ],
    ids=["entity", "deep", "html"],
)
def test_xml_that_is_not_read(tmp_path, text, words):
    with pytest.raises(js.ModelError, match=words):
        js.load(written(tmp_path / "a.xml", text))


@pytest.mark.parametrize("suffix", TEXTS)
@settings(max_examples=100)
@given(data=st.data())
def test_a_damaged_file_loads_or_is_refused(tmp_path, suffix, data):
    text = TEXTS[suffix]
    start = data.draw(st.integers(0, len(text)))
    end = start + data.draw(st.integers(0, 12))
    damaged = text[:start] + data.draw(st.text('AkJ0129 \n,*()<>/"=;.-é', max_size=4)) + text[end:]
    with contextlib.suppress(js.ModelError):
        assert isinstance(js.load(written(tmp_path / f"a{suffix}", damaged)), js.Network)


def test_heavy_libraries_wait_until_used_even_under_jit():
    code = """if True:
        import sys, jax, jaxsim as js
        heavy = {"libsbml", "antimony", "diffrax", "equinox", "matplotlib"} & set(sys.modules)
        assert not heavy, heavy
        net = js.Network("0 -> X @ k", {"k": 1})
        run = lambda k: js.simulate(net, [2.0], method=js.ODE(), params={"k": k})["X"].sum()
        assert abs(jax.jit(run)(3.0) - 6) < 1e-9"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rounding_spares_the_level_of_a_boundary_species(tmp_path):
    (path := tmp_path / "cell.ant").write_text(
        "unit substance = 1e-9 mole; compartment c = 1; species $S in c = 0.5, X in c = 100\n"
        "J1: S => X; c*100*S; J2: X => ; c*X"
    )
    with pytest.raises(js.ModelError, match="rounded=True"):
        js.simulate(js.load(path, volume=1e-15), 1.0, seed=0)
    cell = js.load(path, volume=1e-15, rounded=True)
    assert cell.initial == {"X": 60}
    assert js.master.stationary(cell).mean("X") == pytest.approx(50 * 0.602214076)


def test_bionetgen_rounds_a_half_up(tmp_path):
    (path := tmp_path / "half.net").write_text(
        "begin parameters\n1 n 5\n2 A0 rint(n/2)\nend parameters\n"
        "begin species\n1 A() A0\nend species\nbegin reactions\n1 1 0 n\nend reactions\n"
    )
    assert js.load(path).initial == {"A()": 3}


def test_rounding_covers_events_and_warns_of_what_vanishes(tmp_path):
    (path := tmp_path / "dose.ant").write_text(
        "J: X => Y; 0; X = 1; Y = 0.01; at time >= 1: X = 20"
    )
    with pytest.warns(UserWarning, match="Y were rounded to 0"):
        cell = js.load(path, molecules_per_unit=1.23, rounded=True)
    assert js.simulate(cell, [0.0, 2.0], seed=0)["X"].tolist() == [[1, 25]]
