"""Fixtures for every test: private folders, and the real data where it is there."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

REAL_DATA = Path(os.environ.get("GPUBENCH_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")


def unavailable(reason):
    """Skip in a bare clone; fail where everything is required."""
    if os.environ.get("GPUBENCH_TEST_REQUIRE_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        unavailable(f"no real data at {REAL_DATA}; set GPUBENCH_TEST_DATA")
    return REAL_DATA


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("folders")
    monkeypatch.setenv("GPUBENCH_CACHE_DIR", str(root / "cache"))
    monkeypatch.setenv("GPUBENCH_RUNS_DIR", str(root / "runs"))
    monkeypatch.setenv("GPUBENCH_LOCK_DIR", str(root / "locks"))
    for name in ("GPUBENCH_DATA_DIR", "TF_CONFIG", "SLURM_PROCID"):
        monkeypatch.delenv(name, raising=False)
