import pytest

from tests.support import Runner


@pytest.fixture(params=["interpret", "llvm", "cuda-sim -arch=sm_80", "cuda-sim", "cuda"])
def everywhere(request):
    """Runs tile kernels: in their plain form, with mma and cp.async, and with wgmma and TMA."""
    return Runner(request.param)
