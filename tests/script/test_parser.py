import numpy as np
import pytest

import tir
from tests.script.programs import ALL
from tests.support import assert_round_trips, parse
from tir.script import I, T, from_source


def test_an_elementwise_kernel_takes_names_and_helpers_from_python(cpu):
    def make(count, dtype, activation):
        @T.prim_func
        def apply(A: T.Buffer((count,), dtype), B: T.Buffer((count,), dtype)):
            """A docstring is no statement."""
            for i in range(count):
                if dtype == "int8":
                    B[i] = activation(A[i])
                else:
                    B[i] = missing  # noqa: F821

        return apply

    values, result = np.array([-3, 0, 5], "int8"), np.zeros(3, "int8")
    cpu(make(3, "int8", lambda x: T.max(x, 0) * 2), values, result)
    assert result.tolist() == [0, 0, 10]


def test_a_reduction_with_symbolic_shapes_gets_its_sizes_from_the_arrays(cpu):
    run, rng = cpu.build(parse(ALL["symbolic_matmul"])), np.random.default_rng(0)
    for m, n, k in [(1, 1, 1), (3, 5, 4)]:
        a, b = (rng.integers(-4, 4, shape).astype("float16") for shape in [(m, k), (k, n)])
        c = np.full((m, n), 99, "float32")
        run(a, b, c)
        np.testing.assert_array_equal(c, a @ b)


def test_a_shape_can_name_a_later_parameter_or_a_size_in_a_string(cpu):
    func = parse("""
        @T.prim_func
        def main(A: T.Buffer(("rows", n), "int32"), B: T.Buffer(("rows",), "int32"), n: T.int32):
            for i in range(B.shape[0]):
                B[i] = A[i, n - 1] + rows
    """)
    result = np.zeros(2, "int32")
    cpu(func, np.arange(6, dtype="int32").reshape(2, 3), result, 3)
    assert result.tolist() == [4, 7]


def test_a_size_in_an_annotation_under_another_name_is_the_parameter_of_that_name(cpu):
    func = parse("@T.prim_func\ndef main(A: Row, n: T.int32):\n    A[n - 1] = 1", Row=T.Buffer(("n",), "int32"))
    with pytest.raises(tir.TirError, match=r"shape \(n,\) = \(5,\)"):
        cpu(func, np.zeros(2, "int32"), 5)


def test_a_kernel_passes_values_through_shared_memory(gpu):
    values, result = np.arange(64, dtype="int32").reshape(8, 8), np.zeros((8, 8), "int32")
    gpu(parse(ALL["shared_transpose"]), values, result)
    np.testing.assert_array_equal(result, values.T)


def test_a_block_infers_its_regions_and_gets_a_root():
    text = parse(ALL["symbolic_matmul"]).script()
    assert "T.reads(A[vi, vr], B[vr, vj])" in text
    assert "T.writes(C[vi, vj])" in text
    assert parse(ALL["symbolic_matmul"]).body.stmts[0].name == "root"


def test_the_functions_of_a_class_call_each_other_and_paste_macros(cpu):
    @T.macro
    def bump(buffer, index):
        amount = index + 1
        buffer[index] += amount

    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer((2,), "int32")):
            amount = 100
            bump(A, 1)
            A[0] = Module.twice(amount)

        @T.prim_func(private=True)
        def twice(x: T.int32) -> T.int32:
            return x * 2

    array = np.zeros(2, "int32")
    cpu(Module, array)
    assert array.tolist() == [200, 2]


def test_text_may_be_indented_and_import_from_tvm():
    func = from_source("""
        from tvm.script import tir as T

        @T.prim_func
        def main(A: T.Buffer(4)):
            T.func_attr({"target": T.target("metal")})
            A[0] = 1
    """)
    assert func.target.kind == "metal"
    assert_round_trips(func)


