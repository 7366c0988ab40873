"""What the analyser must be able to prove, and what wrapping forbids it to."""

import pytest

import tir
from tests.support import parse
from tir.arith import Analyzer, simplify
from tir.ir import Evaluate, For, If, walk


def in_context(*exprs, given="m != 77"):
    """An analyser that knows the ranges of i, j and k and the condition `given`, and then the expressions."""
    statements = "; ".join(f"T.evaluate({expr})" for expr in exprs)
    func = parse(f"""
        @T.prim_func
        def main(n: T.int32, m: T.int32):
            for i, j, k in T.grid(8, 4, n):
                if {given}:
                    {statements}
    """)
    analyzer = Analyzer()
    for loop in walk(func, For):
        analyzer.enter(loop)
    analyzer.assume(next(walk(func, If)).condition)
    return analyzer, *(stmt.value for stmt in walk(func, Evaluate))


@pytest.mark.parametrize(
    "text, bounds",
    [
        ("i * 4 + j", (0, 31)),
        ("j - i", (-7, 3)),
        ("(i - 5) // 2", (-3, 1)),
        ("T.truncdiv(i - 5, 2)", (-2, 1)),
        ("m % 5", (0, 4)),
        ("T.truncmod(m, 5)", (-4, 4)),
        ("T.min(k, 9)", (0, 9)),
        ("2 << j", (2, 16)),
        ("m & 12", (0, 12)),
        ('T.Cast("int8", i * 20)', (-128, 127)),
        ("k * 2", (-(2**31), 2**31 - 1)),
    ],
)
def test_bounds_are_tight_unless_the_value_may_wrap(text, bounds):
    analyzer, expr = in_context(text)
    assert analyzer.bounds(expr) == bounds


@pytest.mark.parametrize(
    "text, factor",
    [("i * 12 + j * 18", 6), ("m * 12", 4), ('T.Cast("int64", m) * 12', 12), ("i * 24 // 4", 6), ("m << 3", 8)],
)
def test_only_powers_of_two_divide_what_may_wrap(text, factor):
    analyzer, expr = in_context(text)
    assert analyzer.factor(expr) == factor


@pytest.mark.parametrize(
    "given, claim, truth",
    [
        ("m != 77", "k + 1 <= n", True),
        ("m != 77", "n > 0", True),
        ("m != 77", "k // 4 * 4 <= k", True),
        ("m != 77", "i * 2 == j * 2 + 1", False),
        ("m != 77", "m + 1 > m", None),
        ("m < n", "m + 1 > m", True),
        ("n < m", "k < m", True),
        ("i * 4 + 3 < m", "i * 4 + j < m", True),
        ("i * 4 < m", "i * 4 + j < m", None),
        ("not (m < 0 or m > 9)", "m * m <= 81", True),
    ],
)
def test_conditions_follow_from_ranges_and_guards(given, claim, truth):
    analyzer, condition = in_context(claim, given=given)
    assert analyzer.truth(condition) is truth


@pytest.mark.parametrize("is_asked_first", [False, True])
def test_no_answer_outlives_the_facts_that_it_rests_on(is_asked_first):
    """Facts wait for a question, and answers are kept across the facts that cannot change them."""
    analyzer, i, x = Analyzer(), tir.ir.Var("i"), tir.ir.Var("x")
    claim, anything = x // 2 < 4, (-(2**31), 2**31 - 1)
    if is_asked_first:
        assert analyzer.truth(claim) is None
    for stop, truth in [(8, True), (9, None), (2, True)]:
        with analyzer.scope():
            analyzer.bind_range(i, tir.ir.ops.as_expr(0), tir.ir.ops.as_expr(stop))
            with analyzer.assuming(i > 0):
                pass
            with analyzer.scope():
                analyzer.bind(x, i)
                assert (analyzer.bounds(x + 1), analyzer.truth(claim)) == ((1, stop), truth)
            assert (analyzer.bounds(i), analyzer.bounds(x + 1)) == ((0, stop - 1), anything)
        assert (analyzer.bounds(i), analyzer.truth(claim)) == (anything, None)


def test_a_fact_ends_with_its_scope():
    analyzer, fact, claim = in_context("m < 3", "m < 5")
    with analyzer.assuming(fact):
        assert analyzer.can_prove(claim)
    assert analyzer.truth(claim) is None


@pytest.mark.parametrize(
    "before, after",
    [
        ("(i * 4 + j) // 4", "i"),
        ("(i * 4 + j) % 4", "j"),
        ("(i * 4 + j) // 8", "i // 2"),
        ("(i * 4 + j) % 8", "i % 2 * 4 + j"),
        ("m // 6 * 6 + m % 6", "m"),
        ("m // 16 * 16 + m % 16 // 4 * 4 + m % 4", "m"),
        ("m // 2 // 3", "m // 6"),
        ("m % 12 % 4", "m % 4"),
        ("k // n", "0"),
        ("k % n", "k"),
        ("m + i - m", "i"),
        ("T.truncdiv(i, 2)", "i // 2"),
        ("(m * 4 + j) % 4", "j"),
        ("(m * 4 + j) // 4", "(m * 4 + j) // 4"),
        ("(m * 6 + j) % 6", "(m * 6 + j) % 6"),
        ("T.truncdiv(m, 2)", "T.truncdiv(m, 2)"),
    ],
)
def test_divisions_are_simplified_where_no_wrapping_can_change_them(before, after):
    analyzer, expr, expected = in_context(before, after)
    tir.assert_structural_equal(simplify(expr, analyzer), expected)
