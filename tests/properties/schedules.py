"""Random steps on small programs. Whatever a schedule accepts must keep the results.

Run `python -m tests.properties.schedules FIRST LAST` to try a range of seeds.
"""

import contextlib
import random
import sys
import warnings

import numpy as np

import tir
from tests.schedule.workloads import arguments, chain, conv2d, function, gemv, matmul, softmax, stage, tiled
from tir.interpreter.faults import MemoryFault
from tir.ir import For, ForKind, rewrite, walk
from tir.ir.function import UNFINISHED
from tir.script import T

SIZES = {"n": 5, "m": 6, "r": 7}
AXES = ["blockIdx.x", "blockIdx.x", "blockIdx.y", "threadIdx.x", "threadIdx.x", "threadIdx.y", "vthread.x"]


def overwriting(n, m):
    """It writes its own input, and one scratch buffer twice."""
    stages = [
        stage("B", "B[vi, vj] = A[vi, vj] + 1.0", i=n, j=m),
        stage("A", "A[vi, vj] = B[vi, vj] * B[vi, 0]", i=n, j=m),
        stage("C", "C[vi, vj] = A[vi, vj] - B[vi, vj]", i=n, j=m),
        stage("C2", "C[vi, vj] = C[vi, vj] * 2.0", i=n, j=m),
        stage("D", f"D[vi, vj] = C[vi, {m} - 1 - vj]", i=n, j=m),
    ]
    return function({"A": f"{n}, {m}", "D": f"{n}, {m}"}, stages, {"B": f"{n}, {m}", "C": f"{n}, {m}"})


def stencils(n, m):
    """Two blurs in each step of a loop over time, and then a recurrence whose axes claim to be spatial."""
    steps = [
        stage("X", "X[vi, vj] = A[vi, vj] + A[vi, vj + 1]", i=n, j=f"{m} - 1"),
        stage("Y", "Y[vi, vj] = X[vi, vj] - X[vi + 1, vj]", i=f"{n} - 1", j=f"{m} - 1"),
        stage("A", "A[vi + 1, vj] = Y[vi, vj]", i=f"{n} - 1", j=f"{m} - 1"),
    ]
    repeated = "for t in range(2):\n" + "\n".join("    " + line for line in "\n".join(steps).splitlines())
    wave = stage("wave", "A[vi + 1, vj] += A[vi, vj + 1]", i=f"{n} - 1", j=f"{m} - 1")
    return function({"A": f"{n}, {m}"}, [repeated, wave], {"X": f"{n}, {m}", "Y": f"{n}, {m}"})


def reshapes():
    """Its stages read a flattened, a shortened and a reversed view of each other, and the last store is guarded."""
    stages = [
        stage("B", "B[vi, vj] = A[vi, vj] + 1.0", i=4, j=6),
        stage("C", "C[vi] = B[vi // 6, vi % 6] * 2.0", i=22),
        stage("D", "D[4 - vi, vj + 1] = C[vi * 4 + vj]", i=5, j=4),
        stage("E", "if vi + vj < 6: E[vi, vj] = D[vi, vj + 1]", i=5, j=4),
    ]
    return function({"A": "4, 6", "E": "5, 4"}, stages, {"B": "4, 6", "C": "24", "D": "5, 5"})


def interior(n, m):
    """Its loops begin at 1, it has two consumers of one buffer, and a reduction that does not begin at its identity."""
    inner = """\
for i in T.serial(1, {0}):
    for j in T.serial(1, {1}):
        with T.block("{2}"):
            vi, vj = T.axis.spatial((1, {0}), i), T.axis.{3}((1, {1}), j)
            {4}
            {5}"""
    stages = [
        inner.format(n, m, "B", "spatial", "", "B[vi, vj] = A[vi, vj] * 2.0"),
        inner.format(n, m, "S", "reduce", "with T.init(): S[vi] = 7.0", "S[vi] += B[vi, vj] * A[vi, vj - 1]"),
        inner.format(n, m, "C", "spatial", "", "C[vi, vj] = T.if_then_else(vj > 1, B[vi, vj] - S[vi], 9.0)"),
    ]
    return function({"A": f"{n}, {m}", "C": f"{n}, {m}"}, stages, {"B": f"{n}, {m}", "S": f"{n}"})


