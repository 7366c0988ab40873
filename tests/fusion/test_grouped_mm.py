"""`grouped_mm`, whose groups lie along any one axis."""

import numpy as np
import pytest

import tir
from tests.fusion.support import define, execute, run
from tests.tile.programs import integers, product

ENDS = np.array([5, 5, 21], "int32")


def test_groups_of_columns_from_views_that_are_not_compact():
    a, b = integers(3, 7, 20)[..., ::2], integers(21, 10).T
    (result,) = run(lambda ops, *args: [ops.grouped_mm(*args)], a, b, ENDS)
    np.testing.assert_array_equal(result, np.hstack([product(a[0], b[:, :5]), product(a[2], b[:, 5:])]))


@pytest.mark.parametrize("target", ["cuda-sim", "cuda"])
def test_operands_at_odd_addresses(target):
    flat, b = integers(21 * 8 + 1), integers(21 * 16 + 1)[1:].reshape(21, 16)

    def fusion(ops, flat, b, ends):
        return [ops.grouped_mm(ops.permute(ops.reshape(ops.slice(flat, [1], [169]), [21, 8]), [1, 0]), b, ends)]

    (result,), a = run(fusion, flat, b, ENDS, target=target), flat[1:].reshape(21, 8)
    np.testing.assert_array_equal(result, [product(a[at].T, b[at]) for at in (slice(5), slice(0), slice(5, 21))])


def test_an_empty_sum_is_zero():
    (result,) = run(lambda ops, *args: [ops.grouped_mm(*args)], integers(4, 0), integers(0, 6), ENDS)
    np.testing.assert_array_equal(result, np.zeros((3, 4, 6)))


@pytest.mark.parametrize(
    ("b", "ends", "message"),
    [((2, 8, 8), ENDS, "size"), ((3, 9, 8), ENDS, "size"), ((3, 8, 8), ENDS.astype("int64"), "must be Int32")],
)
def test_operands_that_do_not_fit(b, ends, message):
    with pytest.raises(tir.TirError, match=message):
        run(lambda ops, *args: [ops.grouped_mm(*args)], integers(21, 8), integers(*b), ends)


@pytest.mark.parametrize(("target", "b"), [("cuda-sim", (3, 8, 8)), ("llvm", (8, 8))], ids=["m", "k"])
def test_bad_offsets_are_reported_at_the_line_of_the_op(target, b):
    a, b = integers(8, 8), integers(*b)
    fd = define(lambda ops, *args: [ops.grouped_mm(*args)], a, b, ENDS)
    for ends in ([-1, 4, 8], [4, 3, 8], [2, 4, 9]):
        with pytest.raises(tir.TirError, match=r"(?s)grouped_mm: .*the offsets.*ops\.grouped_mm"):
            execute(fd, [a, b, np.array(ends, "int32")], target)
