import pytest

import tir
from tests.transforms.before_after import apply, assert_keeps, assert_rewrites
from tir.ir import For, walk
from tir.transforms import NarrowDataType

WIDE = "for i in range(T.int64(8)):\n    B[i * 2] = A[i]"


def test_loops_and_indices_that_fit_become_int32():
    assert_rewrites(NarrowDataType(32), WIDE, "for i in range(8):\n    B[i * 2] = A[i]")


def test_threads_and_lets_that_fit_become_int32():
    text = 't = T.launch_thread("threadIdx.x", {})\nk = t * 4 + 1\nB[k] = A[t]'
    assert_rewrites(NarrowDataType(), text.format("T.int64(8)"), text.format("8"))


def test_a_part_that_may_not_fit_stays_wide_though_the_whole_fits():
    before = "for i in range(T.int64(8)):\n    B[i * 2000000000 // 2000000000] = 1"
    after = 'for i in range(8):\n    B[T.Cast("int64", i) * 2000000000 // 2000000000] = 1'
    assert_rewrites(NarrowDataType(), before, after)


@pytest.mark.parametrize(
    ("loop", "term", "expected"),
    [
        ("4, annotations={'pragma_unroll': True}", "T.int64(k) + T.int64(i) * 8", "T.int64(k) + T.int64(i * 8)"),
        ("4", "T.int64(k) + T.int64(i) * 8", "T.int64(k + i * 8)"),
        ("4, annotations={'pragma_unroll': True}", "T.int64(n + i)", "T.int64(n + i)"),  # This sum may wrap round.
    ],
)
def test_what_unrolling_makes_a_constant_is_added_to_a_wide_index_in_64_bits(loop, term, expected):
    text = "for k in range(8):\n    for i in T.serial({}):\n        B[T.int64(n) * 2 + ({})] = 1"
    assert_rewrites(NarrowDataType(), text.format(loop, term), text.format(loop, expected))


def test_a_loop_with_no_known_bound_stays_wide():
    assert_keeps(NarrowDataType(), 'for i in range(T.Cast("int64", n) + 1):\n    B[i] = 1')


def test_nothing_is_narrowed_for_64_bits():
    assert_keeps(NarrowDataType(64), WIDE)


def test_the_loops_around_a_block_are_narrowed():
    body = """
        for i in range(T.int64(8)):
            with T.block("copy"):
                v = T.axis.spatial(T.int64(8), i)
                T.where(i < 6)
                B[v] = A[v + 1]
    """
    (loop,) = walk(apply(NarrowDataType(), body)["main"], For)
    assert loop.var.dtype == "int32"


def test_a_width_that_is_no_number_of_bits_is_refused():
    with pytest.raises(tir.TirError, match="number of bits"):
        apply(NarrowDataType("int32"), WIDE)
