"""The two engines against each other, and the GPU's kernels as far as a CPU can check them."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from expectations import random_network

import jaxsim as js
from jaxsim.lockstep import choice, cpu, gpu, launch, sharded

EVERYTHING = js.Network(
    """
    0 -> geometric(2) A @ k*(1 + sin(t))
    A -> B              @ 0.5 after 0.3
    B -> 0              ; dose*B^1.5/(1 + B)
    """,
    params={"k": 20.0, "dose": js.Interpolated([0, 2], [1.0, 3.0])},
    initial={"A": 1500},
    events=[js.Event(when="B > 400", set={"B": "binomial(B, 0.5)"})],
)
METHODS = [
    js.Direct(),
    js.FirstReaction(),
    js.NextReaction(),
    js.Rejection(),
    js.FixedStep(5e-4),
    js.TauLeap(),
    js.Langevin(0.05),
    js.Hybrid(),
]


def assert_engines_agree(net, end, **options):
    fused, vmapped = (js.simulate(net, end, seed=0, engine=e, **options) for e in ("fused", "vmap"))
    assert (fused.engine, vmapped.engine) == ("fused", "vmap")
    assert fused.firings.min() > 5
    np.testing.assert_array_equal(fused.firings, vmapped.firings)
    for name in fused.names:
        np.testing.assert_allclose(fused[name], vmapped[name], rtol=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_chain_by_chain_on_random_networks(seed):
    assert_engines_agree(random_network(seed), 10.0, n=601)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS[1:], ids=repr)
def test_chain_by_chain_under_every_method(method):
    net = random_network(9).replace(initial={"X0": 0, "X1": 1100 if method == js.Hybrid() else 30})
    assert_engines_agree(net, 0.5, n=20, method=method)


@pytest.mark.parametrize(
    "method",
    [
        js.Direct(),
        *(pytest.param(m, marks=pytest.mark.slow) for m in (js.Rejection(), js.TauLeap())),
    ],
    ids=repr,
)
def test_chain_by_chain_with_inputs_events_and_delays(method):
    assert_engines_agree(EVERYTHING, 2.0, n=20, method=method)


def test_chains_that_overshoot_go_back_to_where_the_reference_stops():
    """At an input's step, an event, extinction, max_firings, a bad burst, and a value too large."""
    net = js.Network(
        "X -> X + geometric(size) X @ k\nX -> 0 @ 1",
        params={"k": js.Steps({0: 0.5, 1.5: 0.3}), "size": 2.0},
        initial={"X": 6},
        events=[js.Event(every=0.7, set={"X": "binomial(X, 0.9)"})],
    )
    options = {
        "per_chain": {"size": np.resize([2.0, 2.0, 1.0, 9.0, 30.0, np.inf], 300)},
        "save": ["X", "max(X)"],
        "dtype": np.int8,
        "max_firings": 45,
        "on_failure": "flag",
    }
    times = np.sort([*np.linspace(0, 4, 41), *np.linspace(1, 1.01, 20)])
    fused, vmapped = (
        js.simulate(net, times, seed=0, engine=e, **options) for e in ("fused", "vmap")
    )
    reasons = js.Status.OK, js.Status.MAX_FIRINGS, js.Status.BAD_COUNT, js.Status.DOES_NOT_FIT
    assert set(np.asarray(fused.status).tolist()) == set(reasons)
    assert (fused["X"][:, -1] == 0).any()
    for part in ("status", "reached", "firings", "counts"):
        np.testing.assert_array_equal(getattr(fused, part), getattr(vmapped, part))
    np.testing.assert_array_equal(fused.final.memory["stream"], vmapped.final.memory["stream"])


def test_an_unknown_primitive_warns_once_and_runs_on_vmap():
    def middle(x, p, t):
        return jnp.sort(jnp.array([x["X"], 2.0, 9.0]))[1]

    net = js.Network([js.Reaction("0 -> X", propensity=middle)])
    with pytest.warns(js.EngineWarning, match="'sort'") as caught:
        runs = [js.simulate(net, 1.0, n=4, seed=seed) for seed in (0, 1)]
    assert len(caught) == 1
    assert runs[1].engine == "vmap"
    assert runs[1]["X"].max() > 0


