"""Plain programs to schedule, and a check that a schedule has kept their results."""

import textwrap

import numpy as np
import pytest

import tir
from tests.support import parse
from tir.ir import Allocate, walk

# By the program's text, since the cases of a test for each target ask the same.
_results, _scratch_sizes = {}, {}


def function(params, body, scratch=()):
    """A function of float32 buffers, given as `{name: "shape"}`. The sizes may be n, m and r."""
    lines = ["@T.prim_func", f"def main({', '.join(f'{name.lower()}: T.handle' for name in params)}):"]
    lines.append('    T.func_attr({"tir.is_scheduled": True})')
    lines += [f"    {size} = T.int32()" for size in "nmr" if any(size in shape for shape in params.values())]
    lines += [f'    {name} = T.match_buffer({name.lower()}, ({shape},), "float32")' for name, shape in params.items()]
    lines += [f'    {name} = T.alloc_buffer(({shape},), "float32")' for name, shape in dict(scratch).items()]
    return parse("\n".join(lines + ["    " + line for line in "\n".join(body).splitlines()]))


def stage(name, update, init=None, **extents):
    """A block in loops of its own. It has an axis `vi` for a loop `i`, and reduces over those that begin with k."""
    loops, kinds = ", ".join(extents), "".join("R" if loop.startswith("k") else "S" for loop in extents)
    return f"""\
for {loops} in {"T.grid" if len(extents) > 1 else "range"}({", ".join(map(str, extents.values()))}):
    with T.block("{name}"):
        {", ".join("v" + loop for loop in extents)} = T.axis.remap("{kinds}", [{loops}])
        {f"with T.init(): {init}" if init else ""}
        {update}"""


def matmul(n, m, r, relu=False):
    stages = [stage("C", "C[vi, vj] += A[vi, vk] * B[vk, vj]", "C[vi, vj] = 0.0", i=n, j=m, k=r)]
    params = {"A": f"{n}, {r}", "B": f"{r}, {m}", "D" if relu else "C": f"{n}, {m}"}
    if relu:
        stages.append(stage("D", "D[vi, vj] = T.max(C[vi, vj], 0.0)", i=n, j=m))
    return function(params, stages, {"C": f"{n}, {m}"} if relu else {})


def gemv(n, r):
    stages = [
        stage("Y", "Y[vi] += A[vi, vk] * X[vk]", "Y[vi] = 0.0", i=n, k=r),
        stage("Z", "Z[vi] = Y[vi] + 1.0", i=n),
    ]
    return function({"A": f"{n}, {r}", "X": f"{r}", "Z": f"{n}"}, stages, {"Y": f"{n}"})


def softmax(n, m):
    stages = [
        stage("max", "Top[vi] = T.max(Top[vi], A[vi, vk])", "Top[vi] = -1e30", i=n, k=m),
        stage("exp", "E[vi, vj] = T.exp(A[vi, vj] - Top[vi])", i=n, j=m),
        stage("sum", "Sum[vi] += E[vi, vk]", "Sum[vi] = 0.0", i=n, k=m),
        stage("norm", "B[vi, vj] = E[vi, vj] / Sum[vi]", i=n, j=m),
    ]
    return function({"A": f"{n}, {m}", "B": f"{n}, {m}"}, stages, {"Top": f"{n}", "E": f"{n}, {m}", "Sum": f"{n}"})


def conv2d(n, m):
    inside = f"1 <= vy and vy < {n} + 1 and 1 <= vx and vx < {m} + 1"
    pad = f"P[vc, vy, vx] = T.if_then_else({inside}, A[vc, vy - 1, vx - 1], 0.0)"
    update = "B[vo, vy, vx] += P[vkc, vy + vky, vx + vkx] * W[vo, vkc, vky, vkx]"
    stages = [
        stage("pad", pad, c=2, y=f"{n} + 2", x=f"{m} + 2"),
        stage("conv", update, "B[vo, vy, vx] = 0.0", o=3, y=n, x=m, kc=2, ky=3, kx=3),
    ]
    return function(
        {"A": f"2, {n}, {m}", "W": "3, 2, 3, 3", "B": f"3, {n}, {m}"}, stages, {"P": f"2, {n} + 2, {m} + 2"}
    )


