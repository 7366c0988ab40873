import pytest

from tests.transforms.before_after import assert_keeps, assert_rewrites
from tir.transforms import CommonSubexprElimTIR


@pytest.mark.parametrize(
    "before, after",
    [
        ("B[0] = 1\nB[n * 2 + 1] = A[n * 2 + 1]", "B[0] = 1\nk = n * 2 + 1\nB[k] = A[k]"),
        ("B[n * 2 + 1] = A[n * 2 + 1] + n * 2", "m = n * 2\nk = m + 1\nB[k] = A[k] + m"),
        ("for i in range(4):\n    B[i + n] = A[n + i]", "for i in range(4):\n    k = n + i\n    B[k] = A[k]"),
        (
            "if n > 3:\n    B[0] = n * 5\nelse:\n    B[1] = n * 5",
            "k = n * 5\nif n > 3:\n    B[0] = k\nelse:\n    B[1] = k",
        ),
    ],
)
def test_a_repeat_is_named_just_before_its_first_use(before, after):
    assert_rewrites(CommonSubexprElimTIR(), before, after)


def test_an_extent_that_two_kernels_share_is_computed_on_the_host():
    kernels = """
        with T.launch_thread("blockIdx.x", {0}) as b:
            B[b] = b
        with T.launch_thread("blockIdx.x", {0}) as b:
            A[b] = B[b]
    """
    assert_rewrites(CommonSubexprElimTIR(), kernels.format("n * 8"), "        k = n * 8" + kernels.format("k"))


@pytest.mark.parametrize(
    "body",
    [
        "B[0] = A[0] + 1\nA[0] = 5\nB[1] = A[0] + 1",
        "if n != 0:\n    B[0] = 60 // n\nif n > 0:\n    B[1] = 60 // n",
        "B[0] = T.atomic_add(A[0], 1)\nB[1] = T.atomic_add(A[0], 1)",
        "for i in range(2):\n    B[i + 1] = 0\nfor i in range(2):\n    A[i + 1] = 0",
    ],
)
def test_what_reads_memory_may_trap_or_only_looks_alike_stays(body):
    assert_keeps(CommonSubexprElimTIR(), body)


def test_what_only_a_gpu_can_compute_is_named_in_each_kernel():
    kernel = """
        with T.launch_thread("threadIdx.x", 4) as t:
            {0}
            A[t] = T.int32({1} * t)
            B[t] = T.int32({1} + t)
    """
    value = "T.reciprocal_approx(T.float32(n))"
    assert_rewrites(CommonSubexprElimTIR(), kernel.format("pass", value) * 2, kernel.format(f"r = {value}", "r") * 2)


def test_spellings_of_one_polynomial_are_the_same_on_request():
    before = "for i in range(4):\n    A[i] = (n + i) * (n - i)\n    B[i] = n * n - i * i"
    after = "for i in range(4):\n    k = (n + i) * (n - i)\n    A[i] = k\n    B[i] = k"
    assert_keeps(CommonSubexprElimTIR(), before)
    assert_rewrites(CommonSubexprElimTIR(identify_equiv_terms=True), before, after)


def test_floats_and_a_variable_that_cancels_out_are_not_respelled():
    floats = "x = T.float32(n)\nA[0] = T.int32(x + 1e8 + 3.0)\nA[1] = T.int32(x + 3.0 + 1e8)"
    assert_keeps(CommonSubexprElimTIR(identify_equiv_terms=True), floats)
    assert_keeps(
        CommonSubexprElimTIR(identify_equiv_terms=True), "A[0] = n + 1\nfor i in range(4):\n    B[i] = i + n - (i - 1)"
    )
