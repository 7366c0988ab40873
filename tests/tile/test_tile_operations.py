"""Each tile operation, against NumPy."""

import numpy as np
import pytest

import tir
from examples.flash_attention import flash_attention
from examples.gemm import matmul
from tests.support import Runner, needs_gpu, parse
from tests.tile.programs import gemm, integers, product
from tir.script import T


def check_gemm(run, m, n, k, **options):
    func, flips = gemm(m, n, k, **options), options.get("flips", (False, False))
    a, b, c = (integers(*map(int, each.shape), dtype=each.dtype, seed=at) for at, each in enumerate(func.buffers))
    run(func, a, b, c)
    np.testing.assert_array_equal(c, product(a.T if flips[0] else a, b.T if flips[1] else b))


def test_a_gemm_with_ragged_edges(everywhere):
    check_gemm(everywhere, 70, 72, 104, out="float16")


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
@pytest.mark.parametrize(
    "options",
    [
        {"flips": (True, True), "dtype": "bfloat16"},
        {"flips": (False, True), "dtype": "int8", "stages": 1},
        {"dtype": "float8_e4m3fn", "policy": "FullCol"},
        {"flips": (False, True), "dtype": "float32", "stages": 3},
        {"tile": (64, 96, 16), "threads": 256, "cluster": 2},
        {"tile": (48, 24, 16), "threads": 96, "stages": 0},
        {"attrs": {"tir.disable_tma": True}},
    ],
    ids=str,
)
def test_types_stages_and_policies_change_no_result(target, options):
    check_gemm(Runner(target), 128, 48, 96, **options)


@pytest.mark.parametrize("target", ["cuda-sim -arch=sm_75", "cuda-sim"])
def test_a_gemm_that_no_instruction_takes(target):
    check_gemm(Runner(target), 9, 11, 7, tile=(5, 6, 3), threads=7)


def test_the_last_wgmma_of_a_short_loop_is_complete_before_the_epilogue():
    """Where NVRTC unrolled this loop by two, ptxas converted the accumulator before the wait."""
    options = {"tile": (128, 64, 64), "stages": 4, "threads": 256, "flips": (False, True), "out": "float16"}
    text = tir.build(gemm(256, 256, 1024, **options), "cuda-sim").device_source
    assert "#pragma unroll 1\n    for (int t = 0" in text
    needs_gpu()
    check_gemm(Runner("cuda"), 256, 256, 1024, **options)


def test_float32_is_exact_unless_tf32_is_asked_for(everywhere):
    def square(precision):
        @T.prim_func
        def main(A: T.Buffer((16, 16), "float32"), C: T.Buffer((16, 16), "float32")):
            with T.Kernel(1, threads=32):
                T.gemm(A, A, C, clear_accum=True, precision=precision)

        return main

    a, c = np.eye(16, dtype="f4") * np.float32(1 + 2**-11), np.zeros((16, 16), "f4")
    for precision, expected in (("ieee", a * a), ("tf32", np.eye(16))):
        everywhere(square(precision), a, c)
        np.testing.assert_array_equal(c, expected)


def test_reductions_and_scans(everywhere):
    @T.prim_func
    def main(A: T.Buffer((12, 40), "float32"), Out: T.Buffer((3, 40), "float32"), Sums: T.Buffer((12, 40), "float32")):
        with T.Kernel(1, threads=96):
            a = T.alloc_fragment((12, 40), "float32")
            rows = T.alloc_fragment(12, "float32")
            columns = T.alloc_shared(40, "float32")
            T.copy(A, a)
            T.fill(rows, 100)
            T.reduce_sum(a, rows, dim=1, clear=False)
            T.copy(rows, Out[0, 0:12])
            T.reduce_absmax(a, columns, dim=0)
            T.copy(columns, Out[1, :])
            for i, j in T.Parallel(12, 40):
                columns[j] += a[i, j] * rows[i]
            T.copy(columns, Out[2, :])
            T.cumsum(a, dim=1, reverse=True)
            T.copy(a, Sums)

    a, out, sums = integers(12, 40, dtype="float32"), np.zeros((3, 40), "f4"), np.zeros((12, 40), "f4")
    everywhere(main, a, out, sums)
    rows, columns = a.sum(1) + 100, abs(a).max(0)
    np.testing.assert_array_equal(out, [np.pad(rows, (0, 28)), columns, columns + rows @ a])
    np.testing.assert_array_equal(sums, a[:, ::-1].cumsum(1)[:, ::-1])


