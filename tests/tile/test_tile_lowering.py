"""What the tile passes choose, and what they refuse."""

import re

import numpy as np
import pytest

import tir
from examples.flash_attention import flash_attention
from tests.properties.tile_programs import TileProgram
from tests.support import has_gpu, parse
from tests.tile.programs import gemm, integers
from tir.ir import IRModule, Target
from tir.ir.layout import Digit, Layout, Swizzle
from tir.script import T
from tir.tools.report import render
from tir.tools.trace import trace_lowering


def kernel_text(func, target="cuda-sim"):
    return tir.build(func, target).device_source.split("__global__", 1)[1]


@pytest.mark.parametrize(
    ("target", "options", "present", "absent"),
    [
        ("cuda-sim", {}, "wgmma_n256k16 tma_load_2d tma_store_2d stmatrix setmaxnreg_dec wgmma_wait<1>", "cp_async"),
        ("cuda-sim", {"cluster": 2}, "multicast mbarrier_arrive_in", "cp_async"),
        ("cuda-sim", {"attrs": {"tir.disable_tma": True}}, "wgmma_n256k16 cp_async_16 cp_async_wait<1>", "tma_"),
        ("cuda-sim -arch=sm_80", {}, "mma_m16n8k16 ldmatrix_x4 cp_async_16 store_vector", "wgmma tma_"),
        ("cuda-sim -arch=sm_120", {"stages": 2}, "mma_m16n8k16 ldmatrix_x4", "wgmma"),
    ],
    ids=str,
)
def test_the_instructions_of_a_gemm(target, options, present, absent):
    text = kernel_text(
        gemm(512, 512, 512, (128, 256, 64), **{"stages": 3, "threads": 256, "out": "float16", **options}), target
    )
    assert [each for each in present.split() if each not in text] == []
    assert [each for each in absent.split() if each in text] == []


def test_there_are_only_as_many_stages_as_fit():
    assert "mbarrier_init(&a_full[3]" in (text := kernel_text(gemm(512, 512, 512, (128, 256, 64), 9, 256)))
    assert "mbarrier_init(&a_full[4]" not in text


def test_a_block_gets_more_threads_than_it_asks_for_rather_than_spill():
    assert "__launch_bounds__(256" in kernel_text(gemm(256, 256, 64, (256, 128, 32), 0, 128))


@pytest.mark.parametrize(("tile", "threads"), [((64, 64, 32), 128), ((256, 256, 16), 512)])
def test_a_wgmma_fits_the_registers_of_the_launch_bound(tile, threads):
    """ptxas refuses one that does not, and only when it optimises."""
    from tir.runtime import nvrtc

    pytest.importorskip("cupy")
    source = tir.build(gemm(512, 512, 512, tile, threads=threads), "cuda-sim").device_source
    assert "wgmma" in nvrtc.compile_listing(source, "sm_90a")[0]


def test_a_softmax_overlaps_the_next_gemm_and_needs_no_conversion():
    q = np.empty((1, 1, 512, 128), "f2")
    text = kernel_text(flash_attention.get_tir(q, q, q))
    order = re.findall(r"f32_[sr]s|wgmma_wait<\d>|exp2f", text)
    assert order[:6] == ["f32_ss", "f32_rs", "wgmma_wait<1>", "exp2f", "exp2f", "wgmma_wait<0>"]
    assert not re.search(r"[a-z]_shared\b", text)


def test_a_gather_is_prefetched_in_whole_vectors():
    @T.prim_func
    def main(Table: T.Buffer((99, 64), "float16"), Rows: T.Buffer(256, "int32"), Out: T.Buffer((256, 64), "float32")):
        with T.Kernel(1):
            s = T.alloc_shared((64, 64), "float16")
            for k in T.Pipelined(4, num_stages=2):
                for i, j in T.Parallel(64, 64):
                    s[i, j] = Table[Rows[k * 64 + i], j]
                T.copy(s, Out[k * 64, 0])

    assert "cp_async_16_partial" in kernel_text(main)


