"""Fixtures and settings for all tests."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Tests share compiled kernels with one another and with later runs, but not with the user's own cache or bundle.
os.environ.setdefault("MIRGEMM_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "kernel-cache"))
os.environ.pop("MIRGEMM_PLANS", None)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL would report each trainer

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def checkpoints():
    """The folder of tiny checkpoints. Copy one before changing it."""
    return Path(__file__).parent / "data" / "checkpoints"
