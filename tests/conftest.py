import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SPILLOVER_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def real_data():
    if "SPILLOVER_DATA" not in os.environ:
        pytest.skip("SPILLOVER_DATA does not name a directory that holds the real images")
    return Path(os.environ["SPILLOVER_DATA"])
