"""Threads, devices, signals and other processes."""

import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import jaxsim as js
from jaxsim.ensemble import progress

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals or fork")
GENE = js.models.gene_expression()
STUDY = """
import sys
import jax, numpy as np
if len(sys.argv) > 2:
    address, rank = sys.argv[2:]
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
import jaxsim as js
net, options = js.models.gene_expression(), dict(n=101, seed=0, sweep={"km": [1.0, 2.0]})
options["per_chain"] = {"P": np.arange(101)}
stats = js.statistics(net, 5.0, histogram=["P"], **options)
try:
    js.simulate(net, 5.0, seed=0, per_chain={"kp": np.where(np.arange(101) == 99, -1, 1)})
except js.SimulationError as error:
    assert "chain 99" in str(error), error
    np.savez(sys.argv[1], devices=jax.device_count(), paths=js.simulate(net, 5.0, **options)["P"],
             var=stats.var("P"), pmf=stats.pmf("P"))
"""


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    )


def assert_same_study(path, devices):
    options = {"seed": 0, "sweep": {"km": [1.0, 2.0]}, "per_chain": {"P": np.arange(101)}}
    run, found = js.simulate(GENE, 5.0, **options), np.load(path)
    assert found["devices"] == devices
    np.testing.assert_array_equal(found["paths"], run["P"])
    np.testing.assert_array_max_ulp(found["pmf"], np.asarray(run.pmf("P")), 1)
    np.testing.assert_allclose(found["var"], run.var("P"), rtol=1e-11)


def test_four_devices(tmp_path):
    with python(STUDY, tmp_path / "out", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4") as child:
        assert child.wait(200) == 0
    assert_same_study(tmp_path / "out.npz", 4)


@pytest.mark.skipif(sys.platform != "linux", reason="JAX joins CPU processes on Linux only")
def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    local = {"JAX_PLATFORMS": "cpu", "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    children = [python(STUDY, tmp_path / str(rank), address, rank, **local) for rank in (0, 1)]
    try:
        assert [child.wait(200) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
            child.communicate()
    for rank in (0, 1):
        assert_same_study(tmp_path / f"{rank}.npz", 2)


def test_the_number_of_threads_changes_nothing(monkeypatch):
    runs = []
    for threads in ("1", "7"):
        monkeypatch.setenv("JAXSIM_THREADS", threads)
        runs.append(js.simulate(GENE, 5.0, n=1000, seed=0)["P"])
    np.testing.assert_array_equal(*runs)


def test_calls_from_several_threads():
    nets = [js.Network(f"0 -> X @ {k}\nX -> 0 @ 0.25") for k in (3, 4)]  # not yet compiled

    def run(seed):
        return js.simulate(nets[seed % 2], 20.0, n=500, seed=seed)["X"]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(16)))
    np.testing.assert_array_equal(together, [run(seed) for seed in range(16)])


@pytest.mark.slow
def test_many_calls_leak_nothing():
    def resident_after(calls):
        for seed in range(calls):
            js.simulate(GENE, 0.1, n=40 + seed % 7, seed=seed, params={"km": 1.0 + seed})
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(500)
    assert resident_after(10_000) - before < 5e6


@posix_only
@pytest.mark.parametrize("engine", ["fused", "vmap"])
def test_ctrl_c_stops_an_endless_run_and_leaves_a_working_process(engine):
    script = f"""
import signal, jaxsim as js
signal.signal(signal.SIGINT, signal.default_int_handler)
options = dict(n=200, seed=0, engine={engine!r}, max_firings=1e15)
expected = js.simulate(js.models.birth_death(), 1.0, **options)["X"]
try:
    print("running", flush=True)
    js.simulate(js.models.birth_death(), 1e12, **options)
except KeyboardInterrupt:
    print((js.simulate(js.models.birth_death(), 1.0, **options)["X"] == expected).all())
"""
    with python(script) as child:
        try:
            assert child.stdout.readline() == "running\n"
            time.sleep(1)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "True\n"
            assert child.returncode == 0
        finally:
            child.kill()


@posix_only
def test_a_killed_study_resumes_to_the_unbroken_result(tmp_path):
    path, options = tmp_path / "study.nc", {"n": 60_000, "seed": 0, "histogram": ["P"]}
    script = f"""
import sys, jaxsim as js
sys.modules["jaxsim.ensemble.statistics"]._PIECE_FIRINGS.update(cpu=1e6, gpu=1e6)
js.statistics(js.models.gene_expression(), 50.0, checkpoint=sys.argv[1], **{options})
"""
    with python(script, path) as child:
        while not path.exists() and child.poll() is None:
            time.sleep(0.01)
        time.sleep(0.1)
        child.kill()
    assert 0 < js.open(path).n < options["n"]
    resumed = js.statistics(GENE, 50.0, checkpoint=path, **options)
    unbroken = js.statistics(GENE, 50.0, **options)
    assert resumed.n == js.open(path).n == options["n"]
    np.testing.assert_array_equal(resumed.pmf("P"), unbroken.pmf("P"))
    np.testing.assert_array_equal(resumed.cov("M", "P"), unbroken.cov("M", "P"))


def _simulate_in_child(answers):
    try:
        js.simulate(GENE, 1.0, n=100, seed=0)
    except js.SimulationError as error:
        answers.send(str(error))


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused():
    js.simulate(GENE, 1.0, n=100, seed=0)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_simulate_in_child, args=(theirs,))
    child.start()
    try:
        assert ours.poll(60)
        assert "spawn" in ours.recv()
    finally:
        child.kill()


def test_the_progress_bar_shows_only_where_it_is_wanted(monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    js.statistics(GENE, 200.0, n=2000, seed=0)
    assert capsys.readouterr().err == ""
    js.statistics(GENE, 200.0, n=2000, seed=0, progress=True)
    assert "2,000 chains" in capsys.readouterr().err


def test_importing_loads_nothing_heavy():
    heavy = "diffrax", "libsbml", "llvmlite", "matplotlib", "pandas", "scipy", "xarray"
    with python(f"import sys, jaxsim; print([m for m in {heavy} if m in sys.modules])") as child:
        assert child.communicate(timeout=100)[0] == "[]\n"