@pytest.mark.parametrize(("shape", "dim", "reverse"), [((100,), 0, False), ((70, 5), 0, True)])
def test_a_scan_of_few_rows(everywhere, shape, dim, reverse):
    @T.prim_func
    def main(A: T.Buffer(shape, "int32")):
        with T.Kernel(1):
            T.cumsum(A, dim=dim, reverse=reverse)

    a, order = integers(*shape, dtype="int32"), slice(None, None, -1 if reverse else 1)
    expected = a[order].cumsum(0)[order]
    everywhere(main, a)
    np.testing.assert_array_equal(a, expected)


@pytest.mark.parametrize(
    ("shape", "dim", "threads", "op", "ufunc"),
    [
        ((1000,), 0, 128, "max", np.maximum),
        ((24, 64), 0, 128, "bitxor", np.bitwise_xor),
        ((3, 90), 1, 48, "sum", np.add),
    ],
)
def test_a_fragment_is_scanned_in_any_layout(everywhere, shape, dim, threads, op, ufunc):
    @T.prim_func
    def main(A: T.Buffer(shape, "int32")):
        with T.Kernel(1, threads=threads):
            a = T.alloc_fragment(shape, "int32")
            T.copy(A, a)
            T.cumsum(a, dim=dim, op=op)
            T.copy(a, A)

    a = np.random.default_rng(0).integers(-9999, 9999, shape, "int32")
    expected = ufunc.accumulate(a, dim)
    everywhere(main, a)
    np.testing.assert_array_equal(a, expected)


def first_greatest(value, index, other, other_index):
    takes = T.Or(other > value, T.And(other == value, other_index < index))
    return T.Select(takes, other, value), T.Select(takes, other_index, index)


@pytest.mark.parametrize(("rows", "threads"), [(1, 256), (5, 64)])
def test_an_argmax_over_the_tiles_of_a_loop(everywhere, rows, threads):
    @T.prim_func
    def main(A: T.Buffer((rows, 1536), "float32"), Top: T.Buffer(rows, "float32"), At: T.Buffer(rows, "int32")):
        with T.Kernel(1, threads=threads):
            values, indices = T.alloc_fragment((rows, 512), "float32"), T.alloc_fragment((rows, 512), "int32")
            top, at = T.alloc_fragment(rows, "float32"), T.alloc_fragment(rows, "int32")
            T.fill(top, -T.infinity("float32"))
            T.fill(at, 9999)
            for k in range(3):
                T.copy(A[0, k * 512], values)
                for i, j in T.Parallel(rows, 512, annotations={"tir.blocked": [1, 32]}):  # Not the layout of `values`.
                    indices[i, j] = k * 512 + j
                reducer = T.comm_reducer(first_greatest, [-T.infinity("float32"), T.int32(9999)])
                T.reduce([values, indices], [top, at], reducer, clear=False)
            T.copy(top, Top)
            T.copy(at, At)

    a = np.random.default_rng(0).integers(0, 400, (rows, 1536)).astype("float32")
    everywhere(main, a, top := np.zeros(rows, "float32"), at := np.zeros(rows, "int32"))
    np.testing.assert_array_equal([top, at], [a.max(1), a.argmax(1)])


