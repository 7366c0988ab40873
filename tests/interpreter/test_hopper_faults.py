"""Kernels that would hang a GPU or give wrong answers on one. Each is a small change to a kernel that is right."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tir
from tests.support import Runner, parse

# A producer feeds a ring of two stages, and a warpgroup multiplies what comes and sends the sums out through TMA.
PIPELINE = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
    source = T.tensor_map(A[0, 0], [64, 64], [64], [64, 16], 32)
    result = T.tensor_map(Out[0, 0], [128, 4], [4], [128, 4])
    with T.device_region(attrs={"tir.own_barriers": True}):
        t = T.launch_thread("threadIdx.x", 160)
        Tile = T.decl_buffer((2, 64, 16), "float16", scope="shared.dyn", align=1024)
        Staged = T.decl_buffer((128, 4), "float32", scope="shared.dyn", align=128)
        Full = T.decl_buffer((2,), "uint64", scope="shared.dyn")
        Empty = T.decl_buffer((2,), "uint64", scope="shared.dyn")
        if t < 2:
            T.mbarrier_init(Full[t], 1)
            T.mbarrier_init(Empty[t], 4)
        T.tvm_storage_sync("shared")
        if t == 128:
            for i in range(4):
                T.mbarrier_wait(Empty[i % 2], i // 2 ^ 1)
                T.mbarrier_expect(Full[i % 2], 2048)
                T.tma_load(Tile[i % 2, 0, 0], source, [0, i * 16], Full[i % 2])
        if t < 128:
            Sums = T.decl_buffer((4,), "float32", scope="local")
            Held = T.decl_buffer((8,), "float16", scope="local")
            for k in range(4):
                T.mbarrier_wait(Full[k % 2], k // 2)
                for e in range(8):
                    Held[e] = 1
                T.wgmma_fence()
                T.wgmma(Sums[0], Held[0], T.wgmma_descriptor(Tile[k % 2, 0, 0], 16, 256, 32), 8, k > 0)
                T.wgmma_commit()
                T.wgmma_wait(0)
                if t % 32 == 0:
                    T.mbarrier_arrive(Empty[k % 2])
            for j in range(4):
                Staged[t, j] = Sums[j]
            T.fence_proxy_async()
            T.named_barrier(1, 128)
            if t == 0:
                T.tma_store(result, [0, 0], Staged[0, 0])
                T.tma_commit()
                T.tma_wait(0)
"""

