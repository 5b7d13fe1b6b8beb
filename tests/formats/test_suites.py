"""The SBML semantic suite, BioModels and the BioNetGen benchmarks."""

import csv

import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose
from ode_support import roadrunner_course, solve

import jaxsim as js
from jaxsim.network.jumps import for_jumps

REFUSED = {
    "AlgebraicRule": "algebraic",
    "FastReaction": "fast",
    "CSymbolDelay": "delay",
    "fbc": "fbc",
}
SHARES = 5


def index(folder):
    return list(csv.DictReader((folder / "index.csv").read_text(encoding="utf-8").splitlines()))


def check_case(folder, row):
    case = row["case"]
    (path,) = (folder / case).glob("*.xml")
    reasons = [words for tag, words in REFUSED.items() if tag in row["tags"].split()]
    if reasons:
        with pytest.raises(js.ModelError, match="|".join(reasons)):
            js.load(path)
        return
    lines = (folder / case / f"{case}-settings.txt").read_text().splitlines()
    settings = {
        key: value.replace(",", " ").split() for key, _, value in (x.partition(":") for x in lines)
    }
    expected = np.loadtxt(folder / case / f"{case}-results.csv", delimiter=",", skiprows=1)
    keys = "start", "duration", "steps", "relative", "absolute"
    start, duration, steps, rtol, atol = (float(settings[key][0]) for key in keys)
    network, document = js.load(path), libsbml.readSBML(str(path))
    run = solve(
        network, np.linspace(start, start + duration, int(steps) + 1), network.structure.names
    )
    for name, column in zip(settings["variables"], expected.T[1:], strict=True):
        species = document.getModel().getSpecies(name)
        size = run[species.getCompartment()] if species and name in settings["concentration"] else 1
        assert_allclose(run[name] / size, column, rtol, atol, err_msg=f"{name} in {case}")


def test_the_semantic_case_with_every_feature(data):
    folder = data / "sbml-semantic"
    check_case(folder, next(row for row in index(folder) if row["case"] == "01000"))


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_the_semantic_suite(data, share):
    folder = data / "sbml-semantic"
    for row in index(folder)[share::SHARES]:
        check_case(folder, row)


def assert_close_to_peak(found, expected, tolerance, label):
    for name, course in expected.items():
        peak = np.abs(course).max()
        assert_allclose(found[name], course, 0, tolerance * peak, err_msg=f"{name} in {label}")


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_biomodels_and_their_exports_match_roadrunner(data, tmp_path, share):
    for row in index(data / "biomodels")[share::SHARES]:
        path, copy = data / "biomodels" / row["file"], tmp_path / "copy.xml"
        if "csymbol-delay" in row["features"]:
            with pytest.raises(js.ModelError, match="delay csymbol"):
                js.load(path)
            continue
        network, document = js.load(path), libsbml.readSBML(str(path))
        names = [species.getId() for species in document.getModel().getListOfSpecies()]
        assert (len(names), len(network.reactions)) == (int(row["species"]), int(row["reactions"]))
        times = np.linspace(0, 100, 51)
        found = solve(network, times, names)
        network.to_sbml(copy)
        for file in (path, copy):
            assert_close_to_peak(found, roadrunner_course(file, times, names), 1e-4, row["id"])


def test_counted_models_need_no_scaling(data):
    counted = [
        data / f"biomodels/BIOMD0000000{number}.xml" for number in ("012", "035", "091", "485")
    ]
    for path in [*counted, *(data / "dsmts").glob("*/*.xml")]:
        network = js.load(path)
        assert len(for_jumps(network).reactions) == len(network.reactions)


def test_a_model_in_moles_needs_scaling(data):
    path = data / "biomodels/BIOMD0000000065.xml"
    with pytest.raises(js.ModelError, match=r"0\.001 mole.*volume="):
        for_jumps(js.load(path))
    cell = js.load(path, volume=1e-15)
    assert cell.initial["A"] == pytest.approx(0.038 * 602214.076)
    assert len(for_jumps(cell).reactions) == 16


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("multistate", (9, 18, 9, 4)),
        ("multisite2", (66, 288, 9, 3)),
        ("egfr_net", (356, 3749, 43, 13)),
        ("BCR", (1122, 24388, 128, 9)),
        ("fceri_gamma2", (3744, 58276, 26, 6)),
    ],
)
def test_bionetgen_counts(data, name, counts):
    network = js.load(data / f"bngl-net/{name}.net")
    parts = network.species, network.reactions, network.params, network.observables
    assert tuple(map(len, parts)) == counts
    assert for_jumps(network) is network.structure


@pytest.mark.slow
def test_a_large_network_matches_bngsim(data):
    bngsim = pytest.importorskip("bngsim")
    path, times = data / "bngl-net/egfr_net.net", np.linspace(0, 10, 11)
    simulator = bngsim.Simulator(bngsim.Model.from_net(str(path)), method="ode", codegen=False)
    peer = simulator.run(t_span=(0, 10), n_points=11, rtol=1e-10, atol=1e-10)
    expected = dict(zip(peer.observable_names, np.asarray(peer.observables).T, strict=True))
    assert_close_to_peak(solve(js.load(path), times, expected), expected, 1e-6, "egfr_net")
