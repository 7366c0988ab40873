"""The GEMMs and convolutions that the backend takes on a GPU. Without one, their kernels run on the simulator."""

import pytest

from tests.fusion.torch_backend.support import check, check_training, compiled, schedulers

torch = pytest.importorskip("torch")
F = torch.nn.functional


def integers(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def is_one_kernel_on_tensor_cores(report):
    (fusion,) = report.fusions
    return (
        not report.fallbacks and fusion.last_cuda_code().count("__global__") == 1 and "mma" in fusion.last_cuda_code()
    )


def test_bytes(gpu):
    a, b = integers(32, 48, dtype=torch.int8), integers(24, 48, dtype=torch.int8)
    assert is_one_kernel_on_tensor_cores(check(lambda a, b: torch._int_mm(a, b.T) + 1, a, b, **gpu))


@pytest.mark.parametrize("scales", [((), ()), ((32, 1), (1, 128)), ((32, 2), (2, 1))], ids=["tensor", "row", "block"])
def test_float8_with_scales(gpu, scales):
    from tir.fusion.torch_backend import Report, backend

    a, b = integers(32, 256, dtype=torch.float8_e4m3fn), integers(128, 256, dtype=torch.float8_e4m3fn).T
    left, right = (2.0 ** integers(*shape) for shape in scales)
    if left.shape == (32, 2):
        left = left.T.contiguous().T
    factors = [each.expand(1, 1) if not each.ndim else each for each in (left, right)]
    wide = [
        x.float() * s.repeat_interleave(256 // s.shape[k], k) for x, s, k in zip((a, b), factors, (1, 0), strict=True)
    ]
    report = Report()
    ours = torch.compile(torch._scaled_mm, backend=backend, options={"report": report, **gpu})
    torch.testing.assert_close(ours(a, b, left, right, out_dtype=torch.float32), wide[0] @ wide[1])
    assert is_one_kernel_on_tensor_cores(report)


def test_tf32_is_used_only_where_it_is_allowed(gpu, request):
    a, b = integers(40, 32), integers(24, 32)
    assert not is_one_kernel_on_tensor_cores(check(F.linear, a, b, b[:, 0], **gpu))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert is_one_kernel_on_tensor_cores(check(F.linear, a, b, b[:, 0], **gpu))


def test_swiglu_is_one_kernel(gpu):
    x, a, b = (integers(*shape, dtype=torch.float16) / 4 for shape in ((2, 20, 32), (24, 32), (24, 32)))
    report = check(lambda x: F.silu(F.linear(x, a)) * F.linear(x, b), x, tolerance=2e-3, **gpu)
    assert is_one_kernel_on_tensor_cores(report)


def test_the_gradient_of_a_norm_between_gemms_is_one_pass_with_that_of_the_bias_before_it(gpu):
    layers = [torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 8, bias=False)]
    report = check_training(torch.nn.Sequential(*layers), torch.randn(2, 6, 32), **gpu)
    backward = [each.scheduler for each in report.fusions[1].last_segments() if each.func]
    assert sorted(backward) == ["inner_outer_persistent", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("channels", [8, 3])
def test_a_convolution_with_its_epilogue_and_its_gradients(gpu, channels):
    shapes = (2, channels, 5, 5), (16, channels, 3, 3)
    x, w = (integers(*each, dtype=torch.float16).to(memory_format=torch.channels_last) for each in shapes)
    leaves = [each.requires_grad_() for each in (x, w, integers(16, dtype=torch.float16))]

    def layer(x, w, bias):
        return F.conv2d(x, w, bias, padding=1).relu()

    ours, report = compiled(layer, **gpu)
    results = ours(*leaves), layer(*leaves)
    assert schedulers(report) == ["pointwise"] * (channels == 3) * 2 + ["matmul"]
    torch.testing.assert_close(*([each, torch.autograd.grad(each.sum(), leaves)] for each in results))
    assert not report.fallbacks


def test_an_image_with_its_channels_first_is_transposed_once_for_a_whole_network(gpu):
    def network(x, dense, depthwise):
        return F.conv2d(F.conv2d(x, dense, padding=1).relu(), depthwise, padding=1, groups=8)

    shapes = (1, 8, 5, 5), (8, 8, 3, 3), (8, 1, 3, 3)
    report = check(network, *(integers(*each, dtype=torch.float16) for each in shapes), **gpu)
    assert not report.fallbacks and schedulers(report) == ["transpose", "matmul", "reduction"]


def test_a_convolution_in_small_groups_stays_in_pytorch(gpu):
    x, w = integers(1, 8, 5, 5, dtype=torch.float16), integers(8, 4, 3, 3, dtype=torch.float16)
    assert "faster" in check(lambda x, w: F.conv2d(x, w, groups=2), x, w, **gpu).fallbacks[0].reason


def test_a_grouped_gemm_and_its_gradients(gpu):
    leaves = [integers(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((48, 16), (3, 24, 16))]
    ends = torch.tensor([16, 16, 48], dtype=torch.int32)
    ours, report = compiled(lambda x, w: torch._grouped_mm(x, w.mT, ends).relu(), **gpu)
    x, w = leaves
    results = ours(x, w), torch.cat([x[:16] @ w[0].T, x[16:] @ w[2].T]).relu()
    torch.testing.assert_close(*([each, torch.autograd.grad(each.sum(), leaves)] for each in results))
    assert not report.fallbacks
