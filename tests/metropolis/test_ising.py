"""The Ising model against enumeration and Kaufman's exact values."""

import functools

import jax
import numpy as np
import pytest
from expectations import SIGMAS, assert_frequency, assert_mean, assert_moments
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import jaxsim as js
from jaxsim.metropolis import MixingWarning, binder_crossing, ising
from jaxsim.metropolis.spins import model, whole_lattice
from jaxsim.metropolis.spins.words import Packing

pytestmark = pytest.mark.filterwarnings("error::jaxsim.metropolis.MixingWarning")
updates = pytest.mark.parametrize("update", ["random", "checkerboard"])
MANY = 32 * js.lockstep.resources.thread_count()  # replicas that fill the widest lanes


def energy_of(spins, coupling=1.0, field=0.0):
    spins = np.asarray(spins)
    bonds = spins * (np.roll(spins, 1, -1) + np.roll(spins, 1, -2))
    return -coupling * bonds.mean((-2, -1)) - field * spins.mean((-2, -1))


@functools.cache
def all_lattices(size):
    bits = (np.arange(2 ** (size * size))[:, None] >> np.arange(size * size)) & 1
    return (2 * bits - 1).astype(np.int8).reshape(-1, size, size)


def enumerated(size, temperature, coupling, field):
    e, m = energy_of(all_lattices(size), coupling, field), all_lattices(size).mean((1, 2))
    m = m if field else abs(m)
    mean = functools.partial(np.average, weights=np.exp(-(e - e.min()) * size**2 / temperature))
    return {
        "mean_energy": mean(e),
        "mean_magnetization": mean(m),
        "specific_heat": size**2 * (mean(e**2) - mean(e) ** 2) / temperature**2,
        "susceptibility": size**2 * (mean(m**2) - mean(m) ** 2) / temperature,
        "binder": 1 - mean(m**4) / (3 * mean(m**2) ** 2),
    }


def assert_average(run, name, expected):
    error = np.asarray(run.standard_error(name))
    assert (abs(getattr(run, name) - np.array(expected)) <= SIGMAS * error).all(), name


@pytest.mark.parametrize(("coupling", "field"), [(1, 0), (-0.8, 0), (0.7, -0.4), (0, 0.5)])
@pytest.mark.parametrize(("size", "update"), [(4, "random"), (4, "checkerboard"), (3, "random")])
def test_against_enumeration(size, update, coupling, field):
    temperatures, terms = [1.5, 2.269, 3.5, 30.0], {"coupling": coupling, "field": field}
    run = ising(size, temperatures, 2000, n=256, seed=0, update=update, **terms)
    exact = [enumerated(size, temperature, **terms) for temperature in temperatures]
    for name in exact[0]:
        assert_average(run, name, [values[name] for values in exact])


@updates
def test_twenty_by_twenty_against_kaufman(update):
    run = ising(20, [1.5, 2.269, 3.5], 5000, n=64, seed=0, update=update)
    assert run.energy.shape == run.magnetization.shape == (3, 64, 5000)
    assert_average(run, "mean_energy", [-1.9511166, -1.4456080, -0.66012232])
    assert_average(run, "specific_heat", [0.19727454, 1.6106607, 0.24775682])
    cold, critical, hot = run.relaxation_time
    assert critical > 8 * max(cold, hot)


@pytest.mark.slow
def test_critical_temperature():
    temperatures = np.linspace(2.23, 2.31, 5)
    runs = [
        ising(size, temperatures, 20_000, n=64, seed=size, update="checkerboard")
        for size in (16, 32)
    ]
    assert binder_crossing(*runs) == pytest.approx(2.269, rel=0.005)


@pytest.mark.slow
def test_rare_flips_come_at_their_rate():
    """At this temperature only the tie-break accepts them."""
    for update in ("random", "checkerboard"):
        run = ising(4, 0.8, 20_000, n=256, seed=0, update=update)
        assert_mean(run.energy.mean(1), enumerated(4, 0.8, 1, 0)["mean_energy"])


def test_free_spins_relax_as_theory_says():
    """Each attempt flips one, so m falls by 2 / N of itself: Ehrenfest's urn."""
    run = ising(20, 1.0, 1, n=4096, seed=0, start="up", warmup=0, record_every=100, coupling=0)
    np.testing.assert_array_equal(run.flips, [100, 200, 300, 400])
    mean = (1 - 2 / 400) ** 400
    square = 1 / 400 + (1 - 1 / 400) * (1 - 4 / 400) ** 400
    assert_moments(run.magnetization[:, -1], mean, square - mean**2)  # 0 if replicas shared sites


@updates
def test_replicas_and_temperatures_are_independent(update):
    run = ising(20, [4.0, 4.0], 3, n=2048, seed=0, start="up", warmup=0, update=update)
    m = np.asarray(run.magnetization[..., -1])
    for a, b in (m[0], m[1]), (m[0, ::2], m[0, 1::2]), (m[0, :1024], m[0, 1024:]):
        assert stats.pearsonr(a, b).pvalue > 1e-5
    assert_frequency(
        ising(20, 1.0, 1, n=512, seed=0, warmup=1, update=update).magnetization > 0, 0.5
    )


@updates
def test_a_replica_depends_on_neither_n_nor_the_records(update):
    options = {"seed": 3, "warmup": 0, "update": update}
    many = ising(20, 2.5, 12, n=MANY, **options)
    few = ising(20, 2.5, 12, n=2, record_every=1200, **options)
    np.testing.assert_allclose(few.energy, many.energy[:2, 2::3], rtol=1e-13)
    np.testing.assert_array_equal(few.spins, many.spins[:2])
    np.testing.assert_allclose(many.energy[:, -1], energy_of(many.spins), atol=1e-13)