def test_an_error_in_a_file_underlines_its_cause():
    with pytest.raises(tir.TirError) as caught:

        @T.prim_func
        def main(A: T.Buffer((4,), "float32")):
            A[0] = A[1] + T.expp(A[2])

    message, line, carets, hint = str(caught.value).splitlines()
    assert (message, hint) == ("`T` has no `expp`", "  hint: did you mean `T.exp`?")
    assert line.startswith(f"  {__file__}:")
    assert line[carets.index("^") : len(carets)] == "T.expp"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("A[0] = nn", "`nn` is not defined"),
        ("A[0, 1] = 1", "`A` is 1-dimensional, but is given 2 indices"),
        ("A[0] == 1", "this comparison does nothing"),
        ("A[0] = A + 1", "`A` is a buffer, and a value is needed here"),
        ("A[0] = 2 * A", "`A` is a buffer, and a value is needed here"),
        ("A[0] = n / 2", "`/` between integers is ambiguous"),
        ("A[0] = n ** 2", "T.pow"),
        ("A[0] = float(n)", "write T.float32(...)"),
        ("A[0] = bool(n == n)", "write T.bool(...)"),
        ("A[0] = n is 3", "write `==`"),
        ("A[0] = [1, 2][n]", "cannot take the run-time index `n`"),
        ("A[0] = {3: 7}.get(n, 0)", "cannot take the run-time index `n`"),
        ("A[0] = 1 / 0", "division by zero"),
        ("A[0] = T.float16(1e9)", "too large for float16"),
        ("A[0:4] = A[0:2]", "cannot store 2 lanes"),
        ("A[0] = (1", "invalid Python"),
        ("B = T.alloc_buffer((4,), dtpye='int32')", "`T.alloc_buffer` has no keyword argument `dtpye`"),
        ("B = T.alloc_buffer(('n * 2',))", "must be a name"),
        ("B = T.alloc_buffer((-1,))", "cannot have the size -1"),
        ("B = T.match_buffer(n, (4,))", "`n` is not a T.handle parameter"),
        ("if A[0]: pass", "must be a bool"),
        ("for i in range(2.5): pass", "the bound of a loop must be an integer"),
        ("for i in range(0, 4, 0): pass", "cannot be zero"),
        ("for i in n: pass", "cannot loop over"),
        ("for i, j in range(4): pass", "there are 2 names here"),
        ("t = T.launch_thread('threadidx.x', 4)", "did you mean `threadIdx.x`?"),
        ("v = T.axis.spatial(4, n)", "belongs directly in a block"),
        ("T.block('b')", "needs a body"),
        ("A[0] = T.max(n)", "it is `T.max(a, b, *more, dtype=None)`"),
        ("A[0] = T.cast('int32', n)", "last in T.cast(value, dtype)"),
        ("A[0] = T.infinity('int32')", "int32 has no infinity"),
        ("A[0] = n < T.uint32(1)", "must have the same type"),
        ("A += 1", "`A` is a buffer, and a value is needed here"),
        ("B = T.alloc_buffer((4,), 'int8', 'shared')", 'write scope="shared"'),
        ("B = T.alloc_buffer((4,), scop='shared')", "did you mean `scope`?"),
        ("A.vstore([0], A[0:2], predicate=n > 0)", "a bool for each of its elements"),
        ("with T.Then(): pass", "belongs directly in a T.If"),
        ("with T.If(n > 0): A[0] = 1", "T.If holds a `with T.Then():`"),
        ("x = list(T.serial(4))", "cannot build a loop of the program"),
        ("A[0] = __import__('math').exp(n)", "in place of Python's"),
        ("T.attr(T.break_loop(), 'note', 0)", "an attribute cannot hold break"),
        ("assert (n > 0, 'positive')", "an assertion of a tuple never fails"),
        ("global g", "script has no `global` statement"),
    ],
)
def test_a_mistake_in_a_body_is_named_with_its_line(line, message):
    with pytest.raises(tir.TirError) as caught:
        from_source(f"@T.prim_func\ndef main(A: T.Buffer((4,)), n: T.int32):\n    {line}")
    assert message in str(caught.value)
    assert f"<script>:3 | {line}" in str(caught.value)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("A", "`A` has no type"),
        ("A: T.Buffer", "is not a type"),
        ("A: T.Buffer((4,), 'real')", "unknown type 'real'"),
        ("n: T.void", "cannot be void"),
        ("n: T.int32 = 3", "no defaults"),
        ("n: T.int32, n: T.int32", "`n` is defined twice"),
    ],
)
def test_a_mistake_in_a_signature_is_named_with_its_line(parameters, message):
    with pytest.raises(tir.TirError, match=f"{message}.*\n  <script>:2"):
        from_source(f"@T.prim_func\ndef main({parameters}):\n    pass")


@pytest.mark.parametrize("rest", ["False, -1", "T.bool(False), -1", "is_load=False, num_blocks=-1"])
def test_a_barrier_may_have_the_operands_that_later_releases_of_tvm_print(rest):
    text = '@T.prim_func\ndef main():\n    T.tvm_storage_sync("shared", {})'
    tir.assert_structural_equal(from_source(text.format(rest)), from_source(text.format("")))


@pytest.mark.parametrize(("dtype", "power"), [("float16", 20), ("float32", 140)])
def test_ldexp_is_right_where_the_power_alone_would_overflow(anywhere, dtype, power):
    x = np.array([0, np.finfo(dtype).tiny, -np.finfo(dtype).max, 1], dtype)
    y = np.array([power, power, -power, -(2**40)])
    expected = np.ldexp(x.astype("float64"), y.clip(-999, 999)).astype(dtype)
    np.testing.assert_array_equal(anywhere.map("T.ldexp(X[i], Y[i])", dtype, X=x, Y=y), expected)