# Each block of a cluster fetches half a row for both, twice.
CLUSTER = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
    source = T.tensor_map(A[0, 0], [64, 64], [64], [1, 64])
    with T.device_region(attrs={"tir.own_barriers": True, "tir.cluster": 2, "tir.min_blocks_per_sm": 2}):
        b = T.launch_thread("blockIdx.x", 4)
        t = T.launch_thread("threadIdx.x", 256)
        Tile = T.decl_buffer((2, 64), "float16", scope="shared", align=128)
        Full = T.decl_buffer((1,), "uint64", scope="shared")
        Empty = T.decl_buffer((1,), "uint64", scope="shared")
        if t == 0:
            T.mbarrier_init(Full[0], 1)
            T.mbarrier_init(Empty[0], 256)
        T.cluster_sync()  # start
        if t >= 128:
            T.setmaxnreg("dec", 40)
            if t == 128:
                for i in range(2):
                    T.mbarrier_wait(Empty[0], i ^ 1)
                    T.mbarrier_expect(Full[0], 256)
                    T.tma_load(Tile[b % 2, 0], source, [i * 2 + T.cluster_rank(), 0], Full[0], 3)
        else:
            T.setmaxnreg("inc", 216)
            for k in range(2):
                T.mbarrier_wait(Full[0], k)
                Out[t, b] += Tile[t // 64, t % 64]
                for rank in range(2):
                    T.mbarrier_arrive_in(Empty[0], rank)
        T.cluster_sync()  # end
"""

# Two warps trade values. The compiler would put a barrier between the two statements.
EXCHANGE = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
    T.func_attr({"tir.own_barriers": True})
    t = T.launch_thread("threadIdx.x", 64)
    Tile = T.decl_buffer((64, 8), "float16", scope="shared")
    Held = T.decl_buffer((8,), "float16", scope="local")
    for j in range(8):
        Tile[t, j] = A[t, j]
    T.named_barrier(1, 64)
    T.ldmatrix(Held[0], Tile[63 - t, 0])
    Out[t, 0] = Held[0]
"""

A = np.random.default_rng(0).integers(-9, 10, (64, 64)).astype("float16")


@pytest.fixture(params=["interpret", "cuda-sim"])
def run(request):
    def run(text):
        program, out = parse(text), np.zeros((128, 4), "float32")
        tir.interpret(program, A, out) if request.param == "interpret" else tir.build(program, "cuda-sim")(A, out)
        return out

    return run


def changed(text, changes):
    """In a replacement, `;` starts another line."""
    for old, new in changes.items():
        (line,) = (each for each in text.splitlines() if old in each)
        text = text.replace(old, new.replace("; ", "\n" + re.match(" *", line)[0]))
    return text


def test_the_pipeline_is_right_as_it_stands(run):
    sums = A[:8].astype("float32").sum(axis=1).reshape(4, 2)
    assert_array_equal(run(PIPELINE), np.tile(sums, (32, 2)))


def test_the_cluster_is_right_as_it_stands(run):
    assert_array_equal(run(CLUSTER), np.tile((A[:2] + A[2:4]).reshape(128, 1), 4))


def test_the_exchange_is_right_as_it_stands(run):
    assert_array_equal(run(EXCHANGE)[:64, 0], A[63::-1, 0:8:2].reshape(2, 32, 4)[:, :8].ravel())


WAIT_FULL, WAIT_EMPTY = "T.mbarrier_wait(Full[k % 2], k // 2)", "T.mbarrier_wait(Empty[i % 2], i // 2 ^ 1)"
RELEASE, WAIT, MEET = "T.mbarrier_arrive(Empty[k % 2])", "T.wgmma_wait(0)", "T.named_barrier(1, 128)"
FENCE, STORE = "T.fence_proxy_async()", "T.tma_store(result, [0, 0], Staged[0, 0])"

# The kernel, the changes, what the error says, and a part of the line that it shows first.
FAULTS = {
    "a wait for a phase that never comes": (
        PIPELINE, {"i // 2 ^ 1": "i // 2"}, r"deadlock.*`Empty\[0\]` is in phase 0, with 0 of 4 arrivals", "wait(Empty",
    ),
    "a wait for a phase that is long over": (
        PIPELINE, {"k // 2)": "0)"}, r"deadlock.*`Full\[0\]` is in phase 2", "wait(Full",
    ),
    "a flipped parity": (PIPELINE, {"k // 2)": "k // 2 ^ 1)"}, "nothing has waited for phase 0", "wait(Full"),
    "a parity that is a count": (PIPELINE, {"k // 2)": "k // 2 * 2)"}, "from 0 to 1, but is 2", "wait(Full"),
    "too few arrivals": (
        PIPELINE, {"Empty[t], 4": "Empty[t], 5"}, r"deadlock.*`Empty\[0\]` is in phase 0, with 4 of 5", "wait(Empty",
    ),
    "too many arrivals": (PIPELINE, {"t % 32 == 0": "t % 16 == 0"}, "too many arrivals: 8 more", RELEASE),
    "an arrival in the next phase": (PIPELINE, {RELEASE: f"{RELEASE}; {RELEASE}"}, "too many arrivals", RELEASE),
    "too many bytes expected": (PIPELINE, {"2048": "4096"}, "byte count.*2048 bytes of the 4096", "wait(Full"),
    "too few bytes expected": (PIPELINE, {"2048": "1024"}, "byte count.*2048 bytes of the 1024", "wait(Full"),
    "a box that is not expected": (
        PIPELINE,
        {"Full[i % 2])": "Full[i % 2]); T.tma_load(Tile[1, 0, 0], source, [0, 0], Full[0])"},
        "byte count does not match: 2048 more bytes",
        "tma_load(Tile[1",
    ),
    "a barrier that is not initialised": (PIPELINE, {"t < 2:": "t < 1:"}, r"\[1\]` is used before it is init", "wait("),
    "a barrier that may not be initialised yet": (
        PIPELINE, {'T.tvm_storage_sync("shared")': "pass"}, "may be used before it is initialised", "wait(Empty",
    ),
    "a product of a tile that was not waited for": (PIPELINE, {WAIT_FULL: "pass"}, "wait for its barrier", "T.wgmma("),
    "a product for which only one warp has waited": (
        PIPELINE, {WAIT_FULL: f"if t < 32:;     {WAIT_FULL}"}, "T.tma_load may still be writing", "T.wgmma(",
    ),
    "a read of a tile that was not waited for": (
        PIPELINE,
        {WAIT_FULL: f"Out[t, 0] = Tile[0, 0, 0]; {WAIT_FULL}"},
        r"`Tile\[0, 0, 0\]` is read .* T.tma_load may still be writing",
        "Out[t, 0]",
    ),
    "a load that does not wait for the release": (
        PIPELINE, {WAIT_EMPTY: "pass"}, "must be waited for before any arrives in the next", "T.mbarrier_expect",
    ),
    "a release before the product is complete": (
        PIPELINE,
        {RELEASE: "pass", WAIT: f"if t % 32 == 0:;     {RELEASE}; {WAIT}"},
        "T.tma_load overwrites .* T.wgmma may still be reading",
        "T.tma_load",
    ),
    "a store to a tile of a running product": (
        PIPELINE, {WAIT: f"Tile[k % 2, 0, 0] = 0; {WAIT}"}, "is written .* T.wgmma may still be reading", "0] = 0",
    ),
    "a store to a tile that is being sent": (
        PIPELINE, {"T.tma_commit()": "T.tma_commit(); Staged[5, 0] = 0"}, "T.tma_store may still be reading", "[5, 0]",
    ),
    "a read of what is being sent": (
        PIPELINE, {"T.tma_wait(0)": "T.tma_wait(0); Staged[0, 0] = Out[1, 1]"}, "may still be writing", "Out[1, 1]",
    ),
    "a send over another thread's store": (
        PIPELINE, {"if t == 128:": "if t == 159:;     Out[3, 3] = 999; if t == 128:"}, "data race", STORE,
    ),
    "a read of the accumulator": (
        PIPELINE, {WAIT: f"Staged[t, 0] = Sums[3]; {WAIT}"}, r"`Sums\[3\]` is used while a T.wgmma", "Sums[3]",
    ),
    "a change of the left factor": (PIPELINE, {WAIT: f"Held[2] = 0; {WAIT}"}, r"`Held\[2\]` is used while", "Held[2]"),
    "a wait that leaves a group pending": (PIPELINE, {WAIT: "T.wgmma_wait(1)"}, "may still be reading", "T.tma_load"),
    "no commit": (PIPELINE, {"T.wgmma_commit()": "pass"}, r"T.wgmma_commit\(\) has put in a group", "T.tma_load"),
    "no fence": (PIPELINE, {"T.wgmma_fence()": "pass"}, r"no T.wgmma_fence\(\) comes before", "T.wgmma("),
    "a fence too early": (
        PIPELINE,
        {"T.wgmma_fence()": "T.wgmma_fence(); Held[7] = 2"},
        r"(?s)no T.wgmma_fence\(\) comes between.*Held\[7\] = 2",
        "T.wgmma(",
    ),
    "a sum that starts from nothing": (PIPELINE, {"k > 0": "True"}, "read before all of it is written", "T.wgmma("),
    "no proxy fence": (PIPELINE, {FENCE: "pass"}, "a proxy fence is missing", STORE),
    "a proxy fence after the barrier": (
        PIPELINE, {FENCE: "pass", MEET: f"{MEET}; if t > 0:;     {FENCE}"}, "a proxy fence is missing", STORE,
    ),
    "no barrier before a send": (PIPELINE, {MEET: "pass"}, "data race: T.tma_store reads", STORE),
    "no final wait": (PIPELINE, {"T.tma_wait(0)": "pass"}, "the kernel ends while this T.tma_store", STORE),
    "a final wait with no commit": (PIPELINE, {"T.tma_commit()": "pass"}, "the kernel ends while", STORE),
    "a load that nobody waits for": (PIPELINE, {"k in range(4)": "k in range(3)"}, "a block ends while", "T.tma_load"),
    "a buffer with no alignment": (PIPELINE, {", align=1024": ""}, "(?s)misaligned.*aligned to 256", "T.tma_load"),
    "a tile at a wrong row": (PIPELINE, {"Tile[i % 2, 0, 0]": "Tile[0, 4, 0]"}, "aligned to 256 bytes", "T.tma_load"),
    "a descriptor at a wrong row": (PIPELINE, {"Tile[k % 2, 0, 0]": "Tile[k % 2, 1, 0]"}, "misaligned", "T.wgmma("),
    "a descriptor that differs": (PIPELINE, {"Tile[k % 2, 0, 0]": "Tile[0, t // 64 * 8, 0]"}, "uniform", "T.wgmma("),
    "a box past its buffer": (PIPELINE, {"Tile[i % 2, 0, 0]": "Tile[1, 8, 0]"}, "out of bounds", "T.tma_load"),
    "a map past its array": (PIPELINE, {"[64], [64, 16]": "[128], [64, 16]"}, "8192 bytes|memory of `A`", "source"),
    "a box at a wrong column": (PIPELINE, {"i * 16": "i * 4"}, r"the box at \[0, 4\] .* is misaligned", "T.tma_load"),
    "a send to a negative row": (PIPELINE, {"result, [0, 0]": "result, [-1, 0]"}, "negative coordinates", "tma_store"),
    "a send to ragged rows": (PIPELINE, {"[128, 4], [4]": "[128, 3], [4]"}, "past the ends of the", "tma_store"),
    "too few coordinates": (PIPELINE, {"[0, i * 16]": "[i * 16]"}, "has 2 axes, but is given 1", "T.tma_load"),
    "a warpgroup that is not all there": (
        PIPELINE, {"t < 128:": "t < 96:"}, "all 128 threads of a warpgroup, and only 96", "T.wgmma_fence",
    ),
    "a cluster that does not meet at its start": (
        CLUSTER, {"T.cluster_sync()  # start": 'T.tvm_storage_sync("shared")'}, "before it is init", "T.tma_load",
    ),
    "a cluster that does not meet at its end": (
        CLUSTER, {"T.cluster_sync()  # end": "pass"}, "a block may have ended before this access", "arrive_in",
    ),
    "a stage that only its own block releases": (
        CLUSTER, {"Empty[0], rank": "Empty[0], b % 2"}, "T.tma_load overwrites", "T.tma_load",
    ),
    "a read after the release": (
        CLUSTER,
        {"Out[t, b] += Tile[t // 64, t % 64]": "pass", "Empty[0], rank)": "Empty[0], rank); Out[t, b] = Tile[0, 0]"},
        "data race: T.tma_load overwrites",
        "T.tma_load",
    ),
    "a rank outside the cluster": (CLUSTER, {"Empty[0], rank": "Empty[0], rank + 1"}, "of rank 2", "arrive_in"),
    "a multicast outside the cluster": (CLUSTER, {"Full[0], 3": "Full[0], 5"}, "no block of rank 2", "T.tma_load"),
    "a computed multicast outside it": (CLUSTER, {"Full[0], 3": "Full[0], 3 << b"}, "of rank 2", "T.tma_load"),
    "more registers than were given up": (CLUSTER, {"216": "224"}, "224 registers, but can get only 216", "inc"),
    "a decrease that is none": (CLUSTER, {'"dec", 40': '"dec", 136'}, "from 128 registers to 136", "dec"),
    "no barrier between warps": (EXCHANGE, {"T.named_barrier(1, 64)": "pass"}, "data race on `Tile", "T.ldmatrix"),
    "a barrier for each warp": (EXCHANGE, {"(1, 64)": "(1 + t // 32, 32)"}, "data race on `Tile", "T.ldmatrix"),
    "an arrival in place of a wait": (EXCHANGE, {"named_barrier": "named_barrier_arrive"}, "data race", "T.ldmatrix"),
    "a named barrier for too many": (EXCHANGE, {"(1, 64)": "(1, 96)"}, "deadlock.*only 64 of 96 threads", "named_b"),
    "a named barrier for too few": (EXCHANGE, {"(1, 64)": "(1, 32)"}, "too many arrivals: 64 threads", "named_b"),
    "the barrier of the block by name": (EXCHANGE, {"(1, 64)": "(0, 64)"}, "from 1 to 15", "named_b"),
    "a warp that is not all there": (
        EXCHANGE, {"T.ldmatrix": "if t < 48:;     T.ldmatrix", "= Held[0]": "= 0"}, "a warp, and only 16", "T.ldmatrix",
    ),
    "a misaligned row": (EXCHANGE, {"63 - t, 0": "t // 2, 4"}, "aligned to 16 bytes", "T.ldmatrix"),
    "a fragment past its buffer": (EXCHANGE, {"Held[0], Tile": "Held[2], Tile"}, "out of bounds", "T.ldmatrix"),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_reported_at_its_line(run, name):
    text, changes, message, line = FAULTS[name]
    with pytest.raises(tir.TirError, match=message) as caught:
        run(changed(text, changes))
    assert line in str(caught.value).splitlines()[1]


def test_the_reader_alone_may_make_the_proxy_fence_after_the_barrier(run):
    moved = changed(PIPELINE, {FENCE: "pass", STORE: f"{FENCE}; {STORE}"})
    assert_array_equal(run(moved), run(PIPELINE))


def test_a_kernel_that_leaves_its_plain_barriers_to_the_compiler_still_needs_its_waits(run):
    text = """
    @T.prim_func
    def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
        source = T.tensor_map(A[0, 0], [64, 64], [64], [1, 64])
        with T.device_region():
            t = T.launch_thread("threadIdx.x", 64)
            Tile = T.decl_buffer((64,), "float16", scope="shared", align=128)
            Full = T.decl_buffer((1,), "uint64", scope="shared")
            if t == 0:
                T.mbarrier_init(Full[0], 1)
                T.mbarrier_expect(Full[0], 128)
                T.tma_load(Tile[0], source, [5, 0], Full[0])
            T.mbarrier_wait(Full[0], 0)
            Out[t, 0] = Tile[t]
    """
    assert_array_equal(run(text)[:64, 0], A[5])
    with pytest.raises(tir.TirError, match=r"T\.tma_load may still be writing"):
        run(changed(text, {"T.mbarrier_wait(Full[0], 0)": "pass"}))


def test_named_barriers_carry_what_a_fence_and_an_atomic_pass_between_blocks(run):
    text = """
    @T.prim_func
    def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
        with T.device_region(attrs={"tir.own_barriers": True}):
            b = T.launch_thread("blockIdx.x", 2)
            t = T.launch_thread("threadIdx.x", 96)
            Turn = T.decl_buffer((1,), "float32", scope="shared")
            if t < 64:
                Out[t, b] = A[b, t]
                T.memory_fence()
                T.named_barrier(1, 64)
                if t == 0:
                    Turn[0] = T.atomic_add(Out[0, 3], T.float32(1))
                T.named_barrier(2, 64)
                if Turn[0] == 1:
                    Out[t, 2] = Out[63 - t, 0] + Out[63 - t, 1]
    """
    assert_array_equal(run(text)[63::-1, 2], A[0] + A[1])
    with pytest.raises(tir.TirError, match="data race on `Out"):
        run(changed(text, {"T.memory_fence()": "pass"}))


HAND_OVER = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
    with T.device_region(attrs={"tir.own_barriers": True, "tir.cluster": 2}):
        b = T.launch_thread("blockIdx.x", 2)
        t = T.launch_thread("threadIdx.x", 64)
        Ready = T.decl_buffer((1,), "uint64", scope="shared")
        if t == 0:
            T.mbarrier_init(Ready[0], 64)
        Out[t + 64, b] = A[b, t]
        T.cluster_sync()
        if b == 0:
            Out[t, 0] = Out[127 - t, 1]
            T.memory_fence()  # release
            T.mbarrier_arrive_in(Ready[0], 1)
        else:
            T.mbarrier_wait(Ready[0], 0)
            T.memory_fence()  # acquire
            Out[t, 1] = Out[63 - t, 0]
        T.cluster_sync()
        Out[t, 2 + b] = Out[t, 1 - b]
"""


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_a_remote_arrival_between_two_fences_orders_global_memory(target):
    Runner(target)(parse(HAND_OVER), A, out := np.zeros((128, 4), "float32"))
    assert_array_equal(out[:64, 2], A[1])


@pytest.mark.parametrize("fence", ["release", "acquire"])
@pytest.mark.parametrize("weaker", ["pass", 'T.memory_fence("block")'])
def test_a_remote_arrival_alone_orders_no_global_memory(run, fence, weaker):
    with pytest.raises(tir.TirError, match=r"(?s)data race on `Out.*before T.mbarrier_arrive_in"):
        run(changed(HAND_OVER, {f"T.memory_fence()  # {fence}": weaker}))


def test_a_load_by_tma_does_not_see_the_stores_of_its_own_kernel(run):
    text = """
    @T.prim_func
    def main(A: T.Buffer((64, 64), "float16"), Out: T.Buffer((128, 4), "float32")):
        source = T.tensor_map(Out[0, 0], [128, 4], [4], [32, 4])
        with T.device_region(attrs={"tir.own_barriers": True}):
            t = T.launch_thread("threadIdx.x", 32)
            Tile = T.decl_buffer((32, 4), "float32", scope="shared", align=128)
            Full = T.decl_buffer((1,), "uint64", scope="shared")
            Out[t, 0] = A[0, t]
            if t == 0:
                T.mbarrier_init(Full[0], 1)
            T.tvm_storage_sync("shared")
            if t == 0:
                T.mbarrier_expect(Full[0], 512)
                T.tma_load(Tile[0, 0], source, [0, 0], Full[0])
            T.mbarrier_wait(Full[0], 0)
    """
    with pytest.raises(tir.TirError, match="may not see what thread"):
        run(text)


def test_a_wait_for_threads_outside_a_called_function_is_not_taken_for_a_deadlock():
    module = parse("""
        @I.ir_module
        class Module:
            @T.prim_func(private=True)
            def meet():
                T.named_barrier(1, 64)

            @T.prim_func
            def main():
                t = T.launch_thread("threadIdx.x", 64)
                if t < 32:
                    Module.meet()
                else:
                    T.named_barrier(1, 64)
    """)
    with pytest.raises(tir.TirError, match="cannot wait in a called function"):
        tir.interpret(module)


def test_without_checks_the_kernels_give_the_same_answers(run):
    for text in (PIPELINE, CLUSTER):
        out = np.zeros((128, 4), "float32")
        tir.build(parse(text), "cuda-sim -checks=0")(A, out)
        assert_array_equal(out, run(text))


def test_a_grid_must_be_whole_clusters(run):
    with pytest.raises(tir.TirError, match=r"3 blocks along blockIdx\.x do not make whole clusters of 2"):
        run(changed(CLUSTER, {'"blockIdx.x", 4': '"blockIdx.x", 3'}))


@pytest.mark.parametrize(("threads", "condition"), [(64, "t % 2 == 1 and T.elect()"), (48, "T.elect()")])
def test_part_of_a_warp_cannot_elect(threads, condition):
    func = parse(f"""
        @T.prim_func
        def main(Out: T.Buffer((2, 64), "int32")):
            b = T.launch_thread("blockIdx.x", 2)
            t = T.launch_thread("threadIdx.x", {threads})
            if {condition}:
                Out[b, t] = 1
    """)
    with pytest.raises(tir.TirError, match=r"T\.elect"):
        tir.build(func, "cuda-sim")(np.zeros((2, 64), "int32"))
