import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # one thread per worker, to avoid CPU oversubscription
    for variable_name in ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "LOKY_MAX_CPU_COUNT"):
        os.environ.setdefault(variable_name, "1")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def public_data():
    if "EHRSATZ_DATA" not in os.environ:
        pytest.skip("EHRSATZ_DATA is not set to the public data directory")
    return Path(os.environ["EHRSATZ_DATA"])
