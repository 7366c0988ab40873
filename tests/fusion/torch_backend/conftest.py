import pytest


@pytest.fixture(autouse=True)
def fresh_torch():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("torch has no GPU")
    return request.param


@pytest.fixture
def gpu(monkeypatch):
    """The options under which a test's tensors get the GPU's rules and kernels."""
    torch = pytest.importorskip("torch")
    from tir.fusion.torch_backend.translation import OpContext

    if torch.cuda.is_available():
        with torch.device("cuda"):
            yield {}
    else:
        monkeypatch.setattr(OpContext, "is_on_gpu", True)
        yield {"target": "cuda-sim"}
