import textwrap

import numpy as np
import pytest

import tir
from tir.script import from_source

HEADER = '@T.prim_func\ndef main(A: T.Buffer((4,), "int32"), X: T.Buffer((4,), "float64"), n: T.int32):\n'


def program(body):
    return from_source(HEADER + textwrap.indent(body, "    "))


def arguments():
    return np.array([1, 2, 3, 4], "int32"), np.array([0.5, 1.5, 2.5, 3.5]), 3


AS_IN_PYTHON = {
    "a sum accumulates": "s = 0\nfor i in range(4):\n    s = s + A[i]\nA[0] = s",
    "a wide sum": "s = X[0]\nfor i in range(4):\n    s += X[i] / 3\nX[0] = s",
    "a branch assigns": "s = 1\nif n > 2:\n    s = 7\nelse:\n    s = 8\nA[0] = s",
    "a copy keeps its value": "s = A[0]\nt = s\ns += 5\nA[0] = 9\nA[1] = t\nA[2] = s",
    "names swap": "a, b = 0, 1\nfor i in range(9):\n    a, b = b, a + b\nA[0], A[1] = a, b",
    "elements swap": "A[0], A[1] = A[1], A[0]",
    "a chain reads once": "A[0] = A[1] = A[0] + 5",
    "a list holds values": "old = [A[k] for k in range(2)]\nA[0] = old[1]\nA[1] = old[0]",
    "a tuple holds values": "s = 1\npair = (s + 1, 2)\ns = 5\nA[0] = pair[0] + s",
    "a parameter is assigned": "while n > 0:\n    A[n] = n * n\n    n -= 1",
    "bounds are read once": "for i in range(n):\n    n = n - 1\n    A[0] += 1",
    "a step is read once": "for i in range(0, 12, n):\n    n += 1\n    A[0] += i",
    "a loop goes on unharmed": "for i in range(4):\n    i += 10\n    A[0] += i",
    "each step starts afresh": "for i in range(4):\n    s = i\n    s *= 2\n    A[i] = s",
    "an ended name is free": "for i in range(2):\n    s = A[i]\n    A[i] = -s\ns = X[1]\nX[0] = s",
    "membership": "for i in range(4):\n    A[i] = (i in (n, 1)) + 2 * (i not in range(1, 3)) + 4 * (2 in [i, n])",
    "sets and dicts": "A[0] = n in {1, 3}\nA[1] = n in {3: 1}\nA[2] = n not in frozenset([3])\nA[3] = 4 in {n, A[3]}",
    "tuples": "m = n\nA[0] = (n, 1) == (m, 1)\nA[1] = (n, m) in [(0, 0), (m, 3)]\nA[2] = (n, 1) != (m, 1)",
    "a dict holds values": "s = 1\nold = {'s': s, 'a': A[1]}\ns = 5\nA[1] = 9\nA[0] = old['s'] + old['a']",
    "any of one": "A[0] = any([n])\nA[1] = all([n, A[1]])",
    "any and all": "for i in range(4):\n    A[i] = any([i == n, i == 0]) + 2 * all(i != A[k] for k in range(2))",
    "chained choices": "for i in range(4):\n    A[i] = max(i, 2, -n) if 0 < i <= 2 else abs(-n)",
}


@pytest.mark.parametrize("name", AS_IN_PYTHON)
def test_a_body_means_what_it_does_in_python(cpu, name):
    expected, actual = arguments(), arguments()
    exec(AS_IN_PYTHON[name], dict(zip(("A", "X", "n"), expected, strict=True)))
    cpu(program(AS_IN_PYTHON[name]), *actual)
    np.testing.assert_array_equal(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-14)


def test_a_name_that_is_assigned_once_is_a_let():
    assert program("s = n * 2\nA[0] = s").script().endswith("    s: T.int32 = n * 2\n    A[0] = s")


def test_an_annotation_declares_anew(cpu):
    array, *others = arguments()
    cpu(program("s = 1\nfor i in range(2):\n    s: T.int32 = s + 10\n    A[i] = s\nA[2] = s"), array, *others)
    assert array.tolist() == [11, 11, 1, 4]


def test_a_buffer_keeps_the_layout_that_it_was_declared_with(cpu):
    array, *others = arguments()
    body = 'B = T.decl_buffer((2, n), "int32")\nB[1, 0] = 7\nB[0, 1] = 8\nn = 1\nA[0] = B[1, 0]'
    cpu(program(body), array, *others)
    assert array[0] == 7