@pytest.mark.parametrize(("is_read", "shuffles_in_loop"), [(False, False), (True, True)])
def test_the_threads_combine_a_total_after_a_loop_that_only_adds_to_it(is_read, shuffles_in_loop):
    @T.prim_func
    def main(A: T.Buffer((4, 2560), "int32"), Out: T.Buffer((10, 4), "int32")):
        with T.Kernel(1):
            total = T.alloc_fragment(4, "int32")
            T.clear(total)
            for k in range(10):
                for i, j in T.Parallel(4, 256):
                    total[i] += A[i, k * 256 + j]
                if is_read:
                    T.copy(total, Out[k, :])
            T.copy(total, Out[9, :])

    module, a, out = tir.build(main, "cuda-sim"), integers(4, 2560, dtype="int32"), np.zeros((10, 4), "int32")
    module(a, out)
    first = 0 if is_read else 9
    np.testing.assert_array_equal(out[first:], a.reshape(4, 10, 256).sum(2).cumsum(1).T[first:])
    loop = module.device_source.split("++k) {")[1].split("\n  }")[0]
    assert ("__shfl" in loop) == shuffles_in_loop


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('T.reduce([a, a], [b], "sum")', "takes 2 tiles"),
        ('T.reduce([a, a[0:2, 0:8]], [b, b], "sum")', "need one shape"),
        ("T.reduce(a, b, T.comm_reducer(lambda x, y: x + y + A[0], [T.float32(0)]))", "cannot access memory"),
        ('T.cumsum(a, op="absmax")', "no operator 'absmax'"),
        ('for i in T.Parallel(4, annotations={"tir.blocked": 8}): A[i] = 0', "a vector width and a number of threads"),
    ],
)
def test_a_bad_reduction_or_layout_is_named(line, message):
    text = f"""
    @T.prim_func
    def main(A: T.Buffer(4, "float32")):
        with T.Kernel(1):
            a, b = T.alloc_fragment((4, 8), "float32"), T.alloc_fragment(4, "float32")
            {line}
    """
    with pytest.raises(tir.TirError, match=message):
        tir.build(parse(text), "cuda-sim")


def test_a_maximum_passes_over_nan_and_a_mask_survives_fast_math(everywhere):
    @T.prim_func
    def main(A: T.Buffer((2, 8), "float32"), Out: T.Buffer(2, "float32")):
        with T.Kernel(1, threads=32):
            a = T.alloc_fragment((2, 8), "float32")
            for i, j in T.Parallel(2, 8):
                a[i, j] = A[i, j] if j < 5 * i else -T.infinity("float32")
            T.reduce_max(a, Out)

    a, out = np.arange(16, dtype="f4").reshape(2, 8), np.zeros(2, "f4")
    a[1, 4] = np.nan
    everywhere(main, a, out, **({} if everywhere.target == "interpret" else {"fast_math": True}))
    assert out.tolist() == [-np.inf, 11]


def test_atomic_adds_of_tiles_with_symbolic_sizes(everywhere):
    @T.prim_func
    def main(a: T.handle, out: T.handle):
        m, n = T.int32(), T.int32()
        A, Out = T.match_buffer(a, (m, n), "float32"), T.match_buffer(out, (8, n), "float32")
        with T.Kernel(T.ceildiv(m, 8), T.ceildiv(n, 32), threads=64) as (x, y):
            tile = T.alloc_shared((8, 32), "float32")
            T.copy(A[x * 8, y * 32], tile)
            T.atomic_add(Out[0, y * 32], tile)

    run = everywhere.build(main)
    for m, n in ((20, 36), (9, 33), (0, 4)):
        a, out = integers(m, n, dtype="float32"), np.ones((8, n), "f4")
        run(a, out)
        np.testing.assert_array_equal(out, 1 + np.pad(a, ((0, -m % 8), (0, 0))).reshape(-1, 8, n).sum(0))


