import jax
import numpy as np
import pytest

import jaxsim as js

fokker_planck = js.fokker_planck


def exact_potential(x, k):
    """For constant production and decay at rate 1."""
    return 2 * x - 4 * k * np.log(k + x)


def test_one_dimension_converges_at_second_order():
    """The mean is low, so that the wall at 0 matters."""
    errors = []
    for spacing in (1 / 8, 1 / 16):
        found = fokker_planck.stationary(js.models.birth_death(k=3.0), spacing=spacing)
        x, potential = found.grid("X"), exact_potential(found.grid("X"), 3.0)
        exact = np.exp(-potential) / (3 + x)
        exact /= np.trapezoid(exact, x)
        errors.append(np.trapezoid(np.abs(found.density("X") - exact), x))
        np.testing.assert_allclose(
            found.potential, potential - potential.min(), atol=spacing**2 / 4
        )
    assert errors[1] < 1e-3
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.1)


def test_a_conserved_total_leaves_one_dimension(tmp_path):
    found = fokker_planck.stationary(
        js.Network("A <-> B @ k, 1", {"k": 1}, {"A": 200}), sweep={"k": [1, 3]}
    )
    np.testing.assert_allclose(found.grid()[found.potential.argmin(-1)], [100, 50])
    np.testing.assert_allclose(found.var("A"), [50, 37.5], rtol=1e-6)
    np.testing.assert_allclose(
        found.pmf("A")[0, [99, 100, 101]], 1 / np.sqrt(100 * np.pi), rtol=0.015
    )
    found.save(tmp_path / "density.nc")
    np.testing.assert_array_equal(js.open(tmp_path / "density.nc").potential, found.potential)


def test_two_dimensions_in_time_with_cross_diffusion():
    """Far from 0, a linear network has the master equation's first two moments."""
    net = js.Network("A -> B @ 1\nB -> 0 @ 1", initial={"A": 100, "B": 60})
    found, t = fokker_planck.solve(net, [0.2], spacing=0.5), 0.2
    stays, moved = np.exp(-t), t * np.exp(-t)
    assert found.mean("B")[0] == pytest.approx(100 * moved + 60 * stays, rel=1e-7)
    assert found.cov("A", "B")[0] == pytest.approx(-100 * stays * moved, rel=1e-6)
    density = found.density("A", "B")[0]
    assert density.min() >= 0
    assert np.trapezoid(np.trapezoid(density, found.grid("B")), found.grid("A")) == pytest.approx(
        1, abs=1e-8
    )
    with pytest.raises(js.ModelError, match="one dimension"):
        _ = found.potential


def test_two_dimensions_at_rest():
    net = js.models.gene_expression(km=30.0, kp=2.0, gm=1.0, gp=1.0)
    found = fokker_planck.stationary(net, 1e-6, {"M": (0, 75), "P": (0, 150)}, spacing=0.5)
    np.testing.assert_allclose(
        [found.mean("P"), found.fano("P"), found.cov("M", "P")], [60, 2, 30], rtol=1e-5
    )


def test_bursts_and_gradients():
    net = js.Network("0 -> geometric(b) X @ 100\nX -> 0 @ 1", {"b": 1.0})

    def variance(b):  # 100 b (1 + b)
        return fokker_planck.stationary(net, bounds={"X": (0, 260)}, params={"b": b}).var("X")

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(variance))(1.0), [200, 300], rtol=1e-6)


def test_what_is_refused():
    with pytest.raises(js.ModelError, match="one or two dimensions"):
        fokker_planck.solve(js.models.vilar(), 1.0)
    with pytest.raises(js.ModelError, match="spacing must be"):
        fokker_planck.stationary(js.models.birth_death(), spacing=0.3)
    with pytest.raises(js.ModelError, match="has a delay"):
        fokker_planck.solve(js.Network("0 -> X @ 1 after 2"), 1.0)


def test_a_wall_does_not_drive_a_saturated_enzyme():
    """With its drift exact, the product is the integral of the catalytic rate."""
    enzyme = js.Network("E + S <-> C @ 1, 1\nC -> E + P @ 0.5", initial={"E": 5, "S": 30})
    density = fokker_planck.solve(enzyme, np.linspace(0, 2, 401), spacing=0.5)
    made = np.trapezoid(0.5 * density.mean("C"), density.times)
    assert density.mean("P")[-1] == pytest.approx(made, rel=1e-3)
