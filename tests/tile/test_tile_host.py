"""`tir.tile`'s jit, profiler and autotuner, on the GPU if there is one."""

import pytest

import tir
import tir.tile as tilelang
import tir.tile.language as T
from tests.support import has_gpu
from tir.tile.autotuner import AutoTuner, autotune, set_autotune_inputs
from tir.tile.profiler import do_bench
from tir.tile.utils.tensor import torch_assert_close

torch = pytest.importorskip("torch")
DEVICE = "cuda" if has_gpu() else "cpu"


def doubling(n=64, block=32, dtype=T.float16):
    assert block != 8

    @T.prim_func
    def main(X: T.Tensor((n,), dtype), Y: T.Tensor[(n,), dtype]):
        with T.Kernel(n // block, threads=32) as bx:
            for i in T.Parallel(block):
                Y[bx * block + i] = X[bx * block + i] * 2

    return main


@tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True, "tl.disable_tma_lower": True})
def add(A, B, block=32, dtype=T.float32):
    n = T.const("n")
    if block is None:
        block = tilelang.next_power_of_2(n)
    shape = [n]
    A: T.Tensor(shape, dtype)
    B: T.Tensor(shape, dtype)
    C = T.empty(shape, dtype)
    with T.Kernel(T.ceildiv(n, block), threads=32) as bx:
        for i in T.Parallel(block):
            C[bx * block + i] = A[bx * block + i] + B[bx * block + i]
    return C


def test_an_eager_function_runs_on_the_device_of_its_tensors_at_any_alignment():
    a = torch.arange(41.0, device=DEVICE)
    for view in (a[:40], a[1:], a[:40]):
        assert torch.equal(add(view, view, None, dtype=torch.float32), 2 * view)
    kernel = add.compile(n=40)
    assert kernel.fast_math and kernel.prim_func.attrs["tir.disable_tma"]
    assert "__global__" in kernel.get_kernel_source()


def test_a_misaligned_array_gets_a_build_of_its_own():
    kernel, x = tilelang.compile(doubling(256, 256), out_idx=1, target="cuda-sim"), torch.arange(257).half()
    for view in (x[1:], x[:256], x[1:]):
        assert torch.equal(kernel(view), 2 * view)


def test_the_profiler_checks_and_times_on_invented_inputs():
    profiler = tilelang.compile(doubling(), out_idx=[-1]).get_profiler(tilelang.TensorSupplyType.Randn)
    profiler.assert_allclose(lambda x: x * 2)
    with pytest.raises(AssertionError, match="elements differ"):
        profiler.assert_allclose(lambda x: x * 3)
    assert 0 < profiler.do_bench(warmup=1, rep=1) < 100
    calls = []
    low, high = do_bench(lambda: calls.append(sum(range(9999))), _n_warmup=2, _n_repeat=3, quantiles=[0, 1])
    assert 0 < low <= high and len(calls) >= 5


def test_a_share_of_the_elements_may_differ():
    a, b = torch.zeros(100), torch.zeros(100, dtype=torch.bfloat16)
    b[7] = 1
    torch_assert_close(a, b, max_mismatched_ratio=0.01)
    with pytest.raises(AssertionError, match=r"At \[7\], LHS has 0.0 and RHS 1.0"):
        torch_assert_close(a, b)


def test_the_tuner_drops_what_fails_or_disagrees_with_the_reference():
    configs = [{"block": 8}, {"block": 48}, {"block": 16, "pass_configs": {"tl.disable_tma_lower": True}}]
    tuned = autotune(configs=lambda n, **fixed: configs, ref_prog=lambda x: x * 2, warmup=0, rep=1, timeout=9)(
        tilelang.jit(out_idx=1)(doubling)
    )
    kernel = tuned(64)
    assert kernel is tuned(64) and kernel.config == configs[2] and kernel.func.attrs["tir.disable_tma"]
    assert kernel.latency > 0 and kernel.ref_latency > 0
    assert kernel(torch.ones(64, dtype=torch.float16, device=DEVICE)).tolist() == [2] * 64
    assert tuned(64, block=32).config is None


def test_candidates_may_have_parameters_of_other_shapes_or_be_given_their_inputs():
    tuner = AutoTuner.from_kernel(doubling, [{"n": 32}, {"n": 64}]).set_compile_args(out_idx=[-1], target="auto")
    assert tuner.run(warmup=0, rep=1).config in ({"n": 32}, {"n": 64})
    with set_autotune_inputs(torch.ones(32, dtype=torch.float16, device=DEVICE)):
        assert tuner.run(rep=1).config == {"n": 32}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tilelang.jit(doubling, pass_configs={"tl.enable_fastmath": 1}), "did you mean `tl.enable_fast_math`"),
        (lambda: autotune(configs=[{}], warmpu=1), "did you mean `warmup`"),
        (lambda: tilelang.compile(doubling), "expected a function under @T.prim_func"),
        (lambda: tilelang.jit(doubling)(T.dynamic("n")).get_profiler().run_once(), "cannot invent `X`"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(tir.TirError, match=message):
        call()


def test_an_unused_array_may_be_none_and_bytes_may_stand_for_bools():
    n = T.dynamic("n")

    @T.prim_func
    def main(Unused: T.Tensor((T.dynamic("m"),)), Y: T.Tensor((n,)), Mask: T.Tensor((n,), T.bool), X: T.Tensor((n,))):
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                Y[i] = X[i] if Mask[i] else 0

    kernel, x = tilelang.compile(main, out_idx=1), torch.arange(3.0, device=DEVICE)
    for dtype in (torch.int8, torch.int8, torch.bool):
        assert kernel(None, (x != 1).to(dtype), x).tolist() == [0, 0, 2]
    assert kernel.fast_math
    with pytest.raises(tir.TirError, match="`X` must be a 1-dimensional array"):
        kernel(x, x != 1, None)