@updates
def test_given_spins_stay_where_nothing_can_flip(update):
    start = np.ones((2, 1, 20, 20), int)
    start[0, :, :, 3:9] = start[1, :, 5:12] = -1
    run = ising(20, [0.01, 0.02], 5, n=MANY, seed=0, start=start, update=update)
    np.testing.assert_array_equal(run.spins, np.broadcast_to(start, run.spins.shape))
    np.testing.assert_allclose(run.energy, -1.8)


def test_the_checkerboard_leaves_stripes():
    stripes = np.outer([1, -1, 1, -1], np.ones(4))
    run = ising(4, 1.5, 1000, n=256, seed=0, start=stripes, update="checkerboard")
    assert_average(run, "mean_energy", enumerated(4, 1.5, 1, 0)["mean_energy"])


def test_a_quench_is_reported_until_it_is_dropped():
    run = ising(20, 2.0, 2000, n=MANY, seed=0, warmup=0, update="checkerboard")
    assert run.energy[:, 0].mean() > -1.3
    assert 20 < run.settling_time < 500
    with pytest.warns(MixingWarning, match="T = 2,"):
        _ = run.specific_heat
    assert_average(run.after(1000), "mean_energy", -1.7455645)  # Onsager's, to 1e-6 at this size


@settings(max_examples=20)
@given(st.integers(1, 50))
def test_packing_loses_nothing(half):
    spins = np.random.default_rng(half).choice([-1, 1], (2, 2 * half, 2 * half))
    packing = Packing(2 * half)
    np.testing.assert_array_equal(packing.unpacked(packing.packed(spins)), spins)


@updates
def test_a_large_lattice(update):
    run = ising(70, 3.5, 200, n=MANY, seed=0, warmup=60, update=update)
    np.testing.assert_allclose(run.energy[:, -1], energy_of(run.spins), atol=1e-13)
    assert_mean(run.energy.mean(1), -0.660122)


@pytest.mark.slow
@updates
def test_the_engines_agree(update):
    fused, vmapped = (
        ising(4, [1.5, 3], 30, n=3, seed=0, warmup=0, update=update, engine=engine)
        for engine in ("fused", "vmap")
    )
    assert (fused.engine, vmapped.engine) == ("fused", "vmap")
    np.testing.assert_allclose(fused.energy, vmapped.energy, atol=1e-13)


@pytest.mark.slow
def test_a_lattice_shared_among_threads_has_the_same_spins(monkeypatch):
    options = {"n": 2, "seed": 0, "warmup": 0, "update": "checkerboard", "record_every": 3 * 4900}
    expected = ising(70, [2.0, 3.0], 9, engine="fused", **options)
    monkeypatch.setattr(model, "_shares_lattices", lambda size: True)
    monkeypatch.setattr(whole_lattice, "_BLOCK", 1)
    run = ising(70, [2.0, 3.0], 9, **options)
    assert run.engine == "xla"
    np.testing.assert_array_equal(run.spins, expected.spins)
    np.testing.assert_allclose(run.energy, expected.energy, atol=1e-13)


def test_under_jit_and_vmap():
    def run(temperature):
        return ising(4, temperature, 2000, n=256, seed=0)

    both = jax.jit(jax.vmap(run))(np.array([1.5, 3.5]))
    np.testing.assert_allclose(both.energy[1], run(3.5).energy, atol=1e-13)
    with pytest.raises(js.ModelError, match="no gradient"):
        jax.grad(lambda temperature: run(temperature).mean_energy)(2.0)


def test_export_and_plots(tmp_path):
    run = ising(4, [2.0, 3.0], 400, n=MANY, seed=0).after(10)
    assert run.to_xarray()["energy"].dims == ("temperature", "chain", "draw")
    assert len(run.to_pandas()) == 2 * MANY * 390
    run.save(tmp_path / "spins.nc")
    again = js.open(tmp_path / "spins.nc")
    for name in ("energy", "spins", "sweeps"):
        np.testing.assert_array_equal(getattr(again, name), getattr(run, name))
    assert run.plot().get_xlabel() == "temperature"
    assert run.plot("energy").get_xlabel() == "sweeps"
    assert run.plot_spins(3).get_title() == "T = 3"
    assert "specific_heat" in run._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0}, "positive"),
        ({"temperature": [2, -1]}, "not -1"),
        ({"temperature": np.nan}, "positive"),
        ({"size": 1}, "size"),
        ({"size": 5, "update": "checkerboard"}, "even"),
        ({"update": "checker"}, "checkerboard"),
        ({"update": "checkerboard", "record_every": 5}, "multiple of 16"),
        ({"record_every": 1000}, "only 160"),
        ({"start": "Random"}, "'random'"),
        ({"start": np.zeros((4, 4))}, "1 or -1"),
        ({"start": np.ones((3, 4, 4))}, "shape"),
        ({"field": np.inf}, "finite"),
        ({"sweeps": 10**12}, "GB"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(js.ModelError, match=message):
        ising(**{"size": 4, "temperature": 2.0, "sweeps": 10, "seed": 0} | options)


@updates
def test_a_weak_field_leaves_both_phases_their_weights(update):
    run = ising(4, [0.8, 1.0], 50, n=2000, seed=0, field=-0.02, update=update)
    exact = [enumerated(4, t, 1, -0.02)["mean_magnetization"] for t in (0.8, 1.0)]
    with pytest.warns(MixingWarning):
        assert_average(run, "mean_magnetization", exact)
