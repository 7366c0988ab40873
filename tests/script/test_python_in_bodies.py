"""The ordinary Python that a body may hold."""

import numpy as np
import pytest

import tir
from tests.support import assert_round_trips
from tir.script import T


def result_of(func):
    assert_round_trips(func)
    tir.interpret(func, out := np.zeros(4, "int32"))
    return out.tolist()


def test_a_loop_over_python_values_is_pasted_and_may_break_and_continue():
    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        import itertools

        seen = {}
        for at, (a, b) in enumerate(zip([1, 2, 3, 4], itertools.count(10))):
            if a == 2:
                continue
            if a == 4:
                break
            seen[a] = Out[at] = a * b
        else:
            Out[0] = -1
        Out[3] = sum(seen.values())

    assert result_of(main) == [10, 0, 36, 46]


def test_a_nested_def_is_a_macro_with_python_s_scoping():
    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        total = 0
        own = 5

        def add(x, twice=False):
            nonlocal total
            own = x * 2
            if twice:
                return add(own)
            total += x
            return own

        for i in range(3):
            Out[i] = add(i, twice=True)
        Out[3] = total * 10 + own

    assert result_of(main) == [0, 4, 8, 65]


def test_a_macro_may_call_a_later_one_and_assign_to_a_variable_that_it_is_passed():
    @T.macro
    def twice(count):
        bump(count)
        bump(count)

    @T.macro
    def bump(count):
        count += 1

    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        count, other = T.alloc_var("int32"), T.alloc_var("int32", 7)
        for i in range(2):
            twice(count)
        count, other = other, count
        Out[0], Out[1] = count, other[0]

    assert result_of(main) == [7, 4, 0, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("for k in [1, 2]:\n        if A[0] > k: break", "cannot be left at run time"),
        ("def f():\n        if A[0] > 0: return 1\n    f()", "cannot return from a loop or a branch"),
        ("seen = [0]\n    for i in range(4): seen[0] += 1", "a Python list, which cannot change at run time"),
        ("if A[0] > 0: raise ValueError('no')", "write `assert"),
        ("raise ValueError('no')", "ValueError: no\n  <script>:3"),
    ],
)
def test_what_python_cannot_decide_is_refused(body, message):
    with pytest.raises(tir.TirError, match=message):
        tir.script.from_source(f"@T.prim_func\ndef main(A: T.Buffer((4,), 'int32')):\n    {body}")


def test_a_list_or_a_dict_keeps_the_value_that_an_element_had_when_it_was_put_there():
    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        Out[0] = 1
        items, named = [], {}
        items.append(Out[0])
        items.extend([Out[0] + 1])
        named.update(old=Out[0] + 2)
        Out[0] = 7
        Out[1], Out[2], Out[3] = items[0], items[1], named["old"]

    assert result_of(main) == [7, 1, 2, 3]


def test_a_dict_comprehension_is_script_as_a_list_comprehension_is():
    @T.prim_func
    def main(Out: T.Buffer((4,), "int32")):
        base = T.alloc_var("int32", 3)
        values = {k: base + k if Out[k] == 0 else -1 for k in range(2)}
        Out[0], Out[1] = values[0], values[1]

    assert result_of(main) == [3, 4, 0, 0]
