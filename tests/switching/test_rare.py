"""`rare` against the master equation and closed forms."""

import jax
import numpy as np
import pytest
from expectations import SIGMAS
from scipy import linalg, stats
from switching_support import assert_honest

import jaxsim as js
from jaxsim.switching import TooFewEvents, rare

# The threshold is a parameter, so that these tests share a kernel.
QUEUE = js.Network("0 <-> X @ k, g", {"k": 10, "g": 1, "top": 42}, observables={"over": "X - top"})
FULL = "over >= 0"


def by_master(net, condition, t_max, **options):
    """Bounds that hold the target keep the solver from leaving out so small a probability."""
    found = js.master.first_passage(net, condition, [t_max], bounds={"X": (0, 90)}, **options)
    return found.probability


def assert_near(found, exact, rtol=0.05):
    assert np.all(np.abs(found.probability - exact) <= SIGMAS * found.standard_error), found
    assert np.all(found.relative_error <= rtol)


def test_one_in_a_million_million():
    exact = by_master(js.models.birth_death(), "X >= 43", 10.0)
    assert 1e-12 < exact < 2e-12
    assert_near(rare(QUEUE, FULL, 10.0, coordinate="X", seed=0, params={"top": 43}), exact)


def test_errors_are_honest():
    exact = by_master(js.models.birth_death(), "X >= 30", 5.0)
    found = rare(QUEUE, FULL, 5.0, coordinate="X", seed=0, sweep={"top": [30] * 50}, n=4000)
    assert_honest(found.probability, found.standard_error, exact)


@pytest.mark.parametrize(("mean", "top"), [(10, 40), (1000, 1230), (0.05, 3), (10, 8)])
def test_a_race_against_time(mean, top):
    found = rare(QUEUE, FULL, 1.0, coordinate="X", seed=0, params={"k": mean, "g": 0, "top": top})
    assert_near(found, stats.poisson(mean).sf(top - 1))


def test_a_falling_coordinate():
    found = rare(QUEUE, "X == 0", 0.5, coordinate="X", seed=0, params={"k": 0}, initial={"X": 30})
    assert_near(found, (1 - np.exp(-0.5)) ** 30)


@pytest.mark.slow
def test_a_coordinate_that_falls_as_another_species_rises():
    net = js.Network("A -> B @ 1", initial={"A": 30})
    assert_near(rare(net, "B >= 30", 0.5, coordinate="A", seed=0), (1 - np.exp(-0.5)) ** 30)


@pytest.mark.slow
@pytest.mark.parametrize("mean", ["10", "8 + P/50"])
def test_an_event_made_of_a_few_huge_bursts(mean):
    counts = np.arange(301)  # the last stands for 300 or more
    size = np.full(301, 10.0) if mean == "10" else 8 + counts / 50
    jumps = 3 * stats.geom.pmf(counts[:, None] - counts + 1, 1 / (1 + size))
    jumps[-1] = 3 * stats.geom.sf(300 - counts, 1 / (1 + size))
    jumps = (jumps + np.diag(counts[1:], 1)) * (counts < 300)
    exact = linalg.expm(4 * (jumps - np.diag(jumps.sum(0))))[-1, 0]
    assert 1e-12 < exact < 1e-7
    lines = f"0 -> geometric({mean}) P @ 3 \n P -> 0 @ 1"
    net = js.Network(lines, observables={"over": "P - 300"})
    assert_near(rare(net, "over >= 0", 4.0, seed=0, method=js.NextReaction()), exact)


def test_certain_and_impossible_events():
    sure = rare(QUEUE, FULL, 1.0, coordinate="X", seed=0, initial={"X": 50})
    assert (sure.probability, sure.standard_error) == pytest.approx((1, 0))
    with pytest.warns(TooFewEvents, match="No chain met"):
        never = rare(QUEUE, FULL, 1.0, coordinate="X", seed=0, params={"k": 0}, budget=1e8)
    assert never.probability == 0 < never.standard_error < 1e-4


def test_too_small_a_run_says_so():
    with pytest.warns(TooFewEvents, match="too few chains|No chain met"):
        rare(QUEUE, FULL, 10.0, coordinate="X", seed=0, n=200)


