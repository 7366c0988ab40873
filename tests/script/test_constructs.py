"""Each way to write something, in a program that round-trips and gives NumPy's answer on every target."""

import textwrap

import numpy as np
import pytest

import tir
from tests.support import assert_round_trips, parse

ROWS = 4

# Each body fills `Out[CASE, i, :]` from `X[i, :]`. It is checked against a function of that row.
BLOCKS = {
    "remap, reads, writes and annotations": (
        """
        for j in T.serial(0, 8, annotations={"pragma_auto_unroll_max_step": 16, "unknown": [1, "two"]}):
            with T.block("twice"):
                vi, vj = T.axis.remap("SS", [i, j])
                T.reads(X[vi, vj])
                T.writes([Out[CASE, vi, vj]])
                T.block_attr({"unknown": T.int64(3)})
                Out[CASE, vi, vj] = X[vi, vj] * 2
        """,
        lambda x: x * 2,
    ),
    "regions that name what the body defines": (
        """
        for j in range(8):
            with T.block("twice"):
                vi, vj = T.axis.remap("SS", [i, j])
                source = T.Cast("int32", X[vi, vj] * 0) + vj
                Copy = T.decl_buffer((1,), "float32", scope="local")
                T.reads(X[vi, source])
                T.writes(Copy[0], Out[CASE, vi, vj])
                Copy[0] = X[vi, source]
                Out[CASE, vi, vj] = Copy[0] * 2
        """,
        lambda x: x * 2,
    ),
    "a reduction under a predicate": (
        """
        for j, outer, inner in T.grid(8, 3, 3):
            with T.sblock("sum"):
                vi, vj = T.axis.S(4, i), T.axis.spatial(T.int64(8), j)
                vk = T.axis.R(8, outer * 3 + inner)
                T.where(outer * 3 + inner < 8)
                T.sblock_attr({"tirx.note": True})
                with T.init():
                    Out[CASE, vi, vj] = vj
                Out[CASE, vi, vj] += X[vi, vk]
        """,
        lambda x: np.arange(8) + x.sum(),
    ),
    "a reduce axis that starts late": (
        """
        for j in range(8):
            for k in range(2, 8):
                with T.block("largest"):
                    vi, vj = T.axis.remap("SS", [i, j])
                    vk = T.axis.reduce((2, 8), k)
                    with T.init():
                        Out[CASE, vi, vj] = T.min_value("int32")
                    Out[CASE, vi, vj] = T.max(Out[CASE, vi, vj], X[vi, vk])
        """,
        lambda x: np.full(8, x[2:].max()),
    ),
    "scan and opaque axes": (
        """
        for j in range(8):
            with T.block("prefix"):
                vi, vj = T.axis.opaque(4, i), T.axis.scan(8, j)
                Out[CASE, vi, vj] = X[vi, vj] + T.if_then_else(vj > 0, Out[CASE, vi, vj - 1], 0, dtype="int32")
        """,
        np.cumsum,
    ),
    "a block's own buffer": (
        """
        with T.block("outer"):
            vi = T.axis.spatial(4, i)
            Kept = T.sblock_alloc_buffer([2, 4], dtype="int16", scope="local", strides=[5, 1], align=16)
            for j in range(8):
                Kept[j // 4, j % 4] = X[vi, j]
            for j in range(8):
                Out[CASE, vi, j] = Kept[j % 2, j // 2]
        """,
        lambda x: x.reshape(2, 4).T.ravel(),
    ),
    "a view that tells its stride and offset": (
        """
        with T.block("view"):
            vi = T.axis.spatial(4, i)
            stride = T.int32()
            View = T.match_buffer(X[vi : vi + 1, 2:6], (1, 4), "int32", strides=[stride, 1], offset_factor=1)
            for j in range(8):
                Out[CASE, vi, j] = View[0, j % 4] + View.strides[0] * View.shape[1] + View.elem_offset - vi * 8
        """,
        lambda x: np.tile(x[2:6], 2) + 8 * 4 + 2,
    ),
}

