"""A parallel loop goes to the thread pool only if its iterations are independent, or only its author can know."""

import pytest

import tir
from tests.support import parse
from tir.ir import For, ForKind, walk

SERIAL = {
    "flow": "A[i + 1] = A[i] + 1",
    "anti": "A[i] = A[i + 1]",
    "output": "A[i // 2] = i",
    "symbolic distance": "A[i] = A[i + k]",
    "mirrored": "A[i] = A[n - 1 - i]",
    "overlapping windows": "for j in range(5):\n    A[i * 4 + j] += 1",
    "running total": "A[0] += i",
    "histogram": "A[Keys[i]] += 1",
    "named key": "key = Keys[i]\nA[key] += 1",
    "pointer chasing": "A[i] = A[Keys[i]]",
    "through a view": "V[i] = A[i + 1]",
    "the same range from the data": "for j in range(Keys[0], Keys[1]):\n    A[j] += i",
    "one place from the data": "A[Keys[0]] = i",
    "mutable index": "j = i\nj //= 2\nA[j] = i",
    "histogram of rows": "for j in range(4):\n    A[Keys[i * 4 + j]] += 1",
    "chunks that fold back": "for j in range(i % 2 * k, (i + 1) % 2 * k):\n    A[j] += 1",
    "early end": "if A[i] > 0:\n    return\nA[i] = 1",
}
PARALLEL = {
    "own element": "A[i] += Keys[i]",
    "flat rows": "for j in range(k):\n    A[i * k + j] += 1",
    "ragged chunks": "for j in range(i * k, T.min(i * k + k, n)):\n    A[j] += 1",
    "odd from even": "A[i * 2 + 1] = A[i * 2] + A[i * 2 + 2]",
    "two halves": "A[i] = A[i + count]",
    "strided argument": "for j in range(4):\n    S[i, j] += 1",
    "own scratch": 'Own = T.decl_buffer((1,), "int32")\nOwn[0] = A[i]\nA[i] = Own[0]',
    "atomics": "T.atomic_add(A[Keys[i]], 1)",
    "even chunks": "for j in range(i * n // count, (i + 1) * n // count):\n    A[j] += 1",
    "segments from an offset": "for j in range(Keys[i + 1] - Keys[i]):\n    A[Keys[i] + j] *= 2",
    "a cursor from the data": "at = Keys[i]\nA[at] = 1\nat += 1\nA[at] = 2",
    "many updates": "".join(f"S[i, {at % 4}] += A[{at}]\n" for at in range(40)),
    "scatter": "A[Keys[i]] = i",
    "segments": "for j in range(Keys[i], Keys[i + 1]):\n    A[j] *= 2",
}


def is_parallel(body, target="llvm"):
    text = """
@T.prim_func
def main(a: T.handle, s: T.handle, Keys: T.Buffer((100,), "int32"), count: T.int32, k: T.int32):
    n, down, across = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (n,), "int32")
    S = T.match_buffer(s, (n, 4), "int32", strides=(down, across))
    V = T.decl_buffer((n,), "int32", data=A.data)
    for i in T.parallel(count):
"""
    lowered = tir.lower(parse(text + "".join(f"        {line}\n" for line in body.splitlines())), target)
    return any(loop.kind is ForKind.PARALLEL for loop in walk(lowered["main"], For))


@pytest.mark.parametrize("case", SERIAL)
def test_a_loop_with_a_dependence_runs_serially(case):
    assert not is_parallel(SERIAL[case])


@pytest.mark.parametrize("case", PARALLEL)
def test_an_independent_loop_stays_parallel(case):
    assert is_parallel(PARALLEL[case])


def test_without_checks_a_loop_is_taken_at_its_word():
    assert is_parallel(SERIAL["histogram"], "llvm -checks=0")


@pytest.mark.parametrize("index, stays_parallel", [("j", False), ("row * 4 + j", True)])
def test_a_callee_that_is_not_inlined_must_write_where_its_iteration_says(index, stays_parallel):
    module = parse(f"""
@I.ir_module
class Module:
    @T.prim_func
    def bump(V: T.Buffer((64,), "int32"), row: T.int32):
        for j in range(4):
            V[{index}] += row

    @T.prim_func
    def main(A: T.Buffer((64,), "int32")):
        for i in T.parallel(16):
            Module.bump(A.data, i)
""")
    assert ("T.parallel" in tir.lower(module, "llvm").script()) == stays_parallel
    assert "T.parallel" in tir.lower(module, "llvm -checks=0").script()
