"""Python that runs while a script is parsed."""

import contextlib
import traceback

import numpy as np
import pytest

import tir
from tests.support import assert_round_trips, parse
from tir.script import I, T

WIDTH = 3


def test_a_function_sees_names_as_they_were_when_it_was_decorated(cpu):
    funcs = []
    for step in (1, 10):

        @T.prim_func
        def add(A: T.Buffer((WIDTH,), "int32")):
            for i in range(WIDTH):
                A[i] += step

        funcs.append(add)
    result = np.zeros(WIDTH, "int32")
    for func in funcs:
        cpu(func, result)
    assert result.tolist() == [11] * WIDTH


def test_helpers_build_expressions_and_declare_buffers(cpu):
    def declare(handle, length, is_paired):
        return T.match_buffer(handle, (2, length) if is_paired else (length,), "float32")

    def horner(x, coefficients):
        shared = T.Var("shared", x.dtype)
        total = T.const(0, x.dtype)
        for coefficient in coefficients:
            total = total * shared + coefficient
        return T.Let(shared, x, total)

    options = {"coefficients": np.array([2, -1, 3], "float32"), "name": "poly"}

    @T.prim_func
    def main(a: T.handle, b: T.handle):
        n = T.int32(is_size_var=True)
        A, B = declare(a, n, True), declare(b, n, False)
        for i in range(n):
            with T.block(f"{options['name']}_{len(A.shape)}"):
                B[i] = sum(horner(A[row, i], options["coefficients"]) for row in range(2))

    values, result = np.arange(8, dtype="float32").reshape(2, 4), np.zeros(4, "float32")
    cpu(main, values, result)
    np.testing.assert_array_equal(result, np.polyval([2, -1, 3], values).sum(0))
    assert 'T.block("poly_2")' in main.script()


def test_a_helper_opens_loops_and_branches_with_with(cpu):
    def clear_negatives(buffer):
        with T.grid(*buffer.shape) as indices, T.If(buffer[indices] < 0), T.Then():
            T.buffer_store(buffer, 0, indices)

    @T.prim_func
    def main(A: T.Buffer((2, 2), "int32")):
        clear_negatives(A)
        A[0, 0] += 1

    values = np.array([[-5, 2], [3, -4]], "int32")
    cpu(main, values)
    assert values.tolist() == [[1, 2], [3, 0]]


def test_meta_var_pastes_where_a_plain_name_keeps_a_value(cpu):
    @T.prim_func
    def main(A: T.Buffer((3,), "int32")):
        pasted, size = T.meta_var((A[0], 5))
        kept = A[0]
        Scratch = T.alloc_buffer((size,), "int32")
        A[0] = Scratch.shape[0]
        A[1], A[2] = pasted, kept

    values = np.array([1, 0, 0], "int32")
    cpu(main, values)
    assert values.tolist() == [5, 5, 1]


def test_a_macro_takes_any_arguments_may_recurse_and_gives_a_value(cpu):
    @T.macro
    def fill(buffer, *values, start=0):
        if values:
            buffer[start] = values[0]
            fill(buffer, *values[1:], start=start + 1)

    @T.macro
    def total(buffer):
        result = 0
        for i in range(buffer.shape[0]):
            result += buffer[i]
        return result

    @T.prim_func
    def main(A: T.Buffer((3,), "int32"), n: T.int32) -> T.int32:
        result = 100
        fill(A, n, n * 2, 7)
        return total(A) + result

    assert cpu(main, np.zeros(3, "int32"), 2) == 113


WITH_A_MACRO = """
@T.macro
def bump(B):
    B[1] += 10
    return B[1]

@T.prim_func
def main(A: T.Buffer((2,), "int32"), n: T.int32):
    {}
"""


@pytest.mark.parametrize(
    ("value", "if_taken", "otherwise"),
    [
        ("bump(A) if n > 0 else -1", 12, -1),
        ("T.if_then_else(n <= 0, A[1], bump(A))", 12, 2),
        ("n > 0 and A[1] < 5 and bump(A) > 5", 1, 0),
        ("n <= 0 or bump(A) < 5", 0, 1),
        ("0 < n < bump(A)", 1, 0),
    ],
)
def test_the_statements_of_a_macro_are_skipped_with_its_operand(cpu, value, if_taken, otherwise):
    run = cpu.build(parse(WITH_A_MACRO.format(f"A[0] = {value}")))
    for n, expected in ((1, [if_taken, 12]), (0, [otherwise, 2])):
        values = np.array([1, 2], "int32")
        run(values, n)
        assert values.tolist() == expected


@pytest.mark.parametrize("line", ["A[0] = bump(A) + bump(A)", "A[1] += bump(A)", "A[0] = T.max(A[1], 2 * bump(A))"])
def test_a_macro_cannot_change_an_operand_to_its_left(line):
    with pytest.raises(tir.TirError, match=r"the statements of `bump` would run before `A\[1\]` is evaluated"):
        parse(WITH_A_MACRO.format(line))


