import jax
import numpy as np
import pytest
from scipy import special

import jaxsim as js

SCHLOGL = js.models.schlogl()


def exact_schlogl(k4):
    x = np.arange(300.0)
    up, down = 0.15 * x * (x - 1) + 20, 0.0015 * x * (x - 1) * (x - 2) + k4[:, None] * x
    steps = np.log(up[:-1] / down[:, 1:])
    return special.softmax(np.pad(steps, [(0, 0), (1, 0)]).cumsum(1), axis=1)


def distance(found, exact, name):
    return np.abs(found.pmf(name, size=1000) - exact.pmf(name, size=1000)).sum(-1).max() / 2


def test_schlogl_at_300_values():
    k4, x = np.linspace(2, 5, 300), np.arange(300)
    found, exact = js.moments.stationary(SCHLOGL, sweep={"k4": k4}), exact_schlogl(k4)
    np.testing.assert_allclose(found.mean("X"), exact @ x, rtol=0.01)
    np.testing.assert_allclose(found.var("X"), exact @ x**2 - (exact @ x) ** 2, rtol=0.02)
    assert np.abs(found.pmf("X", size=300) - exact).sum(1).max() / 2 < 0.01
    assert found.eigenvalues.shape == (300, 12) and (found.eigenvalues.real < 0).all()
    assert found.plot().get_xlabel() == "k4"


@pytest.mark.parametrize("k4", [2.0, 3.0, 3.75, 4.3, 5.0])
def test_schlogl_from_a_cold_start(k4):
    found, (exact,) = (
        js.moments.stationary(SCHLOGL, params={"k4": k4}),
        exact_schlogl(np.array([k4])),
    )
    assert found.mean("X") == pytest.approx(exact @ np.arange(300), rel=0.01)
    assert np.abs(found.pmf("X", size=300) - exact).sum() / 2 < 0.01


def test_it_is_the_zero_information_closure(tmp_path):
    found = js.moments.stationary(SCHLOGL, bounds={"X": (0, 200)})
    assert (found.mean("X"), found.var("X")) == pytest.approx((40.2568, 839.91), rel=1e-5)
    x, pmf, equations = np.arange(201.0), found.pmf("X"), js.moments.equations(SCHLOGL, 12)
    terms = np.hstack([equations.A, equations.A_higher]) * (pmf @ x[:, None] ** np.arange(15))
    assert (np.abs(terms.sum(1)) <= 1e-7 * np.abs(terms).sum(1)).all()
    polynomial = np.polynomial.Chebyshev.fit(x[:120], np.log(pmf[:120]), 12)
    np.testing.assert_allclose(polynomial(x[:120]), np.log(pmf[:120]), atol=1e-5)

    found.save(tmp_path / "rest.nc")
    opened = js.open(tmp_path / "rest.nc")
    np.testing.assert_array_equal(opened.pmf("X"), pmf)
    np.testing.assert_array_equal(opened.relaxation_times, found.relaxation_times)
    assert "X_pmf" in opened.to_xarray()


def test_bounds_that_cut_off_mass_raise():
    with pytest.raises(js.SimulationError, match=r"cut off real probability.* upper limit of 'X'"):
        js.moments.stationary(SCHLOGL, bounds={"X": (0, 60)})
    assert js.moments.stationary(SCHLOGL, bounds={"X": (0, 60)}, on_failure="flag").failed


@pytest.mark.slow
def test_schlogl_in_time():
    found = js.moments.solve(SCHLOGL, 10.0, order=12, closure="maxent")
    assert (found.mean("X")[0], found.var("X")[0]) == (25, 0)
    assert (found.mean("X")[-1], found.var("X")[-1]) == pytest.approx((37.147, 843.29), rel=1e-3)
    assert distance(found, js.master.solve(SCHLOGL, 10.0), "X") < 0.01


@pytest.mark.slow
def test_a_gene_that_represses_itself():
    net = js.Network("G -> G + P @ 20\nP -> 0 @ 1\nG + P <-> H @ 0.1, 1", initial={"G": 1})
    found, exact = js.moments.stationary(net, order=8), js.master.stationary(net)
    assert found.cov("G", "P") == pytest.approx(exact.cov("G", "P"), rel=1e-6)
    assert distance(found, exact, "P") < 0.01
    assert found.eigenvalues.shape == (16,)  # the square of G is G


@pytest.mark.slow
def test_absorbing_states():
    net = js.Network("X -> 2 X @ 2\n2 X -> X @ 0.01\nX -> 0 @ 1", initial={"X": 100})
    assert js.moments.stationary(net, order=2).pmf("X")[0] == 1
    with pytest.raises(js.SimulationError, match="several closed sets"):
        js.moments.stationary(js.models.sir(S=10), order=2)


@pytest.mark.slow
def test_the_gradient_at_rest_needs_no_bounds():
    def mean(k4):
        return js.moments.stationary(SCHLOGL, params={"k4": k4}).mean("X")

    difference = (mean(3.6001) - mean(3.5999)) / 2e-4
    assert jax.jit(jax.grad(mean))(3.6) == pytest.approx(difference, rel=1e-4)


@pytest.mark.slow
def test_an_input_and_an_event():
    net = js.Network(
        "0 -> X @ k\n2 X -> 0 @ 0.05",
        {"k": js.Steps({0: 0.0, 1: 10.0})},
        events=js.Event(at=3, set={"X": "floor(X/2)"}),
    )
    times = [0.5, 2.0, 3.0, 4.0]
    found, exact = js.moments.solve(net, times, 6, "maxent"), js.master.solve(net, times)
    np.testing.assert_allclose(found.mean("X"), exact.mean("X"), rtol=1e-3)
    np.testing.assert_allclose(found.var("X"), exact.var("X"), rtol=1e-2)


@pytest.mark.slow
def test_a_linear_network_finds_its_density_when_asked():
    gene = js.models.telegraph()
    found, exact = js.moments.stationary(gene), js.master.stationary(gene)
    assert found.fano("M") == pytest.approx(8.5, rel=1e-9)
    k = np.arange(13)
    factorial_moments = 30.0**k * special.poch(0.5, k) / special.poch(1, k)  # of a Poisson-Beta law
    assert found.moment("M", 12) == pytest.approx(special.stirling2(12, k) @ factorial_moments)
    assert distance(found, exact, "M") < 0.02
