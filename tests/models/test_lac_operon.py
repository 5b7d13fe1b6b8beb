import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expectations import SIGMAS

import jaxsim as js

LAC, TMG = js.models.lac_operon(), js.models.lac_tmg()
HYBRID = js.Hybrid(["B", "P", "T"])


def induced(cells):
    return cells["P"] > 70


def test_the_steady_states_are_those_of_the_published_equations():
    expected = [  # M, B, A, L and P in mM at L_e = 0.04, worked out independently
        [2.270e-6, 1.537e-6, 5.897e-3, 0.1347, 3.166e-5],
        [1.325e-5, 8.975e-6, 3.759e-2, 0.1742, 1.849e-4],
        [3.751e-4, 2.540e-4, 0.2358, 0.1853, 5.232e-3],
    ]
    found = js.ode.steady_states(LAC)
    np.testing.assert_allclose([[s[f"{x}_mM"] for x in "MBALP"] for s in found], expected, 5e-4)
    assert [state.stable for state in found] == [True, False, True]


@pytest.mark.slow
def test_the_tmg_curve_is_s_shaped():
    # Each level of permease is steady at one dose, which has a closed form.
    p = TMG.params
    inside = np.geomspace(1e-3, 0.5, 20_000)
    bound = p["K_1"] * (np.exp(-p["mu"] * p["tau_M"]) * inside) ** 2
    mrna = (p["gamma_0"] + p["alpha_M"] * (1 + bound) / (p["K"] + bound)) / (p["gamma_M"] + p["mu"])
    permease = mrna * p["alpha_P"] * np.exp(-p["mu"] * (p["tau_B"] + p["tau_P"]))
    permease /= p["gamma_P"] + p["mu"]
    loss = p["beta_T"] * inside / (p["K_T"] + inside) + (p["gamma_T"] + p["mu"]) * inside / permease
    dose = p["K_Te"] * loss / (p["alpha_T"] - loss)
    turns = np.sort(dose[1:-1][np.diff(np.sign(np.diff(dose))) != 0])
    np.testing.assert_allclose(turns, [0.0069, 0.0152], atol=5e-5)
    np.testing.assert_allclose(js.ode.bifurcation(TMG, "T_e", (0.003, 0.02)).folds, turns, 1e-5)


def test_hysteresis_spans_the_folds_and_survives_changes_of_five_percent():
    rng = np.random.default_rng(0)
    changed = {
        name: value * np.append(1, rng.uniform(0.95, 1.05, 100))
        for name, value in LAC.params.items()
        if name not in ("L_e", "omega")
    }
    ramp = {"L_e": js.Interpolated([0, 1e6, 2e6], [0.01, 0.09, 0.01])}
    run = js.simulate(
        LAC, np.linspace(0, 2e6, 321), method=js.ODE(), params=ramp, per_chain=changed
    )
    lactose, on = np.linspace(0.01, 0.09, 161), np.asarray(run["B_mM"]) > 2e-5
    switches_on = lactose[on[:, :161].argmax(axis=1)]
    switches_off = lactose[on[:, :159:-1].argmax(axis=1)]
    assert switches_on[0] == pytest.approx(0.062, abs=0.001)
    assert switches_off[0] == pytest.approx(0.028, abs=0.001)
    assert switches_off.max() < 0.04 < switches_on.min()


def test_cells_switch_both_ways_at_a_steady_dose():
    permease = np.asarray(js.simulate(TMG, 4000.0, n=100, seed=0, method=HYBRID)["P"])
    has_been_on = np.maximum.accumulate(permease, axis=1) > 150
    assert has_been_on[:, -1].sum() > 30
    assert (has_been_on & (permease < 5)).any(axis=1).sum() > 15
    assert np.mean((permease > 30) & (permease < 100)) < 0.1  # and are seldom in between


@pytest.mark.slow
def test_hybrid_cells_switch_on_as_often_as_exact_ones():
    hybrid, exact = (
        js.first_passage(
            TMG, "P > 150", 300.0, n=600, seed=seed, method=method, params={"T_e": 0.009}
        )
        for seed, method in enumerate((HYBRID, None))
    )
    error = np.hypot(hybrid.standard_error, exact.standard_error)
    assert abs(hybrid.probability - exact.probability) < SIGMAS * error < exact.probability / 2


@pytest.mark.slow
def test_two_rates_that_follow_the_dose_predict_the_full_model():
    sweep, times, n = {"T_e": [0.0074, 0.0078]}, np.array([1000.0, 2500.0]), 300
    rates = js.switching.rates(
        TMG, "P < 5", "P > 150", seed=1, method=HYBRID, sweep=sweep, rtol=0.1
    )
    assert rates.up[1] > rates.up[0]
    assert rates.down[1] < rates.down[0] / 4

    def two_state(up, down):
        return (up / (up + down))[:, None] * -np.expm1(-np.outer(up + down, times))

    predicted = two_state(rates.up, rates.down)
    variance = predicted * (1 - predicted) / n
    variance += (two_state(rates.up + rates.up_standard_error, rates.down) - predicted) ** 2
    variance += (two_state(rates.up, rates.down + rates.down_standard_error) - predicted) ** 2
    cells = js.simulate(TMG, times, n=n, seed=2, method=HYBRID, sweep=sweep)
    assert (abs(induced(cells).mean(axis=1) - predicted) < SIGMAS * np.sqrt(variance)).all()


def test_feedback_holds_a_colony_at_half_induced():
    def control(colony, end):
        share = induced(colony).mean()
        dose = jnp.clip(0.0077 + 0.01 * (0.5 - share), 0.006, 0.012)
        run = js.simulate(TMG, end[None], initial=colony, method=HYBRID, params={"T_e": dose})
        return run.final, share

    colony = js.simulate(TMG, 0.0, n=100, seed=0, method=HYBRID).final
    _, shares = jax.lax.scan(control, colony, jnp.arange(10.0, 1501.0, 10.0))
    assert shares[0] == 0
    # Left alone, even at the ideal dose, 100 cells would stray by 0.05.
    assert np.sqrt(np.mean((shares[50:] - 0.5) ** 2)) < 0.025
