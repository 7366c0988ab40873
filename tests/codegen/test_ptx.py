"""Hopper's intrinsics. The same kernels run in the simulator and on a GPU, which proves the simulator's layouts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tir
from tests.support import assert_round_trips, numpy_type, parse
from tir.script import T

OWN = {"tir.own_barriers": True}
SWIZZLES = [0, 32, 64, 128]


def small_integers(*shape, dtype="float16", seed=0):
    """Their products are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(numpy_type(dtype))


def numbered(*shape, dtype="int16"):
    return np.arange(1, np.prod(shape) + 1).astype(dtype).reshape(shape)


def fragments(matrix):
    """A matrix of 64 rows, as the 128 threads of a warpgroup hold it."""
    return matrix.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)


def swizzle_of(tile, swizzle):
    """Within each 128 bytes, the 16-byte pieces trade places according to the number of that line."""
    lines = tile.reshape(-1, 8, 16 // tile.itemsize)
    moved = [line[np.arange(8) ^ number % max(swizzle // 16, 1)] for number, line in enumerate(lines)]
    return np.array(moved).reshape(tile.shape)


def lanes_of_matrices(matrices, transpose):
    matrices = matrices.transpose(0, 2, 1) if transpose else matrices
    return matrices.reshape(-1, 32, 2).transpose(1, 0, 2).reshape(32, -1)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix_and_stmatrix_give_each_lane_a_pair_of_each_matrix(gpu, count, transpose):
    @T.prim_func
    def main(A: T.Buffer((32, 8), "int16"), Held: T.Buffer((32, 2 * count), "int16"), Back: T.Buffer((32, 8), "int16")):
        with T.device_region(attrs=OWN):
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer((2, 32, 8), "int16", scope="shared")
            Fragment = T.decl_buffer((2 * count,), "int16", scope="local")
            for j in range(8):
                Tile[0, t, j] = A[t, j]
                Tile[1, t, j] = 0
            T.tvm_storage_sync("shared")
            T.ldmatrix(Fragment[0], Tile[0, 31 - t, 0], count, transpose)
            for e in T.unroll(2 * count):
                Held[t, e] = Fragment[e]
            T.stmatrix(Tile[1, t, 0], Fragment[0], count, transpose)
            T.tvm_storage_sync("shared")
            for j in range(8):
                Back[t, j] = Tile[1, t, j]

    a, held, back = numbered(32, 8), np.zeros((32, 2 * count), "int16"), np.ones((32, 8), "int16")
    gpu(main, a, held, back)
    rows = a[::-1][: 8 * count]
    assert_array_equal(held, lanes_of_matrices(rows.reshape(count, 8, 8), transpose))
    assert_array_equal(back, np.pad(rows, ((0, 32 - 8 * count), (0, 0))))


@pytest.mark.parametrize(("swizzle", "dtype"), [*((each, "int16") for each in SWIZZLES), (64, "int8"), (128, "int64")])
def test_a_box_is_swizzled_filled_with_zeros_and_clipped(gpu, swizzle, dtype):
    piece = 16 // np.dtype(dtype).itemsize
    width = (swizzle or 48) // 16 * piece
    shape, stride = (2, 12, width + piece // 2), width + 2 * piece  # Rows end in the middle of a piece.
    end = width if width > piece * 2 else width + piece  # Those that are stored may not.

    @T.prim_func
    def main(
        A: T.Buffer((2, 14, stride), dtype), Seen: T.Buffer((32, width), dtype), B: T.Buffer((2, 14, stride), dtype)
    ):
        source = T.tensor_map(A[0, 0, 0], shape, [14 * stride, stride], [2, 16, width], swizzle)
        destination = T.tensor_map(B[0, 0, 0], (2, 12, end), [14 * stride, stride], [2, 16, width], swizzle)
        with T.device_region(attrs=OWN):
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer((32, width), dtype, scope="shared", align=1024)
            Full = T.decl_buffer((1,), "uint64", scope="shared")
            if t == 0:
                T.mbarrier_init(Full[0], 1)
                T.mbarrier_expect(Full[0], 32 * width * 16 // piece)
                T.tma_load(Tile[0, 0], source, [0, -2, piece], Full[0])
            T.tvm_storage_sync("shared")
            T.mbarrier_wait(Full[0], 0)
            for j in range(width):
                Seen[t, j] = Tile[t, j]
            if t == 0:
                T.tma_store(destination, [1, 3, 2 * piece if width > 2 * piece else piece], Tile[0, 0])
                T.tma_commit()
                T.tma_wait()

    a, seen, b = numbered(2, 14, stride, dtype=dtype), np.ones((32, width), dtype), np.full((2, 14, stride), -1, dtype)
    gpu(main, a, seen, b)
    box, expected = np.zeros((2, 16, width), dtype), np.full_like(b, -1)
    box[:, 2:14, : shape[2] - piece] = a[:, :12, piece : shape[2]]
    assert_array_equal(seen, swizzle_of(box, swizzle).reshape(32, width))
    left = 2 * piece if width > 2 * piece else piece
    expected[1, 3:12, left:end] = box[0, :9, : end - left]
    assert_array_equal(b, expected)


def product_of_tiles(swizzle, flips, dtype, n, a_is_in_registers=False):
    """Each operand lies in shared memory as columns of one swizzle's width. It is 64 or `n` by 64, or the reverse."""
    width = (swizzle or 16) // 2
    shapes = [(64, rows) if flip else (rows, 64) for rows, flip in zip((64, n), flips, strict=True)]

    def descriptor(Tile, k, flip):
        column, eight_rows = int(Tile.shape[1]) * width * 2, 8 * width * 2
        if flip:
            offsets = (column, eight_rows) if swizzle else (eight_rows, column)
            return T.wgmma_descriptor(Tile[0, k, 0], *offsets, swizzle, transpose=True)
        return T.wgmma_descriptor(Tile[k // width, 0, k % width], column, eight_rows, swizzle)

    @T.prim_func
    def main(
        A: T.Buffer(shapes[0], dtype),
        B: T.Buffer(shapes[1], dtype),
        Held: T.Buffer((128, 32), dtype),
        C: T.Buffer((128, n // 2), "float32"),
    ):
        a_map = T.tensor_map(A[0, 0], shapes[0], shapes[0][1:], [shapes[0][0], width], swizzle)
        b_map = T.tensor_map(B[0, 0], shapes[1], shapes[1][1:], [shapes[1][0], width], swizzle)
        with T.device_region(attrs=OWN):
            t = T.launch_thread("threadIdx.x", 128)
            Left = T.decl_buffer((64 // width, 64, width), dtype, scope="shared.dyn", align=1024)
            Right = T.decl_buffer((shapes[1][1] // width, shapes[1][0], width), dtype, scope="shared.dyn", align=1024)
            Full = T.decl_buffer((1,), "uint64", scope="shared.dyn")
            Fragment = T.decl_buffer((32,), dtype, scope="local")
            Sums = T.decl_buffer((n // 2,), "float32", scope="local")
            if t == 0:
                T.mbarrier_init(Full[0], 1)
                T.mbarrier_expect(Full[0], (64 + n) * 64 * 2)
                for column in range(64 // width):
                    T.tma_load(Left[column, 0, 0], a_map, [0, column * width], Full[0])
                for column in range(shapes[1][1] // width):
                    T.tma_load(Right[column, 0, 0], b_map, [0, column * width], Full[0])
            T.tvm_storage_sync("shared")
            if a_is_in_registers:
                for e in T.unroll(32):
                    Fragment[e] = Held[t, e]
            T.mbarrier_wait(Full[0], 0)
            T.wgmma_fence()
            for k in T.unroll(4):
                left = T.meta_var(Fragment[k * 8] if a_is_in_registers else descriptor(Left, k * 16, flips[0]))
                T.wgmma(Sums[0], left, descriptor(Right, k * 16, flips[1]), n, k > 0)
            T.wgmma_commit()
            T.wgmma_wait()
            for e in T.serial(n // 2, annotations={"pragma_unroll": True}):
                C[t, e] = Sums[e]

    return main


def assert_multiplies(gpu, swizzle, flips, dtype="float16", n=128, a_is_in_registers=False):
    a, b, c = (
        small_integers(64, 64, dtype=dtype),
        small_integers(n, 64, dtype=dtype, seed=1),
        np.ones((128, n // 2), "f4"),
    )
    stored = [np.ascontiguousarray(each.T if flip else each) for each, flip in zip((a, b), flips, strict=True)]
    gpu(product_of_tiles(swizzle, flips, dtype, n, a_is_in_registers), *stored, fragments(a), c)
    assert_array_equal(c, fragments(a.astype("f4") @ b.astype("f4").T))


@pytest.mark.parametrize("flips", [(False, True), (True, False)])
@pytest.mark.parametrize("swizzle", SWIZZLES)
def test_wgmma_reads_each_swizzle_along_k_and_transposed(gpu, swizzle, flips):
    assert_multiplies(gpu, swizzle, flips)


@pytest.mark.parametrize(("n", "flip", "dtype"), [(8, False, "float16"), (256, True, "bfloat16")])
def test_wgmma_takes_its_left_factor_from_registers(gpu, n, flip, dtype):
    assert_multiplies(gpu, 128, (False, flip), dtype, n, a_is_in_registers=True)


def test_the_blocks_of_a_cluster_share_boxes_and_release_each_other(gpu):
    @T.prim_func
    def main(A: T.Buffer((2, 3, 64), "int32"), Out: T.Buffer((4, 64), "int32")):
        halves = T.tensor_map(A[0, 0, 0], [2, 3, 64], [192, 64], [1, 1, 32])
        with T.device_region(attrs={**OWN, "tir.cluster": 2}):
            b = T.launch_thread("blockIdx.x", 4)
            t = T.launch_thread("threadIdx.x", 64)
            Tile = T.decl_buffer((64,), "int32", scope="shared", align=128)
            Barriers = T.decl_buffer((2,), "uint64", scope="shared")
            if t < 2:
                T.mbarrier_init(Barriers[t], 1 + t)
            T.cluster_sync()
            Out[b, t] = T.cluster_rank()
            for step in range(3):
                if t == 0:
                    T.mbarrier_wait(Barriers[1], step % 2 ^ 1)
                    T.mbarrier_expect(Barriers[0], 256)
                    half = T.cluster_rank() * 32
                    T.tma_load(Tile[half], halves, [b // 2, step, half], Barriers[0], multicast=0b11)
                T.mbarrier_wait(Barriers[0], step % 2)
                Out[b, t] += Tile[t]
                T.tvm_storage_sync("shared")
                if t < 2:
                    T.mbarrier_arrive_in(Barriers[1], t)
            T.cluster_sync()

    a, out = numbered(2, 3, 64, dtype="int32"), np.zeros((4, 64), "int32")
    gpu(main, a, out)
    assert_array_equal(out, a.sum(axis=1).repeat(2, axis=0) + np.array([[0], [1], [0], [1]]))


def exchange(first="T.cluster_sync()", second="T.cluster_sync()"):
    return parse(f"""
        @T.prim_func
        def main(Out: T.Buffer((4, 32), "int64")):
            with T.device_region(attrs={{"tir.cluster": 2}}):
                b = T.launch_thread("blockIdx.x", 4)
                t = T.launch_thread("threadIdx.x", 32)
                Inbox = T.decl_buffer((32,), "int64", scope="shared")
                Inbox[31 - t] = 0
                {first}
                T.store_in(Inbox[t], 1 - b % 2, T.int64(b * 100 + t))
                {second}
                Out[b, t] = Inbox[31 - t]
    """)


def test_a_block_stores_to_another_in_its_cluster(gpu):
    gpu(exchange(), out := np.zeros((4, 32), "int64"))
    assert_array_equal(out, np.array([[100], [0], [300], [200]]) + np.arange(32)[::-1])


@pytest.mark.parametrize(("barrier", "message"), [("first", "may not have started"), ("second", "data race")])
def test_a_store_to_another_block_needs_the_barriers_of_the_cluster(barrier, message):
    with pytest.raises(tir.TirError, match=message):
        tir.build(exchange(**{barrier: 'T.tvm_storage_sync("shared")'}), "cuda-sim")(np.zeros((4, 32), "int64"))


def test_a_computed_multicast_names_other_blocks_or_with_no_bit_its_own(gpu):
    @T.prim_func
    def main(A: T.Buffer((3, 32), "int32"), Out: T.Buffer((3, 32), "int32")):
        rows = T.tensor_map(A[0, 0], [3, 32], [32], [1, 32])
        with T.device_region(attrs={**OWN, "tir.cluster": 3}):
            b = T.launch_thread("blockIdx.x", 3)
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer((32,), "int32", scope="shared", align=128)
            Full = T.decl_buffer((1,), "uint64", scope="shared")
            if t == 0:
                T.mbarrier_init(Full[0], 1)
            T.cluster_sync()
            if t == 0:
                T.mbarrier_expect(Full[0], 128)
                if b < 2:
                    T.tma_load(Tile[0], rows, [b, 0], Full[0], multicast=b * 0b110)
            T.mbarrier_wait(Full[0], 0)
            Out[b, t] = Tile[t]
            T.cluster_sync()

    a, out = numbered(3, 32, dtype="int32"), np.zeros((3, 32), "int32")
    gpu(main, a, out)
    assert_array_equal(out, a[[0, 1, 1]])


@pytest.mark.parametrize(
    ("before", "is_relaxed"),
    [("pass", True), ("Out[b] = 1", False), ("seen = Out[1 - b]", False), ("T.mbarrier_arrive(Full[0])", False)],
)
def test_a_cluster_barrier_orders_memory_unless_only_initialisation_comes_before(before, is_relaxed):
    text = f"""
    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        with T.device_region(attrs={{"tir.own_barriers": True, "tir.cluster": 2}}):
            b = T.launch_thread("blockIdx.x", 2)
            Full = T.decl_buffer((1,), "uint64", scope="shared")
            T.mbarrier_init(Full[0], 1)
            {before}
            T.cluster_sync()
            Out[b] = {"seen" if "seen" in before else 2}
            T.cluster_sync()
            Out[2 + b] = Out[1 - b]
    """
    source = tir.build(parse(text), "cuda-sim").device_source
    calls = [line.strip() for line in source.splitlines() if line.startswith("  cluster_sync")]
    assert calls == ["cluster_sync_after_init();" if is_relaxed else "cluster_sync();", "cluster_sync();"]


def test_each_warp_elects_one_thread(gpu):
    @T.prim_func
    def main(Out: T.Buffer((2, 96), "int32")):
        b = T.launch_thread("blockIdx.x", 2)
        t = T.launch_thread("threadIdx.x", 96)
        if t >= 32 and T.elect():
            Out[b, t] += 1

    out = np.zeros((2, 96), "int32")
    gpu(main, out)
    assert out.reshape(2, 3, 32).sum(axis=2).tolist() == [[0, 1, 1]] * 2


def test_warpgroups_trade_registers_and_hand_over_data_at_named_barriers(gpu):
    @T.prim_func
    def main(A: T.Buffer((3, 128), "int32"), Out: T.Buffer((3, 128), "int32")):
        with T.device_region(attrs={**OWN, "tir.min_blocks_per_sm": 1}):
            t = T.launch_thread("threadIdx.x", 384)
            Tile = T.decl_buffer((128,), "int32", scope="shared")
            if t < 128:
                T.setmaxnreg("inc", 232)
                for step in range(3):
                    T.named_barrier(1, 256)
                    Out[step, t] = Tile[127 - t]
                    T.named_barrier_arrive(2, 256)
            else:
                T.setmaxnreg("dec", 40)
                if t >= 256:
                    for step in range(3):
                        Tile[t - 256] = A[step, t - 256]
                        T.named_barrier_arrive(1, 256)
                        T.named_barrier(2, 256)

    a, out = numbered(3, 128, dtype="int32"), np.zeros((3, 128), "int32")
    gpu(main, a, out)
    assert_array_equal(out, a[:, ::-1])


def test_exp2_approx_is_close_and_gives_no_subnormals(gpu):
    x = np.array([-np.inf, -140, -126.5, -125.5, -3.3, 0, 0.7, 127.5, 128, np.inf, np.nan], "float32")
    out = np.ones_like(x)

    @T.prim_func
    def main(X: T.Buffer((11,), "float32"), Out: T.Buffer((11,), "float32")):
        for t in T.thread_binding(11, thread="threadIdx.x"):
            Out[t] = T.exp2_approx(X[t])

    gpu(main, x, out)
    assert_allclose(out, [0, 0, 0, *2 ** x[3:8].astype("float64"), np.inf, np.inf, np.nan], rtol=3e-7)


def test_a_grid_of_one_block_for_each_multiprocessor_can_share_out_the_work(gpu):
    @T.prim_func
    def main(Out: T.Buffer((300,), "int32")):
        blocks = T.multiprocessor_count()
        b = T.launch_thread("blockIdx.x", blocks)
        for work in range(b, 300, blocks):
            Out[work] = blocks

    out = np.zeros(300, "int32")
    gpu(main, out)
    assert out.min() == out.max() > 1


@pytest.mark.parametrize(
    ("first", "rows", "stride"), [(1, 4, 16), (0, 0, 16), (0, 4, 12), (0, 4, -16), (0, 2**32 + 1, 16)]
)
def test_a_tensor_map_that_the_driver_would_refuse_is_refused_at_its_line(gpu, first, rows, stride):
    @T.prim_func
    def main(A: T.Buffer((256,), "float16"), first: T.int32, rows: T.int64, stride: T.int64):
        tensor = T.tensor_map(A[first], [rows, 8], [stride], [1, 8])
        with T.device_region(attrs=OWN):
            t = T.launch_thread("threadIdx.x", 1)
            Tile = T.decl_buffer((8,), "float16", scope="shared", align=128)
            for j in range(8):
                Tile[j] = 1
            T.fence_proxy_async()
            T.tma_store(tensor, [t, 0], Tile[0])
            T.tma_commit()
            T.tma_wait()

    with pytest.raises(
        tir.TirError, match=r"(?s)(cannot make this tensor map|out of bounds for `A`).*tensor = T.tensor_map"
    ):
        gpu(main, np.zeros(256, "float16"), first, rows, stride)


def with_statement(statement):
    return parse(f"""
        @T.prim_func
        def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((1,), "float32")):
            tensor = T.tensor_map(A[0, 0], [64, 64], [64], [64, 64], 128) if {"tensor" in statement} else 0
            t = T.launch_thread("threadIdx.x", 128)
            Tile = T.decl_buffer((64, 64), "float16", scope="shared", align=1024)
            Other = T.decl_buffer((64, 64), "bfloat16", scope="shared", align=1024)
            Floats = T.decl_buffer((64, 32), "float32", scope="shared", align=1024)
            Barrier = T.decl_buffer((1,), "uint64", scope="shared")
            Halves = T.decl_buffer((8,), "float16", scope="local")
            Sums = T.decl_buffer((32,), "float32", scope="local")
            {statement}
    """)


TILE = "T.wgmma_descriptor(Tile[0, 0], 16, 1024)"

# A use of each intrinsic, and the latest architecture that lacks it.
USES = {
    "T.ldmatrix(Halves[0], Tile[t, 0], 2, True)": None,
    "T.stmatrix(Tile[t, 0], Halves[0])": "sm_89",
    "Out[0] = T.exp2_approx(Out[0])": None,
    "T.mbarrier_init(Barrier[0], 1)": "sm_75",
    "T.mbarrier_arrive(Barrier[0])": "sm_75",
    "T.mbarrier_wait(Barrier[0], 1)": "sm_75",
    "T.mbarrier_arrive_in(Barrier[0], 0)": "sm_89",
    "T.mbarrier_expect(Barrier[0], 16)": "sm_89",
    "T.named_barrier(1, 128)": None,
    "T.named_barrier_arrive(t // 64 + 1, 64)": None,
    "T.cluster_sync()": "sm_89",
    "T.store_in(Floats[0, 0], 0, 1)": "sm_89",
    "Out[0] = T.cluster_rank()": "sm_89",
    "T.prefetch_l2(Out[0])": None,
    "Out[0] = T.elect()": "sm_89",
    "T.fence_proxy_async()": "sm_89",
    'T.setmaxnreg("dec", 40)': "sm_90",
    "T.tma_load(Tile[0, 0], tensor, [0, t], Barrier[0], multicast=3)": "sm_89",
    "T.tma_store(tensor, [t, 0], Tile[0, 0])": "sm_89",
    "T.tma_commit()": "sm_89",
    "T.tma_wait(1)": "sm_89",
    f"T.wgmma(Sums[0], Halves[0], {TILE}, 64, False)": "sm_90",
    "T.wgmma_fence()": "sm_90",
    "T.wgmma_commit()": "sm_90",
    "T.wgmma_wait(1)": "sm_90",
}


@pytest.mark.parametrize("statement", USES)
def test_each_intrinsic_round_trips_and_is_refused_where_the_hardware_lacks_it(statement):
    program = with_statement(statement)
    assert_round_trips(program)
    if arch := USES[statement]:
        with pytest.raises(tir.TirError, match=rf"T\.\w+ needs sm_.*, and the target is {arch}"):
            tir.build(program, f"cuda-sim -arch={arch}")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("T.ldmatrix(Sums[0], Tile[0, 0])", "one type, but got float32 and float16"),
        ("T.ldmatrix(Halves[0], A[0, 0])", "a shared buffer as its source.*in global memory"),
        ("T.ldmatrix(Halves[0], Tile[0, 0], 3)", "the number of matrices"),
        ("T.stmatrix(Halves[0], Tile[0, 0])", "a shared buffer as its destination"),
        ("Out[0] = T.exp2_approx(Halves[0])", "a float32 as its operand"),
        ("T.mbarrier_init(Floats[0, 0], 1)", "shared uint64 buffer as the barrier"),
        ("T.mbarrier_wait(Barrier[0], 0.5)", "an int32 as the parity"),
        ("T.named_barrier(1, 48)", "a multiple of 32"),
        ('T.setmaxnreg("inc", 100)', "a multiple of 8"),
        ("T.tma_load(Other[0, 0], tensor, [0, 0], Barrier[0])", "one type, but got bfloat16 and float16"),
        ("T.tma_load(Tile[0, 0], A.data, [0, 0], Barrier[0])", "takes a tensor map"),
        ("T.tma_store(tensor, [0, 0.5], Tile[0, 0])", "an int32 as a coordinate"),
        ("T.tma_wait(t)", "a constant"),
        ("T.evaluate(T.tensor_map(Tile[0, 0], [64], [], [64]))", "a global buffer"),
        ("T.evaluate(T.tensor_map(A[0, 0], [64], [], [4]))", "has 8 bytes"),
        ("T.evaluate(T.tensor_map(A[0, 0], [64], [], [64], 64))", "the 64 of its swizzle"),
        ("T.evaluate(T.tensor_map(A[0, 0], [4096], [], [512]))", "from 1 to 256"),
        (f"T.wgmma(Tile[0, 0], {TILE}, {TILE}, 8)", "local buffer as the accumulator"),
        (f"T.wgmma(Sums[0], Sums[0], {TILE}, 8)", "cannot multiply float32 x float16"),
        (f"T.wgmma(Sums[0], {TILE}, Halves[0], 8)", "takes T.wgmma_descriptor"),
        (f"T.wgmma(Sums[0], {TILE}, {TILE.replace('Tile', 'Floats')}, 8)", "cannot multiply float16 x float32"),
        (f"T.wgmma(Sums[0], {TILE}, {TILE.replace('Tile', 'Other')}, 8)", "cannot multiply float16 x bfloat16"),
        (f"T.wgmma(Sums[0], {TILE}, {TILE}, 12)", "a multiple of 8 up to 256"),
    ],
)
def test_a_wrong_operand_is_refused_when_the_call_is_made(statement, message):
    with pytest.raises(tir.TirError, match=message):
        with_statement(statement)