def pair_intrinsic(source, target):
    """The name of one that copies two elements between these scopes, backwards and through a pointer."""

    @T.prim_func
    def desc(A: T.Buffer((2,), scope=source), B: T.Buffer((2,), scope=target)):
        for i in range(2):
            B[i] = A[i]

    @T.prim_func
    def impl(A: T.Buffer((2,), scope=source), B: T.Buffer((2,), scope=target)):
        Target = T.decl_buffer((2,), data=B.data, scope=target)
        for i in range(2):
            Target[1 - i] = A[1 - i]

    tir.TensorIntrin.register(name := f"pair_from_{source}_to_{target}", desc, impl, override=True)
    return name


def tensorizing(sch, block, loop):
    """The step that replaces a pair of iterations, after a split that makes one."""
    scopes = [regions[0].buffer.scope() for regions in (sch.get(block).reads, sch.get(block).writes) if regions]
    with contextlib.suppress(tir.ScheduleError):
        loop = sch.split(loop, [None, 2], disable_predication=True)[1]
    return "tensorize", loop, pair_intrinsic(scopes[0], scopes[-1])


def program(rng):
    n, m, r = (rng.choice([name, name, 1, 3, 4, 6, 8, 8]) for name in "nmr")
    makers = [
        lambda: matmul(n, m, r, relu=True),
        lambda: gemv(n, r),
        lambda: softmax(n, m),
        lambda: conv2d(n, m),
        lambda: chain(n, m),
        lambda: overwriting(n, m),
        lambda: interior(n, m),
        reshapes,
        tiled,
        lambda: stencils(*(2 if size == 1 else size for size in (n, m))),
    ]
    return rng.choice(makers)()


def blocks(sch):
    found = sch.get_child_blocks("root")
    return found + [inner for block in found for inner in sch.get_child_blocks(block)]