MEMORY = {
    "allocate": (
        """
        data = T.allocate([8], "int32", "local")
        Copy = T.Buffer(shape=[8], dtype="int32", data=data, scope="local")
        for j in range(8):
            Copy[7 - j] = X[i, j]
        Out[CASE, i, 0:8] = Copy[0:8]
        """,
        lambda x: x[::-1],
    ),
    "allocate and decl_buffer under with": (
        """
        with T.allocate(extents=[8], dtype="int32", scope="local") as data:
            with T.decl_buffer((2, 4), "int32", data=data, scope="local") as Grid:
                Flat = T.decl_buffer(8, "int32", data=Grid.data, scope="local")
                for j in T.unroll(8):
                    Grid[j % 2, j // 2] = X[i, j]
                for j in T.vectorized(8):
                    Out[CASE, i, j] = Flat[j]
        """,
        lambda x: x.reshape(4, 2).T.ravel(),
    ),
    "constants": (
        """
        data = T.allocate_const([3, 1, 4, 1, 5, 9, 2, 6], "int8", extents=[8])
        Digits = T.Buffer((8,), "int8", data=data)
        for j in range(8):
            Out[CASE, i, j] = X[i, j] * Digits[j]
        """,
        lambda x: x * [3, 1, 4, 1, 5, 9, 2, 6],
    ),
    "a buffer with no axes": (
        """
        Total = T.decl_buffer((), "int32", scope="local")
        Total[()] = 0
        for j in range(8):
            Total[()] -= X[i, j]
            Out[CASE, i, j] = Total[()]
        """,
        lambda x: -np.cumsum(x),
    ),
    "a buffer that a let gives its memory": (
        """
        Tail = T.Buffer((4,), "int32")
        with T.LetStmt(T.address_of(X[i, 4], dtype="handle"), var=Tail.data):
            for j in range(8):
                Out[CASE, i, j] = Tail[j // 2]
        """,
        lambda x: np.repeat(x[4:], 2),
    ),
    "access_ptr": (
        """
        pointer: T.handle("int32") = X.access_ptr("r", offset=i * 8)
        Own = T.decl_buffer((8,), "int32", data=pointer)
        for j in range(8):
            Out[CASE, i, j] = Own[j] + T.isnullptr(pointer)
        """,
        lambda x: x,
    ),
    "realize": (
        """
        Late = T.Buffer((8,), "int32", scope="local")
        T.realize(Late[0:8], "local")
        for j in range(8):
            T.buffer_store(Late, T.BufferLoad(X, [i, j]) + 1, [j])
        for j in range(8):
            Out[CASE, i, j] = Late[j]
        """,
        lambda x: x + 1,
    ),
    "vload and vstore": (
        """
        Out.vstore([CASE, i, 0], X.vload([i, 4], "int32x4"))
        Out.vstore([CASE, i, T.ramp(4, 1, 4)], X.vload([i, T.Ramp(0, 2, 4)]) + T.int32x4(1))
        """,
        lambda x: [*x[4:], *x[::2] + 1],
    ),
    "predicated vectors": (
        """
        Out[CASE, i, 0:4] = X.vload([i, 6], "int32x4", predicate=T.Ramp(6, 1, 4) < 8)
        Out[CASE, i, 4:8] = T.broadcast(77, 4)
        Out.vstore([CASE, i, 4], X[i, 0:4], predicate=X[i, 0:4] > 0)
        """,
        lambda x: [*x[6:], 0, 0, *np.where(x[:4] > 0, x[:4], 77)],
    ),
}