def chain(n, m):
    stages = [
        stage("B", "B[vi, vj] = A[vi, vj] * 2.0", i=n, j=m),
        stage("C", "C[vj, vi] = B[vi, vj] + 1.0", i=n, j=m),
        stage("D", "D[vi, vj] = C[vj, vi] - A[vi, vj]", i=n, j=m),
    ]
    return function({"A": f"{n}, {m}", "D": f"{n}, {m}"}, stages, {"B": f"{n}, {m}", "C": f"{m}, {n}"})


def tiled():
    """Blocks that hold others: a GEMM over tiles of 2x3x2, and two stages on each pair of its rows."""
    product = """\
for io, jo, ko in T.grid(2, 2, 3):
    with T.block("tile"):
        vio, vjo, vko = T.axis.remap("SSR", [io, jo, ko])
        with T.init():
{}
{}"""
    element = "C[vio * 2 + vi, vjo * 3 + vj]"
    zero = stage("zero", f"{element} = 0.0", i=2, j=3)
    update = stage("C", f"{element} += P[vio * 2 + vi, vko * 2 + vk] * B[vko * 2 + vk, vjo * 3 + vj]", i=2, j=3, k=2)
    rows = [
        stage("D", "D[vr * 2 + vi, vj] = C[vr * 2 + vi, vj] * 2.0", i=2, j=6),
        stage("E", "E[vr * 2 + vi, vj] = D[vr * 2 + vi, vj] - D[vr * 2, 5 - vj]", i=2, j=6),
    ]
    stages = [
        stage("P", "P[vi, vj] = A[vi, vj] + 1.0", i=4, j=6),
        product.format(textwrap.indent(zero, " " * 12), textwrap.indent(update, " " * 8)),
        stage("rows", textwrap.indent("\n".join(rows), " " * 8).lstrip(), r=2),
    ]
    return function({"A": "4, 6", "B": "6, 6", "E": "4, 6"}, stages, dict.fromkeys("PCD", "4, 6"))


def arguments(func, sizes):
    """Small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    shapes = [
        [sizes[size.name] if hasattr(size, "name") else size.value for size in each.shape] for each in func.buffers
    ]
    return [rng.integers(-4, 5, shape).astype("float32") for shape in shapes]


def results_of(func, sizes):
    """The arguments after the interpreter has run `func`, which is slow, and which many schedules start from."""
    key = func.script(), str(sizes)
    if key not in _results:
        tir.interpret(func, *(arrays := arguments(func, sizes)))
        _results[key] = arrays
    return _results[key]


def assert_keeps_results(run, func, sch, *sizes):
    module = run.build(sch.mod)
    for given in sizes or [{}]:
        module(*(actual := arguments(func, given)))
        for a, b in zip(actual, results_of(func, given), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def assert_refused(sch, match, step, *args, **options):
    before = sch.mod.script()
    with pytest.raises(tir.ScheduleError, match=match) as caught:
        step(*args, **options)
    assert sch.mod.script() == before
    return caught.value


def scratch_sizes(sch, target):
    """The number of elements that is left of each scratch buffer, or None if that is not a constant."""
    key = sch.mod.script(), target
    if key not in _scratch_sizes:
        buffers = [each.buffer for func in tir.lower(sch.mod, target).values() for each in walk(func, Allocate)]
        _scratch_sizes[key] = {
            each.name: getattr(each.shape[0], "value", None) if each.shape else 1 for each in buffers
        }
    return _scratch_sizes[key]


def extents(sch, block):
    return [str(sch.get(loop).extent) for loop in sch.get_loops(block)]