def test_threads_that_write_their_own_part_of_a_swizzled_tile_need_no_barrier_between_them():
    @T.prim_func
    def main(A: T.Buffer((64, 64), "float16"), C: T.Buffer((64, 64), "float32")):
        with T.Kernel(1):
            a, tx = T.alloc_shared((64, 64), "float16"), T.get_thread_binding()
            for k in range(32):
                a[k * 2 + tx // 64, tx % 64] = A[k * 2 + tx // 64, tx % 64]
            c = T.alloc_fragment((64, 64), "float32")
            T.gemm(a, a, c, clear_accum=True)
            T.copy(c, C)

    assert "__syncthreads" not in kernel_text(main).split("fence_proxy_async")[0]


def test_the_report_shows_layouts_conversions_and_pipelines():
    trace = trace_lowering(IRModule({"main": gemm(256, 256, 256, (128, 128, 64))}), Target.of("cuda-sim -arch=sm_90a"))
    page = render(trace, "main", "gemm.py", False)[0]
    tables = page[page.index('id="tiles"') : page.index('id="result"')]
    wanted = "a producer warpgroup", "128-byte swizzle", "a pipeline of 2 stages", "converts `c`", "threads 4 x (axis 1"
    assert [each for each in (*wanted, "<td>TMA load</td><td>T.copy(A[", "<td>wgmma</td>") if each not in tables] == []


@pytest.mark.parametrize(("shape", "threads"), [((64, 64), 128), ((3, 192), 128), ((5, 7, 9), 96), ((1,), 32)])
def test_a_blocked_layout_holds_each_element_once(shape, threads):
    layout = Layout.blocked(shape, range(threads), len(shape) - 1, 1)
    table = layout.table()
    assert np.unique(np.ravel_multi_index(table, layout.padded_shape)).size == table[0].size
    assert (layout.register_of(table) == np.arange(layout.register_count)).all()


def test_a_layout_goes_through_a_transpose_and_a_broadcast():
    accumulator = Layout.of((16, 8), [Digit(4, 1, 2), Digit(8, 0, 1)], [Digit(2, 1, 1), Digit(2, 0, 8)])
    transposed = accumulator.compose(lambda at: at[::-1], (8, 16))
    assert np.array_equal(transposed.table(), accumulator.table()[::-1])
    assert transposed.invert(lambda at: at[::-1], (16, 8)) == accumulator
    rows = accumulator.compose(lambda at: at[:1], (16,))
    assert rows == accumulator.without([1])
    assert (rows.replicas, rows.register_count) == (4, 2)


@pytest.mark.parametrize("width", [32, 64, 128])
def test_a_swizzle_permutes_a_tile_and_frees_its_columns_of_bank_conflicts(width):
    shape, rows = (16, width), np.arange(32) % 16
    swizzle = Swizzle(shape, 2, width)
    assert sorted(swizzle.offset(np.indices(shape)).ravel()) == list(range(swizzle.size))
    assert swizzle.bank_conflicts([rows, np.arange(32) // 16 * 8], 8) == 0
    assert Swizzle(shape, 2).bank_conflicts([rows, np.arange(32) // 16 * 8], 8) > 0


REFUSALS = {
    "T.gemm(s, s, f)": "cannot multiply 16 x 32 by 16 x 32 into 16 x 32",
    "T.gemm(A[0:16, 0:16], A[0:16, 0:32], f)": "`f` is read before anything has written it",
    "T.reduce_sum(f, s)": "this reduction gives 16",
    "T.reduce_sum(f, s, dim=2)": "`2` is not one of them",
    'T.copy(s, T.alloc_shared(8, "float32"))': "cannot copy a tile of 16 x 32",
    "T.fill(s[8:24, :], 0)": "out of bounds",
    't = T.alloc_shared((n, 4), "float32")': "must be a positive constant",
    "if tx % 2 == 0: T.clear(s)": "need neighbouring threads",
    "for k in range(tx): T.clear(s)": "must reach a tile operation together",
    "T.copy(A[tx, 0], f)": "must name the same tiles",
    "for i in T.Parallel(4): T.sync_threads()": "cannot hold a barrier",
    "for i in T.Parallel(4): break": "break",
    "for k in T.Pipelined(4, num_stages=-1): T.clear(s)": "must be a constant",
    'T.copy(A[0, 0], T.alloc_shared((1024, 64), "float32"))': "bytes of shared memory",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_a_mistake_is_refused_on_its_line(line):
    text = f"""
        @T.prim_func
        def main(A: T.Buffer((64, 64), "float32"), n: T.int32):
            with T.Kernel(1):
                s, f = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
                tx = T.get_thread_binding()
                {line}
    """
    with pytest.raises(tir.TirError, match=re.escape(REFUSALS[line])) as caught:
        tir.build(parse(text), "cuda-sim")
    assert line.split(": ")[-1][:20] in str(caught.value)


def test_an_index_of_a_tile_that_is_out_of_bounds_at_run_time():
    @T.prim_func
    def main(A: T.Buffer(64, "float32"), n: T.int32):
        with T.Kernel(1):
            s = T.alloc_shared(64, "float32")
            T.copy(A[0:32], s[n : n + 32])

    for target in ("llvm", "cuda-sim"):
        with pytest.raises(tir.TirError, match=r"T\.copy\(A\[0:32\]"):
            tir.build(main, target)(np.zeros(64, "f4"), 33)


def test_a_misaligned_array_is_refused_unless_the_function_allows_it():
    a, b, c = integers(64 * 32 + 1)[1:].reshape(64, 32), integers(32, 64), np.zeros((64, 64), "f4")
    with pytest.raises(tir.TirError, match="a multiple of 16"):
        tir.build(gemm(64, 64, 32), "cuda-sim")(a, b, c)
    tir.build(gemm(64, 64, 32).with_attr("tir.unaligned", True), "cuda-sim")(a, b, c)
    np.testing.assert_array_equal(c, a.astype("f4") @ b)


@pytest.mark.parametrize("target", ["llvm", "cuda-sim", *["cuda"] * has_gpu()])
def test_random_kernels_agree_with_the_interpreter(target):
    for seed in (103, 141):
        TileProgram(seed, target).check()


def test_threads_that_meet_only_because_an_index_wraps_get_a_barrier():
    @T.prim_func
    def main(Out: T.Buffer(64, "int32")):
        for t in T.thread_binding(64, thread="threadIdx.x"):
            S = T.decl_buffer(64, "int32", scope="shared")
            S[t] = t
            Out[t] = S[t * 2**26 // (2**26) % 64 ^ T.cast(t * 2**26 < 0, "int32")]

    tir.build(main, "cuda-sim")(out := np.zeros(64, "i4"))
    assert out.tolist() == [t ^ (t >= 32) for t in range(64)]


def test_a_fragment_that_every_thread_holds_does_not_make_each_run_a_whole_loop():
    @T.prim_func
    def main(X: T.Buffer(64, "float32"), Out: T.Buffer((64, 64), "float32")):
        with T.Kernel(1):
            x = T.alloc_fragment(64, "float32")
            T.copy(X, x)
            last = x[63]
            for i, j in T.Parallel(64, 64):
                Out[i, j] = x[i] * x[j] + last

    assert max(map(int, re.findall(r"r < (\d+);", kernel_text(main)))) <= 64


@pytest.mark.parametrize("has_own_barriers", [False, True])
def test_tiles_share_memory_only_where_the_compiler_adds_the_barriers(has_own_barriers):
    @T.prim_func
    def main(A: T.Buffer((2, 128, 8), "float32")):
        T.func_attr({"tir.own_barriers": has_own_barriers})
        with T.Kernel(1):
            a, b, tx = T.alloc_shared((8, 128), "float32"), T.alloc_shared((128, 8), "float32"), T.get_thread_binding()
            for k in range(8):
                a[k, tx] = A[0, tx, k]
            for k in range(8):
                A[0, tx, k] = a[7 - k, tx]
            for k in range(8):
                b[tx, k] = A[1, tx, k]
            for k in range(8):
                A[1, tx, k] = b[tx, 7 - k]

    given = np.arange(2048, dtype="float32").reshape(2, 128, 8)
    tir.build(main, "cuda-sim")(result := given.copy())
    np.testing.assert_array_equal(result, given[..., ::-1])