STATEMENTS = {
    "lets": (
        """
        for j in range(8):
            position: T.let[T.int32(is_size_var=True)] = j
            a, b = X[i, position], j
            c: T.let = a + b
            d: T.let[T.int32] = c * 2
            e: "T.int32" = d - 1
            f = T.int32()
            with T.LetStmt(e + 1) as g, T.let(f, g * 3):
                Out[CASE, i, j] = f + T.Bind(b)
        """,
        lambda x: (x + np.arange(8)) * 6 + np.arange(8),
    ),
    "notes": (
        """
        "A string is no statement."
        T.attr("default", "device_id", 0)
        T.evaluate(T.start_profile_intrinsic(1, dtype="handle"))
        T.assume(i < 4)
        with T.attr(X.data, "unknown", {"order": T.index_map(lambda row, column: (column, row // 2))}):
            Out[CASE, i, 0:8] = X[i, 0:8]
        T.end_profile_intrinsic(1)
        T.evaluate(0)
        pass
        """,
        lambda x: x,
    ),
    "integers as conditions": (
        """
        for j in range(8):
            left = j
            Out[CASE, i, j] = 0 if not j % 2 else 100
            while left:
                left -= 1
                if X[i, left] % 3:
                    Out[CASE, i, j] += 1
        """,
        lambda x: [j % 2 * 100 + np.count_nonzero(x[:j] % 3) for j in range(8)],
    ),
    "jumps as calls": (
        """
        Out[CASE, i, 0:8] = 0
        for j in range(7, -1, -1):
            if j == 5:
                T.evaluate(T.continue_loop())
            if T.ignore_loop_partition(T.likely(j < 2)):
                T.break_loop()
            Out[CASE, i, j] = X[i, j]
        """,
        lambda x: x * [0, 0, 1, 1, 1, 0, 1, 1],
    ),
    "branches as scopes": (
        """
        j = 0
        with T.While(j < 8):
            with T.If(X[i, j] > 0):
                with T.Then():
                    Out[CASE, i, j] = 1
                with T.Else():
                    Out[CASE, i, j] = -1
            j += 1
        """,
        lambda x: np.where(x > 0, 1, -1),
    ),
    "updates": (
        """
        for j in range(8):
            Out[CASE, i, j] = X[i, j]
            Out[CASE, i, j] *= 37
            Out[CASE, i, j] //= 2
            Out[CASE, i, j] %= 1000
            Out[CASE, i, j] <<= 3
            Out[CASE, i, j] |= 5
            Out[CASE, i, j] ^= j
            Out[CASE, i, j] &= 4093
            Out[CASE, i, j] >>= 1
        """,
        lambda x: (((x * 37 // 2 % 1000 << 3 | 5) ^ np.arange(8)) & 4093) >> 1,
    ),
    "starred indices": (
        """
        for position in T.grid(*[2, 4]):
            index = T.meta_var([i, position[0] * 4 + position[1]])
            Out[(CASE, *index)] = X[index] + len(X.shape)
        """,
        lambda x: x + 2,
    ),
}

EXPRESSIONS = {
    "T.Add(T.Mul(x, 3), T.Sub(T.Min(x, 0), T.Max(x, 1)))": lambda x: x * 3 + np.minimum(x, 0) - np.maximum(x, 1),
    "T.Div(x, 4) * 10 + T.Mod(x, 4)": lambda x: np.trunc(x / 4) * 10 + np.fmod(x, 4),
    "T.FloorDiv(x, 4) * 10 + T.FloorMod(x, 4)": lambda x: x // 4 * 10 + x % 4,
    "T.floordiv(x, 3) - T.floormod(x, 3) + T.ceildiv(x, 5)": lambda x: x // 3 - x % 3 - -x // 5,
    "T.And(T.LE(x, 9), T.Or(T.GT(x, 0), T.Not(T.NE(x % 2, 0))))": lambda x: (x <= 9) & ((x > 0) | (x % 2 == 0)),
    "-5 < x <= 9 or not x != 12 and T.boolean(True)": lambda x: (x > -5) & (x <= 9) | (x == 12),
    "x in (1, 2, -3) or x not in range(-9, 9)": lambda x: np.isin(x, (1, 2, -3)) | (x < -9) | (x >= 9),
    "x < T.int64(3)": lambda x: x < 3,
    "T.float16(x) == T.float32(x)": lambda x: x == x,
    "T.Select(x > 0, x, T.int64(-1)) + T.Select(x > 0, 0, T.float32(x))": lambda x: np.where(x > 0, x, x - 1),
    "x.astype('uint8') + T.cast(x, 'uint16') + T.Cast('int8', x * 16)": (
        lambda x: x.astype("uint8") + x.astype("uint16") + (x * 16).astype("int8").astype("uint16")
    ),
    "-x + +x + abs(x) + max(x, 0, -3) + min([x, 2])": lambda x: abs(x) + np.maximum(x, 0) + np.minimum(x, 2),
    "T.Let(lambda y: y * y, x + 1)": lambda x: (x + 1) ** 2,
    "T.Let(declared * 2, where={declared: x}) + T.Let(declared, x, declared + 1)": lambda x: x * 3 + 1,
    "T.call_intrin('tir.abs', x, dtype='int32') + T.Call('int32', 'tirx.bitwise_and', [x, 3])": (
        lambda x: abs(x) + (x & 3)
    ),
    "T.max_value('int8') + T.const(2, 'int64') * T.IntImm('int16', 3) + x": lambda x: x + 133,
}


def body_of(expr):
    return f"declared = T.Var('declared', 'int32')\nfor j in range(8):\n    x = X[i, j]\n    Out[CASE, i, j] = {expr}"


GROUPS = {
    "blocks": BLOCKS,
    "memory": MEMORY,
    "statements": STATEMENTS,
    "expressions": {expr: (body_of(expr), expected) for expr, expected in EXPRESSIONS.items()},
}


@pytest.mark.parametrize("group", GROUPS)
def test_a_construct_computes_what_numpy_does(anywhere, group):
    cases = GROUPS[group]
    text = (
        f'@T.prim_func\ndef main(X: T.Buffer[({ROWS}, 8), "int32"], Out: T.Buffer(({len(cases)}, {ROWS}, 8), "int32")):'
    )
    for position, (body, _) in enumerate(cases.values()):
        lines = textwrap.indent(textwrap.dedent(body).replace("CASE", str(position)), " " * 8)
        text += f"\n    for i in {anywhere.loop(ROWS)}:\n{lines}"
    values = np.random.default_rng(0).integers(-15, 16, (ROWS, 8), "int32")
    results = np.full((len(cases), ROWS, 8), -99, "int32")
    anywhere(parse(text), values, results)
    for (name, (_, expected)), result in zip(cases.items(), results, strict=True):
        np.testing.assert_array_equal(result, [expected(row) for row in values], err_msg=name)


def test_every_option_of_a_parameter_is_kept(cpu):
    func = parse("""
        @T.prim_func(s_tir=True)
        def main(a: T.handle, b: T.Ptr["float32"], scale: T.float32, count: T.int64(is_size_var=True)) -> T.float32:
            T.func_attr({"global_symbol": "main", "tirx.noalias": T.bool(True), "op_pattern": 4})
            n = T.SizeVar("n", "int64")
            A = T.match_buffer(a, shape=[n, 2], strides=["row", "column"], elem_offset=0, align=4, offset_factor=1)
            B = T.match_buffer(b, (count,), scope="global", buffer_type="default", axis_separators=[])
            for i in T.parallel(n):
                B[i] = (A[i, 0] + A[i, 1]) / scale
            T.evaluate(T.ret(B[0]))
    """)
    values, result = np.arange(6, dtype="float32").reshape(2, 3).T, np.zeros(3, "float32")
    assert cpu(func, values, result, 2.0, 3) == 1.5
    assert result.tolist() == [1.5, 2.5, 3.5]
    assert func.attrs == {"global_symbol": "main", "op_pattern": 4, "tir.noalias": True}


def test_threads_can_be_launched_in_every_spelling(gpu):
    func = parse("""
        @T.prim_func
        def main(A: T.Buffer((8,), "int32")):
            T.func_attr({"target": T.target("cuda", host="llvm")})
            declared = T.env_thread("threadIdx.x")
            with T.launch_thread(declared, 8):
                A[declared] = declared
            printed = T.int32()
            with T.attr(T.iter_var(printed, T.Range(0, 8), "ThreadIndex", "blockIdx.y"), "thread_extent", 8):
                A[printed] *= 10
            for bound in T.thread_binding(8, "threadIdx.z", annotations={"unknown": 1}):
                A[bound] += 1
            flat = T.launch_thread("threadIdx.y", T.int64(8))
            if flat > 5:
                T.thread_return()
            A[flat] += 1
    """)
    result = np.zeros(8, "int32")
    gpu(func, result)
    assert result.tolist() == [2, 12, 22, 32, 42, 52, 61, 71]


def test_a_sibling_can_be_called_in_every_spelling(cpu):
    module = parse("""
        @tvm.script.ir_module
        class Calls:
            @T.prim_func
            def main(A: T.Buffer((1,), "int32")):
                A[0] = Calls.double(T.call_tir(Calls.double, double(A[0])))

            @T.prim_func(private=True)
            def double(x: T.int32) -> T.int32:
                return x * 2
    """)
    result = np.ones(1, "int32")
    cpu(module, result)
    assert result[0] == 8


HELD = [
    'T.call_packed("f", T.tvm_stack_make_array(A.data, T.tvm_stack_make_shape(4), 0, 1, T.float32(0), 0))',
    'T.tvm_call_cpacked("f", h, dtype="int32")',
    'T.lookup_param("weights", dtype="handle")',
    'T.tvm_struct_get(h, 0, 1, "handle")',
    'T.tvm_struct_set(h, 0, 12, T.tvm_stack_alloca("arg_value", 2))',
    'T.tvm_tuple(0, T.tvm_access_ptr(T.StringImm("int8"), h, 0, 4, 1))',
    'T.anylist_setitem_call_packed(h, 1, "f", T.anylist_getitem(h, 0))',
    'T.call_llvm_pure_intrin("float32", T.llvm_lookup_intrinsic_id("llvm.sqrt"), T.uint32(1), A[0])',
    "T.tvm_fill_fragment(A.data, 16, 16, 16, 0, T.float32(0))",
    'T.tvm_load_matrix_sync(A.data, 16, 16, 16, 0, A.access_ptr("r"), 16, "row_major")',
    'T.tvm_store_matrix_sync(A.data, 16, 16, 16, 0, T.tvm_access_ptr(T.type_annotation("int8"), h, 0, 4, 2), 16, "r")',
    "T.tvm_mma_sync(A.data, 0, A.data, 0, A.data, 0, A.data, 0)",
    'T.ptx_mma("m16n8k16", "row", "col", "fp16", "fp16", "fp32", h, 0, h, 0, A.data, 0, False, dtype="float32")',
    'T.ptx_mma_sp("float32", "m16n8k16", "row", "col", "fp16", "fp16", "fp32", h, 0, h, 0, h, 0, h, 0, 0, False)',
    'T.ptx_ldmatrix("float16", T.bool(False), 4, ".b16", A.data, 0, h, 0)',
    'T.ptx_cp_async("float32", A.data, 0, h, 0, 16)',
    "T.ptx_commit_group()",
    "T.ptx_wait_group(0)",
    "T.create_barriers(1)",
    "T.ptx_init_barrier_thread_count(0, 32)",
    "T.ptx_arrive_barrier(0)",
    "T.ptx_cp_async_barrier(0)",
    "T.ptx_wait_barrier(0)",
]


def holding(line):
    return parse(f"@T.prim_func\ndef main(A: T.Buffer((4,)), h: T.handle):\n    {line}")


@pytest.mark.parametrize("line", HELD)
def test_an_intrinsic_of_another_runtime_round_trips_and_is_refused_by_name(line):
    func = holding(line)
    assert_round_trips(func)
    with pytest.raises(tir.TirError, match=line.partition("(")[0]):
        tir.build(func, "llvm")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('T.Call("void", tvm.ir.Op.get("tir.never_heard_of"), ["x"])', "never_heard_of"),
        ('B = T.alloc_buffer((4,), "int24")', "int24"),
        ('n = T.int32(); B = T.Buffer(4, elem_offset=n); T.attr([B, A], "bind", 0); B[0] = n', "the buffer `B"),
        ('A[0] = T.float8_e3m4(A[1]).astype("float32")', "float8_e3m4"),
        ('B = T.Buffer((4,)); T.attr([B, A], "buffer_bind_scope", 0); B[0] = 1', "the buffer `B"),
    ],
)
def test_what_no_target_has_parses_and_is_refused_by_name(line, named):
    func = holding(line)
    assert_round_trips(func)
    with pytest.raises(tir.TirError, match=named):
        tir.build(func, "llvm")


def test_ceildiv_is_exact_at_both_ends_of_the_type(cpu):
    x = np.array([-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 1], "int32")
    for divisor in (2, 7, 128):
        expected = [-(-int(each) // divisor) for each in x]
        assert cpu.map(f"T.ceildiv(X[i], {divisor})", "int32", X=x).tolist() == expected
        assert cpu.map("T.ceildiv(X[i], D[i])", "int32", X=x, D=np.full_like(x, divisor)).tolist() == expected


def viewed(source, view="T.reshape(V, (4,))", read="W[i]"):
    return parse(f"""
@T.prim_func
def main(A: T.Buffer((4, 4), "int32"), B: T.Buffer((4,), "int32")):
    V = {source}
    W = {view}
    for i in range(4):
        B[i] = {read}
""")


@pytest.mark.parametrize(
    "parts",
    [
        ['T.decl_buffer((2, 2), "int32", data=A.data, elem_offset=8)'],
        ['T.decl_buffer((4,), "int32", data=A.data, elem_offset=8)', 'T.view(V, dtype="uint8")', "W[i * 4]"],
        ['T.decl_buffer((8,), "int16", data=A.data, elem_offset=16)', 'T.view(V, dtype="int32")'],
        ["T.match_buffer(A[2, 0:4], (4,), offset_factor=1)"],
        ["T.match_buffer(A[2:3, 0:4], (1, 4))"],
    ],
)
def test_a_view_starts_where_its_source_does(cpu, parts):
    cpu(viewed(*parts), np.arange(16, dtype="int32").reshape(4, 4), b := np.zeros(4, "int32"))
    assert b.tolist() == [8, 9, 10, 11]


def test_a_view_that_its_source_cannot_give_is_refused():
    with pytest.raises(tir.TirError, match="compact buffer can be viewed"):
        viewed("T.match_buffer(A[1:3, 1:3], (2, 2))")
    with pytest.raises(tir.TirError, match="start in the middle"):
        viewed('T.decl_buffer((8,), "int16", data=A.data, elem_offset=1)', 'T.view(V, dtype="int32")')