def test_a_failed_self_test_falls_back(monkeypatch):
    monkeypatch.setattr(launch, "_self_test", lambda platform: "this machine")
    with pytest.warns(js.EngineWarning, match="this machine"):
        assert js.simulate(js.models.birth_death(), 1.0, seed=0).engine == "vmap"


@pytest.mark.parametrize("lanes", [1, 2, 32])
def test_any_width_and_any_budget_give_the_same_paths(monkeypatch, lanes):
    """Through XLA in many short launches, as on a GPU."""
    if launch.resources.local_device().platform != "cpu":
        pytest.skip("the other tests do this on the GPU itself")
    expected = js.simulate(EVERYTHING, 2.0, n=70, seed=0)
    launches = []

    def one_round(self, context, buffers, workers):
        arrays = {name: np.asarray(buffer) for name, buffer in buffers.items()}
        addresses = [arrays[name].ctypes.data for name in self.arguments]
        launches.extend(self._kernel(*addresses, worker) for worker in range(workers))

    def through_xla(engine, inputs, order, progress):
        batch = order.batch(cpu.CpuEngine(engine.task, lanes))
        return sharded.run(batch, inputs, range(order.rows), launch.resources.devices(), progress)

    monkeypatch.setattr(cpu.CpuEngine, "launch_on_buffers", one_round)
    monkeypatch.setattr(sharded, "_LAUNCH_SECONDS", 0.003)
    monkeypatch.setattr(launch, "_on_host", through_xla)
    np.testing.assert_array_equal(js.simulate(EVERYTHING, 2.0, n=70, seed=0)["B"], expected["B"])
    assert len(launches) > 4


def test_paths_that_outgrow_a_device_come_in_batches(monkeypatch):
    options = {"seed": 0, "per_chain": {"X0": np.arange(601)}, "sweep": {"k": [1.0, 2.0]}}
    expected = js.simulate(random_network(0), 10.0, **options)
    batches, run_batch = [], sharded.run
    monkeypatch.setattr(launch.resources, "device_memory", lambda: 3_500_000)
    monkeypatch.setattr(
        sharded, "run", lambda *given: batches.append(given[2]) or run_batch(*given)
    )
    run = js.simulate(random_network(0), 10.0, engine="vmap", **options)
    assert len(batches) == 3
    np.testing.assert_array_equal(run.counts, expected.counts)


def find_ptxas():
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    packaged = [path for folder in folders for path in Path(folder).glob("cuda_nvcc/bin/ptxas")]
    return packaged[0] if packaged else shutil.which("ptxas")


CALLS = {
    **{repr(m): lambda m=m: js.simulate(EVERYTHING, 0.1, seed=0, method=m) for m in METHODS},
    "vilar": lambda: js.simulate(js.models.vilar(), 0.1, seed=0, save=["max(A)"]),
    "statistics": lambda: js.statistics(js.models.sir(), 0.1, seed=0, histogram=["I"]),
    "first_passage": lambda: js.first_passage(js.models.sir(), "I > 5", 0.1, seed=0),
    "trace": lambda: js.trace(js.models.sir(), 0.1, seed=0),
}


class Captured(Exception):
    pass


@pytest.mark.parametrize("call", CALLS)
def test_kernels_assemble_for_old_and_new_gpus(call, monkeypatch, tmp_path):
    ptxas = find_ptxas() or pytest.skip("ptxas is not installed")

    def capture(task, *_):
        raise Captured(task)

    monkeypatch.setattr(launch, "_self_test", lambda platform: None)
    monkeypatch.setattr(choice, "choose", capture)
    with pytest.raises(Captured) as caught:
        CALLS[call]()
    source = tmp_path / "kernel.ptx"
    source.write_text(gpu.GpuEngine(*caught.value.args).ptx)
    assert ".extern" not in source.read_text()
    for card in ("sm_75", "sm_90"):
        subprocess.run([ptxas, "-O1", f"-arch={card}", source, "-o", tmp_path / "k.o"], check=True)