@pytest.mark.parametrize(("hygienic", "expected"), [(True, WIDTH), (False, 8)])
def test_a_macro_sees_its_caller_only_if_it_is_not_hygienic(cpu, hygienic, expected):
    @T.macro(hygienic=hygienic)
    def store(buffer):
        buffer[0] = WIDTH

    @T.prim_func
    def main(A: T.Buffer((1,), "int32")):
        WIDTH = 8
        store(A)

    result = np.zeros(1, "int32")
    cpu(main, result)
    assert result[0] == expected


def test_a_module_takes_names_from_around_it_and_functions_from_elsewhere(cpu):
    @T.prim_func(private=True)
    def twice(x: T.int32) -> T.int32:
        return x * 2

    def make(offset):
        @I.ir_module
        class Module:
            double = twice

            @T.prim_func
            def main(n: T.int32) -> T.int32:
                return Module.double(n) + Module.later(n)

            @T.prim_func(private=True)
            def later(x: T.int32) -> T.int32:
                return x + offset

        return Module

    assert cpu(make(100), 3) == 109


@pytest.mark.parametrize("name", ["T", "I", "Module", "range", "float", "__hidden", "_Module", "_call", "__main__"])
def test_a_function_of_a_module_can_have_any_name(name):
    callee = parse("@T.prim_func\ndef callee(x: T.int32) -> T.int32:\n    return x + 1")
    main = parse(f"""
        @T.prim_func
        def main(A: T.Buffer((4,), "int32")):
            T.func_attr({{"limit": float("inf")}})
            for i in range(4):
                A[i] = T.call_function("int32", "{name}", i)
    """)
    assert_round_trips(tir.IRModule({name: callee, "main": main}, {"version": 1}))


@pytest.mark.parametrize(
    "helper",
    [
        lambda i, j: 1 if i == j else 0,
        lambda i, j: 1 if i != j else 0,
        lambda i, j: 1 if i in [j] else 0,
        lambda i, j: 1 if i < j else 0,
        lambda i, j: max(i, j),
    ],
)
def test_a_helper_cannot_branch_on_what_is_known_only_at_run_time(helper):
    with pytest.raises(tir.TirError, match=r"known only at run time(.|\n)*T.if_then_else"):
        parse("@T.prim_func\ndef main(i: T.int32, j: T.int32):\n    return helper(i, j)", helper=helper)


def test_a_helper_that_fails_keeps_its_own_frames_and_none_of_the_compiler():
    def helper(x):
        return {}["missing"]

    with pytest.raises(tir.TirError, match=r"KeyError: 'missing'\n.*\| T.evaluate\(helper\(n\)\)") as caught:

        @T.prim_func
        def main(n: T.int32):
            T.evaluate(helper(n))

    assert [frame.name for frame in traceback.extract_tb(caught.value.__cause__.__traceback__)] == ["helper"]


def nested(depth, wrap):
    def build(x):
        for _ in range(depth):
            x = wrap(x)
        return x

    return build


DEEP = {
    "calls": nested(700, lambda x: T.max(x, 3)),
    "brackets": nested(700, lambda x: 1 - x),
    "a sum": nested(5000, lambda x: x + 1),
    "lets": lambda x: chain_of_lets(x, 300),
}


def chain_of_lets(first, count):
    variables = [T.Var("step") for _ in range(count)]
    result = variables[-1] + variables[0]
    for var, value in reversed(list(zip(variables, [first, *variables], strict=False))):
        result = tir.ir.Let(var, value + 1, result)
    return result


@pytest.mark.parametrize("kind", DEEP)
def test_an_expression_deeper_than_python_can_read_round_trips(kind):
    text = """
        @T.prim_func
        def main(A: T.Buffer((1,), "int32"), _part1: T.int32):
            if _part1 < 0:
                A[0] = 0
            elif deep(_part1) > 0:
                A[0] = deep(A[0])
    """
    assert_round_trips(parse(text, deep=DEEP[kind]))


def test_a_helper_may_make_the_sides_of_its_branches_before_it_enters_them():
    def rank(A, limits):
        sides = [(T.If(A[0] > limit), T.Then(), T.Else()) for limit in limits]
        with contextlib.ExitStack() as chain:
            for place, (branch, then, otherwise) in enumerate(sides):
                chain.enter_context(branch)
                with then:
                    T.buffer_store(A, place, [1])
                chain.enter_context(otherwise)

    @T.prim_func
    def main(A: T.Buffer((2,), "int32")):
        rank(A, [30, 20, 10])

    tir.interpret(main, a := np.array([25, -1], "int32"))
    assert a[1] == 1


def test_an_index_map_of_script_serves_a_schedule():
    @T.prim_func
    def main(A: T.Buffer((2, 3), "int32")):
        for i, j in T.grid(2, 3):
            with T.block("number"):
                row, column = T.axis.remap("SS", [i, j])
                A[row, column] = row * 3 + column

    sch = tir.Schedule(main)
    sch.transform_layout("number", ("write", 0), T.index_map(lambda row, column: (column, row)))
    tir.interpret(sch.mod, a := np.zeros((3, 2), "int32"))
    assert a.tolist() == [[0, 3], [1, 4], [2, 5]]
