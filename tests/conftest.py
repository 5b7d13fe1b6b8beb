import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public test suites."""
    folder = os.environ.get("JAXSIM_TEST_DATA")
    if not folder:
        pytest.skip("JAXSIM_TEST_DATA is not set")
    return Path(folder)