def test_results_and_jit(tmp_path):
    def solve(seed):
        return rare(QUEUE, FULL, 2.0, coordinate="X", seed=seed, sweep={"top": [20, 25]}, rtol=0.1)

    found = solve(3)
    np.testing.assert_allclose(jax.jit(solve)(3).probability, found.probability)
    found.save(tmp_path / "rare.nc")
    np.testing.assert_array_equal(js.open(tmp_path / "rare.nc").probability, found.probability)
    assert list(found.to_pandas().index) == [20, 25]
    assert found.plot().get_yscale() == "log"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinate": "x"}, "coordinate=: 'x'.*Did you mean 'X'"),
        ({"coordinate": "k"}, "must read a species"),
        ({"coordinate": "log(X)"}, "infinite or NaN"),
        ({"t_max": -1.0}, "before the start"),
        ({"t_max": [1.0, 2.0]}, "one time"),
        ({"n": 0}, "whole number"),
        ({"seed": None}, "needs a seed"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(js.ModelError, match=message):
        rare(QUEUE, FULL, **({"t_max": 1.0, "seed": 0} | options))


def test_paths_beyond_the_budget_are_refused():
    with pytest.raises(js.SimulationError, match="Raise budget="):
        rare(QUEUE, FULL, 1e9, coordinate="X", seed=0, budget=1e7)


def test_a_coordinate_that_hides_a_species():
    # B is Poisson at every time, and can only rise, but its prospects depend on A.
    net = js.Network("0 -> A @ 5 \n A -> B @ 1")
    found = rare(net, "B >= 36", 3.0, coordinate="B", seed=0)
    assert_near(found, stats.poisson(5 * (2 + np.exp(-3))).sf(35))


@pytest.mark.slow
def test_schlogl_leaves_its_low_state():
    net = js.models.schlogl(k4=6.5, X=5)
    assert_near(rare(net, "X >= 80", 10.0, coordinate="X", seed=0), by_master(net, "X >= 80", 10.0))


@pytest.mark.slow
@pytest.mark.parametrize("t_max", [0.01, 3.0])
def test_a_start_whose_far_tail_matters(t_max):
    net, pmf = js.models.birth_death(), stats.poisson(10).pmf(np.arange(60))
    exact = by_master(net, "X >= 42", t_max, initial=js.Distribution.from_pmf(net, "X", pmf))
    start = js.Distribution.from_pmf(QUEUE, "X", pmf)
    assert_near(rare(QUEUE, FULL, t_max, coordinate="X", seed=0, initial=start), exact)


@pytest.mark.slow
def test_time_events_and_delays_travel_with_a_chain():
    # What starts before t = 2 arrives by 3, at a rate of 2 t that an event doubles at t = 1.
    doubling = js.Event(every=1, set={"k": "2*k"})
    net = js.Network("0 -> X @ k*t after 1", {"k": 2.0}, events=[doubling])
    assert_near(rare(net, "X >= 12", 3.0, seed=0), stats.poisson(1 + 6).sf(11))


@pytest.mark.slow
def test_a_method_that_leaps_over_levels():
    net, options = js.models.birth_death(k=1000, X=1000), {"seed": 0, "method": js.TauLeap()}
    plain = js.first_passage(net, "X >= 1095", 1.0, n=100_000, **options)
    found = rare(net, "X >= 1095", 1.0, **options)
    error = np.hypot(found.standard_error, plain.standard_error)
    assert abs(found.probability - plain.probability) <= SIGMAS * error


@pytest.mark.parametrize(
    "condition",
    ["(Y >= 98 or X >= 24) and t >= 1", "max(X + 74, Y) >= 98", "not (X < 24 and Y < 98)"],
)
@pytest.mark.slow
def test_each_way_to_the_target_counts(condition):
    net, exact = js.Network("0 -> X @ 5\n0 -> Y @ 50"), stats.poisson.sf([23, 97], [5, 50]).sum()
    assert_near(rare(net, condition, 1.0, seed=0), exact)


def test_ways_that_overlap_count_once():
    found = rare(js.Network("0 -> X @ 5"), "X >= 20 or X > 19 or X >= 22", 1.0, seed=0)
    assert_near(found, stats.poisson.sf(19, 5))