def test_a_global_tensor_with_a_layout(everywhere):
    @T.prim_func
    def main(A: T.Buffer((4, 8), "int32"), B: T.Buffer((4, 8), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_layout({B: T.Layout((4, 8), lambda i, j: [j // 2, i, j % 2])})
            T.copy(A, B)

    a, b = np.arange(32, dtype="i4").reshape(4, 8), np.zeros((4, 8), "i4")
    everywhere(main, a, b)
    np.testing.assert_array_equal(b.reshape(4, 4, 2), a.reshape(4, 4, 2).transpose(1, 0, 2))


def test_a_pipeline_that_is_written_by_hand(gpu):
    @T.prim_func
    def main(A: T.Buffer((64, 96), "float16"), C: T.Buffer((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a = T.alloc_shared((2, 64, 32), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                for k in range(3):
                    T.barrier_wait(empty[k % 2], k // 2 % 2 ^ 1)
                    T.tma_copy(A[0, k * 32], a[k % 2, :, :], barrier=full[k % 2])
                    T.barrier_arrive(full[k % 2])
            with T.ws(0):
                for k in range(3):
                    T.barrier_wait(full[k % 2], k // 2 % 2)
                    T.gemm(a[k % 2, :, :], a[k % 2, :, :], c, transpose_B=True, clear_accum=k == 0, is_async=True)
                    T.wait_wgmma(0)
                    T.barrier_arrive(empty[k % 2])
                T.copy(c, C)

    a, c = integers(64, 96), np.zeros((64, 64), "f4")
    gpu(main, a, c)
    np.testing.assert_array_equal(c, product(a, a.T))
    assert gpu.target != "cuda-sim" or "setmaxnreg_dec" in tir.build(main, "cuda-sim").device_source


def test_printing_a_fragment_shows_each_element_once(capfd):
    @T.prim_func
    def main():
        with T.Kernel(1, threads=32):
            x = T.alloc_fragment(3, "int32")
            for i in T.Parallel(3):
                x[i] = i * i
            T.print(x)

    tir.build(main, "cuda-sim")()
    assert sorted(line[line.index("x[") :] for line in capfd.readouterr().out.splitlines()) == [
        "x[0] = 0", "x[1] = 1", "x[2] = 4",
    ]  # fmt: skip


@pytest.mark.parametrize("target", ["llvm", "cuda-sim", "cuda"])
def test_the_gemm_example(target):
    a, b, c = integers(136, 72), integers(72, 264), np.zeros((136, 264), "f2")
    Runner(target)(matmul.get_tir(a, b), a, b, c)
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize(("target", "is_causal"), [("llvm", False), ("cuda-sim", True), ("cuda", True)])
def test_the_attention_example(target, is_causal):
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 1, 1, 150, 64)).astype("f2")
    Runner(target)(flash_attention.get_tir(q, k, v, is_causal), q, k, v, out, fast_math=True)
    weights = np.exp(product(q[0, 0], k[0, 0].T) / 8) * (np.tri(150) if is_causal else 1)
    np.testing.assert_allclose(out[0, 0], product(weights / weights.sum(1, keepdims=True), v[0, 0]), atol=2e-3)


def test_check_passes_follows_a_kernel_from_tiles_to_threads():
    assert tir.check_passes(
        gemm(64, 32, 64, (64, 32, 32)), integers(64, 64), integers(64, 32), np.zeros((64, 32), "f4"), target="cuda"
    )


def test_a_gather_and_a_scatter_by_row_numbers_that_may_be_outside(everywhere):
    @T.prim_func
    def main(Table: T.Buffer((9, 64), "float32"), Rows: T.Buffer(20, "int32"), Out: T.Buffer((9, 64), "float32")):
        with T.Kernel(1):
            s = T.alloc_shared((8, 64), "float32")
            for k in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(8, 64):
                    s[i, j] = Table[Rows[k * 8 + i], j]
                for i, j in T.Parallel(8, 64):
                    if k * 8 + i < 20:
                        T.atomic_add(Out[Rows[k * 8 + i] - 1, j], s[i, j])

    table, rows = integers(9, 64, dtype="float32"), np.arange(20, dtype="i4") % 12 - 1
    everywhere(main, table, rows, out := np.zeros((9, 64), "f4"))
    np.testing.assert_array_equal(out[:8], table[1:] * np.bincount(rows + 1)[2:10, None])


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_atomic_adds_of_tiles_keep_subnormals(everywhere, allocate):
    @T.prim_func
    def main(A: T.Buffer((8, 32), "float32"), Out: T.Buffer((8, 32), "float32")):
        with T.Kernel(2, threads=64):
            tile = allocate((8, 32), "float32")
            T.copy(A, tile)
            T.atomic_add(Out, tile)

    a, out = (np.resize(np.float32(row), (8, 32)) for row in ([1e-40, 0, 0, -0.0, 1], [0, 1e-40, -0.0, -0.0, 1e-40]))
    expected = out + a + a
    everywhere(main, a, out)
    assert out.tobytes() == expected.tobytes()
