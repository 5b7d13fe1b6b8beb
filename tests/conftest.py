import gc
import os
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
gc.set_threshold(200_000, 20, 100)  # tracing makes many objects, and collecting took a tenth
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def room_to_compile():
    """Linux allows a process 65,530 mappings. Compiled code holds many, and XLA crashes there."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def data():
    """The folder of public test suites."""
    folder = os.environ.get("JAXSIM_TEST_DATA")
    if not folder:
        pytest.skip("JAXSIM_TEST_DATA is not set")
    return Path(folder)
