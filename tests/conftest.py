import gc
import os

import pytest

from tests.support import Runner

# For child processes too. No test may touch the user's cache, or be answered by one that it has not asked for.
os.environ["TIR_CACHE_DIR"] = "off"
os.environ.pop("TIR_CACHE_MB", None)

gc.set_threshold(50_000)  # Each full collection would go through all that torch and earlier tests have left.


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Turns the disk cache on, in this empty folder."""
    monkeypatch.setenv("TIR_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(params=["interpret", "llvm"])
def cpu(request):
    """Runs programs that have no thread binding."""
    return Runner(request.param)


@pytest.fixture(params=["interpret", "cuda-sim", "cuda"])
def gpu(request):
    """Runs programs that bind threads."""
    return Runner(request.param)


@pytest.fixture(params=["interpret", "llvm", "cuda-sim", "cuda"])
def anywhere(request):
    """Runs programs whose outer loop is `anywhere.loop(n)`."""
    return Runner(request.param)