@pytest.mark.parametrize(
    ("parameters", "declaration"),
    [
        ("a: T.handle", "n = T.int32()\nB = T.match_buffer(a, (n,))"),
        ("a: T.handle, n: T.int32", "B = T.match_buffer(a, (n,))"),
        ('B: T.Buffer(("n",))', "pass"),
        ("n: T.int32, B: T.Buffer((n,))", "pass"),
        ("n: T.int32", "B = T.alloc_buffer((n,))"),
        ("m: T.int32", "n = m - 1\nn += 1\nB = T.decl_buffer((n,))"),
    ],
)
def test_a_shape_stays_as_it_is_when_its_size_is_assigned_to(cpu, parameters, declaration):
    body = f"{declaration}\ntotal = 0\nwhile n > 1:\n    total += length(B) + B.shape[0] + n\n    n -= 1\nreturn total"
    text = f"@T.prim_func\ndef main({parameters}) -> T.int32:\n{textwrap.indent(body, '    ')}"
    func = from_source(text, {"length": lambda buffer: buffer.shape[0]})
    assert cpu(func, *(np.zeros(3, "float32") if param.dtype.is_handle else 3 for param in func.params)) == 17


def test_a_buffer_of_a_block_has_the_size_that_its_step_finds(cpu):
    array, *others = arguments()
    body = "for i in range(3):\n with T.block('b'):\n  B = T.alloc_buffer((n,))\n  n -= 1\n  A[i] = B.shape[0]"
    cpu(program(body), array, *others)
    assert array.tolist() == [3, 2, 1, 4]


def test_a_buffer_a_thread_and_an_axis_are_bound_anew(gpu):
    body = """\
t = 3
t = T.launch_thread("threadIdx.x", 4)
B = T.decl_buffer((1,), "int32", scope="local")
B[0] = 100
B = A
v = t
with T.block("double"):
    v = T.axis.spatial(4, 3 - v)
    B[v] = B[v] * 2"""
    array, *others = arguments()
    gpu(program(body), array, *others)
    assert array.tolist() == [2, 4, 6, 8]


def test_a_declared_thread_can_be_assigned(gpu):
    array, *others = arguments()
    gpu(program('t = T.env_thread("threadIdx.x")\nT.launch_thread(t, 2)\nt += 2\nA[t] = 0'), array, *others)
    assert array.tolist() == [1, 2, 0, 0]


def test_a_loop_cannot_assign_to_a_number_from_the_python_around_it():
    with pytest.raises(tir.TirError, match="`size` is captured from the enclosing Python"):
        from_source("size = 8\n" + HEADER + "    while size > n:\n        size //= 2")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = 0\ns = s + X[0]", r"would lose its fraction\n  <script>:4 (.*\n)+  hint: .*s = T.float64\(0\)"),
        ("s = 0.0\ns += X[0]", "`s` is float32, so this float64 value would lose some of its bits"),
        ("n = 0.5", "`n` is int32, so this float32 value would lose its fraction"),
        ("s: T.int32 = X[0]", "`s` is declared as int32, but its value is float64"),
        ("if n > 0:\n    s = 1\nA[0] = s", "`s` is out of scope here\n  <script>:5"),
        ("s = [0]\nfor i in range(4):\n    s = [s[0] + i]", "`s` cannot change at run time.*Python list\n  <script>:5"),
        ("if n > 3:\n    return 0\nreturn T.int64(n)", "an earlier `return` has the type int32"),
        (
            "with T.block('b'):\n    s = n\n    s += 2\n    T.where(s < 4)\n    A[0] = 0",
            "T.where and T.init cannot use it",
        ),
        ("s = None\nif n > 0:\n    s = 3", "`s` cannot change at run time"),
        ("s = T.meta_var(n + 1)\nif n > 0:\n    s = 1", "`s` is an alias of an expression"),
    ],
)
def test_an_assignment_that_would_lose_something_is_refused(body, message):
    with pytest.raises(tir.TirError, match=message):
        program(body)


def test_a_kernel_may_reuse_the_name_of_a_size_that_a_string_gave(gpu):
    func = from_source("""
@T.prim_func
def main(A: T.Buffer(("n", 2), "int32")):
    with T.launch_thread("threadIdx.x", n * 2) as t:
        n, side = t // 2, t % 2
        A[n, side] = n
    with T.launch_thread("threadIdx.x", 1) as t:
        n = t + 7
        A[0, 0] = n
""")
    gpu(func, a := np.zeros((3, 2), "int32"))
    assert a.tolist() == [[7, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize(
    "body, expected",
    [
        ("while n > 1:\n    n = n - 1\n    A[0] += 1", 3),
        ("for i in range(2):\n    A[0] += n\n    n = 1", 5),
        ("if A[0] == 0:\n    n = 9\nA[0] = n", 9),
    ],
)
def test_such_a_size_changes_where_the_program_can_tell(body, expected):
    func = from_source('@T.prim_func\ndef main(A: T.Buffer(("n",), "int32")):\n' + textwrap.indent(body, "    "))
    tir.interpret(func, a := np.zeros(4, "int32"))
    assert a[0] == expected
