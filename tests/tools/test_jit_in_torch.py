"""`tir.jit` on torch's tensors, inside torch.compile too."""

import pytest

import tir
from tests.support import has_gpu
from tir.script import T
from tir.tile import language

torch = pytest.importorskip("torch")
DEVICE = "cuda" if has_gpu() else "cpu"


@tir.jit
def scale(X, Seen, factor, dtype="float32", label=None):
    n = T.dynamic("n")
    X: T.Tensor((n,), dtype)
    Seen: T.Tensor((1,), dtype)
    Y = T.empty((n,), dtype)
    for i in range(n):
        Y[i] = X[i] * factor
    Seen[0] += 1
    return Y


@tir.jit(out_idx=-1)
def square(n):
    @T.prim_func
    def main(X: T.Buffer((n,), "float32"), Y: T.Buffer((n,), "float32")):
        for i in range(n):
            Y[i] = X[i] * X[i]

    return main


@pytest.mark.parametrize("backend", ["aot_eager", "tir", *["inductor"] * has_gpu()])
def test_a_call_is_a_custom_op_with_a_fake_implementation_and_declared_mutation(backend):
    from tir.fusion.torch_backend import backend as ours

    def model(x, seen):
        y = scale(x + 1, seen, 3, dtype=language.float32, label=("a", 1))
        return square(4)(y[:4]), y, seen * 2

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=ours if backend == "tir" else backend)
    seen = torch.zeros(1, device=DEVICE)
    for calls, size in enumerate((6, 7), 1):
        x = torch.arange(float(size), device=DEVICE)
        squares, y, twice = compiled(x, seen)
        assert (y.tolist(), squares.tolist()) == (((x + 1) * 3).tolist(), [9, 36, 81, 144])
        assert (seen.item(), twice.item()) == (calls, 2 * calls)


def test_a_kernel_serves_the_forward_and_the_backward_of_autograd():
    kernel, seen = square(3), torch.zeros(1, device=DEVICE)

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return kernel(x)

        @staticmethod
        def backward(context, gradient):
            return scale(context.saved_tensors[0] * gradient, torch.zeros_like(seen), 2)

    for function in (Square.apply, torch.compile(lambda x: Square.apply(x), fullgraph=True, backend="aot_eager")):
        x = torch.arange(3.0, device=DEVICE, requires_grad=True)
        function(x).sum().backward()
        assert x.grad.tolist() == [0, 2, 4]