def step(rng, sch, is_gpu):
    """The name and the arguments of a step that is worth trying."""
    block = rng.choice(blocks(sch))
    loops = sch.get_loops(block) or [sch.add_unit_loop(block)]
    at = rng.randrange(len(loops))
    loop, scope = loops[at], rng.choice(["global", "global", "local", "shared"] if is_gpu else ["global", "local"])

    def loop_of(neighbours):
        return rng.choice(sch.get_loops(rng.choice(neighbours or blocks(sch))) or loops)

    factors = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rng.choice([1, 1, 2]))]
    factors.insert(rng.choice([0, 0, len(factors)]), None)
    layouts = [lambda *i: i[::-1], lambda *i: (i[-1] // 4, *i[:-1], i[-1] % 4), lambda *i: (*i[:-1], i[-1] // 2)]
    axes = sch.get(block).axes
    swapped = rng.sample(range(len(axes)), len(axes))
    domains = [
        lambda *i: [i[at] for at in swapped],
        lambda *i: (*i[:-1], i[-1] // 2, i[-1] % 2),
        lambda *i: (i[0] * axes[1].domain.extent + i[1], *i[2:]) if len(i) > 1 else i,
    ]
    beside = sch.get_loops(rng.choice(blocks(sch)))
    if sch.get(block).name.endswith(("_local", "_shared", "_global", "_reindex")) and rng.random() < 0.15:
        return tensorizing(sch, block, loops[-1])
    if rng.random() < 0.04:
        return "split", loop, sch.sample_perfect_tile(loop, rng.choice([2, 3]))
    if rng.random() < 0.04:
        return "compute_at", block, sch.sample_compute_location(block)
    choices = [
        (1, "reindex", block, rng.choice([("read", 0), ("read", 1), ("write", 0)])),
        (1, f"reindex_cache_{rng.choice(['read', 'write'])}", block, 0, scope, lambda *i: i[: len(i) - at % 2][::-1]),
        (1, "pad_einsum", block, [rng.choice([1, 2, 4]) for _ in axes]),
        (1, "transform_block_layout", block, rng.choice(domains)),
        (1, "decompose_padding", block, loop),
        (1, "merge", loop, beside[at] if at < len(beside) else loop),
        (1.5, "blockize", loop, rng.random() < 0.5),
        (0.5, "annotate", loop, "pragma_auto_unroll_max_step", 16),
        (1, "annotate", loop, "software_pipeline_stage", [0, rng.choice([1, 2])]),
        (4, "split", loop, factors),
        (2, "fuse", *loops[at : at + rng.choice([2, 2, 3])]),
        (3, "reorder", *rng.sample(loops, min(len(loops), rng.choice([2, 3, 5])))),
        (5, "compute_at", block, loop_of(sch.get_consumers(block)), rng.random() < 0.3, rng.choice([-1, -1, -2])),
        (5, "reverse_compute_at", block, loop_of(sch.get_producers(block)), rng.random() < 0.3, rng.choice([-1, -2])),
        (1, "compute_inline", block),
        (1, "reverse_compute_inline", block),
        (2, "cache_read", block, rng.randrange(2), scope),
        (2, "cache_write", block, 0, scope),
        (0.5, "cache_inplace", block, 0, scope),
        (2, "rfactor", loops[max(at, rng.randrange(len(loops)))], rng.choice([0, -1])),
        (2, "decompose_reduction", block, loop),
        (1, "set_scope", block, 0, scope),
        (0.5, "storage_align", block, 0, 0, 4, 1),
        (1, rng.choice(["unroll", "vectorize"]), loop),
        (5, "bind", loop, rng.choice(AXES)) if is_gpu else (2, "parallel", loop),
    ]
    if any(region.buffer not in sch.mod["main"].buffers for region in sch.get(block).writes[:1]):
        choices.append((1, "transform_layout", block, ("write", 0), rng.choice(layouts), rng.choice([None, 0])))
    return rng.choices(choices, [choice[0] for choice in choices])[0][1:]


def check(seed):
    """Schedule a program at random and run it. Gives the names of the steps that were accepted."""
    rng = random.Random(seed)
    sizes = {name: rng.choice([size, size, size, 0, 1]) for name, size in SIZES.items()}
    func, is_gpu = program(rng), rng.random() < 0.5
    sch, taken = tir.Schedule(func, seed=seed, debug_mask="all"), []
    for _ in range(rng.randrange(6, 24)):
        name, *args = step(rng, sch, is_gpu)
        before = sch.mod["main"]
        try:
            getattr(sch, name)(*args)
            taken.append((name, *args))
        except tir.ScheduleError:
            assert sch.mod["main"] is before
    if seed % 4 == 0:
        sch.trace.simplified().apply_to_schedule(replayed := tir.Schedule(func))
        tir.assert_structural_equal(replayed.mod, sch.mod)
    if is_gpu:
        _make_kernels(sch)
    expected = arguments(func, sizes)
    tir.interpret(func, *expected)
    try:
        actual = arguments(func, sizes)
        try:
            _runner(rng, sch.mod["main"])(*actual)
        except MemoryFault as fault:
            # A tile is a box, so it may take in elements that nothing has written, and that nothing goes on to use.
            if "before anything has written it" not in fault.message:
                raise
            if not any(name in ("cache_read", "cache_inplace", "compute_at") for name, *_ in taken):
                raise
            actual = arguments(func, sizes)
            tir.build(_serial(sch.mod["main"]), "llvm")(*actual)
            taken.append(("unchecked",))
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)
    except Exception as error:
        error.add_note("\n".join([f"seed {seed}", *map(str, taken), sch.mod.script()]))
        raise
    return [name for name, *_ in taken]


def _make_kernels(sch):
    """Give a block of threads to each nest that has none."""
    for block in sch.get_child_blocks("root"):
        loops = sch.get_loops(block)
        if not any(sch.get(loop).axis for loop in loops):
            with contextlib.suppress(tir.ScheduleError):
                sch.bind(sch.add_unit_loop(loops[0] if loops else block), "blockIdx.z")


def _serial(func):
    serial = rewrite(func, {For: lambda loop: loop.replace(kind=ForKind.SERIAL, axis=None)})
    return serial.without_attr(UNFINISHED)


def _runner(rng, func):
    if any(loop.axis for loop in walk(func, For)):
        try:
            with warnings.catch_warnings(action="ignore", category=tir.PerformanceWarning):
                return tir.build(func, "cuda-sim")
        except tir.TirError:
            # Not every binding makes a kernel. Run one after the other, the steps must still give the results.
            func = _serial(func)
    elif rng.random() < 0.3:
        return tir.build(func, "llvm")
    return lambda *args: tir.interpret(func, *args)


if __name__ == "__main__":
    for number in range(*map(int, sys.argv[1:])):
        try:
            check(number)
        except Exception as failure:
            print(number, type(failure).__name__, " ".join(str(failure).split())[:160], flush=True)
