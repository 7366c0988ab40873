"""The table of known C and CUDA functions. Those that are math ops come from the ops' own records."""

import functools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from tir.errors import TirError
from tir.extern import formulas
from tir.extern.formulas import reciprocal
from tir.ir import intrinsics, ops
from tir.ir.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HANDLE, INT32, INT64, UINT32, UINT64, VOID, DType
from tir.ir.expr import Call, Expr, StringImm
from tir.ir.ops import elementwise, like

Formula: TypeAlias = Callable[..., Expr]


class Library(Enum):
    """Which library implements a function."""

    TIR = auto()  # It is an alias of its formula.
    LIBM = auto()  # The C library, and CUDA too.
    CUDA = auto()  # The other targets compute its formula, if it has one.


class CFunction(NamedTuple):
    name: str
    library: Library
    params: tuple[DType, ...]
    result: DType
    formula: Formula | None = None
    outputs: tuple[DType, ...] = ()  # What it stores through the pointers that follow `params`.

    @property
    def signature(self) -> str:
        return f"({', '.join([*self.params, *(f'pointer to {each}' for each in self.outputs)])})"


def _intrinsic(name: str) -> Formula:
    return functools.partial(elementwise, name)


def _rsqrt(x: Expr) -> Expr:
    return reciprocal(elementwise("sqrt", x))


# By the name for double, with the number of operands. The name for float ends in "f".
_INTRINSIC_FLOATS: dict[str, tuple[int, Formula]] = {
    **{op.libm: (op.arity, _intrinsic(op.name)) for op in intrinsics.INTRINSICS.values() if op.libm},
    "round": (1, lambda x: ops.once(x, formulas.round_halves_away)),
    "fdivide": (2, ops.truncdiv),
}
_CUDA_FLOATS: dict[str, tuple[int, Formula | None]] = {
    **{name: (1, getattr(formulas, name)) for name in "sinpi cospi erfinv erfcinv erfcx normcdf normcdfinv".split()},
    "rsqrt": (1, _rsqrt),
    "rcbrt": (1, lambda x: reciprocal(elementwise("cbrt", x))),
    "rhypot": (2, lambda *sides: reciprocal(formulas.norm(*sides))),
    **{f"norm{count}d": (count, formulas.norm) for count in (3, 4)},
    **{f"rnorm{count}d": (count, lambda *sides: reciprocal(formulas.norm(*sides))) for count in (3, 4)},
    **dict.fromkeys(("cyl_bessel_i0", "cyl_bessel_i1"), (1, None)),
}
_ARITHMETIC: dict[str, tuple[int, Formula]] = {
    "add": (2, ops.add),
    "sub": (2, ops.sub),
    "mul": (2, ops.mul),
    "div": (2, ops.truncdiv),
    "rcp": (1, reciprocal),
    "sqrt": (1, _intrinsic("sqrt")),
}
_ROUNDINGS = {"rn": "round", "rz": "trunc", "ru": "ceil", "rd": "floor"}
_INTEGER_NAMES = {"int": INT32, "uint": UINT32, "ll": INT64, "ull": UINT64}


def _of_one_type(
    table: Mapping[str, tuple[int, Formula | None]], library: Library, dtype: DType, pattern: str = "{}"
) -> list[CFunction]:
    """From the number of operands and the formula of each."""
    return [CFunction(pattern.format(name), library, (dtype,) * n, dtype, each) for name, (n, each) in table.items()]


def _float_functions(real: DType) -> list[CFunction]:
    ending, letter, word = ("f", "f", "float") if real is FLOAT32 else ("", "d", "double")
    functions = _of_one_type(_INTRINSIC_FLOATS, Library.TIR, real, "{}" + ending)
    functions += _of_one_type(_CUDA_FLOATS, Library.CUDA, real, "{}" + ending)
    for names, params, result, outputs in (
        ("j0 j1 y0 y1 logb", (real,), real, ()),
        ("fdim remainder", (real, real), real, ()),
        ("jn yn", (INT32, real), real, ()),
        ("ldexp scalbn", (real, INT32), real, ()),
        ("ilogb", (real,), INT32, ()),
        ("lrint llrint lround llround", (real,), INT64, ()),
        ("frexp", (real,), real, (INT32,)),
        ("modf", (real,), real, (real,)),
        ("remquo", (real, real), real, (INT32,)),
        ("sincos", (real,), VOID, (real, real)),
    ):
        functions += [CFunction(name + ending, Library.LIBM, params, result, None, outputs) for name in names.split()]
    operations = {letter + name: entry for name, entry in _ARITHMETIC.items()}
    operations[f"fma{ending}"] = 3, _intrinsic("fma")
    for mode, rounding in _ROUNDINGS.items():
        functions += [
            CFunction(f"__{name}_{mode}", Library.CUDA, (real,) * count, real, formula if mode == "rn" else None)
            for name, (count, formula) in operations.items()
        ]
        functions += [
            CFunction(f"__{word}2{name}_{mode}", Library.TIR, (real,), integer, _intrinsic(rounding))
            for name, integer in _INTEGER_NAMES.items()
        ]
    functions += [
        CFunction(f"__{name}2{word}_rn", Library.TIR, (integer,), real, lambda x: x)
        for name, integer in _INTEGER_NAMES.items()
    ]
    return functions + [
        CFunction(f"__{name}{ending}", Library.TIR, (real,), BOOL, _intrinsic(name)) for name in ("isnan", "isinf")
    ]


def _approximations() -> list[CFunction]:
    names = "exp exp10 log log2 log10 sin cos tan pow fdivide".split()
    fast = {f"__{name}f": _INTRINSIC_FLOATS[name] for name in names}
    fast["__frsqrt_rn"] = 1, _rsqrt
    fast["__saturatef"] = 1, lambda x: ops.minimum(ops.maximum(x, like(x, 0)), like(x, 1))
    return _of_one_type(fast, Library.CUDA, FLOAT32)


def _half_functions() -> list[CFunction]:
    """They compute in float32, so each serves float16 and bfloat16, and pairs of them."""
    math = {name: _INTRINSIC_FLOATS[name] for name in "exp exp2 exp10 log log2 log10 sin cos tanh sqrt".split()}
    math |= {name: _INTRINSIC_FLOATS[name] for name in ("floor", "ceil", "trunc", "rint")}
    math |= {"rsqrt": (1, _rsqrt), "rcp": (1, reciprocal)}
    operators = {name: _ARITHMETIC[name] for name in ("add", "sub", "mul", "div")}
    operators |= {name.replace("fm", "m"): _INTRINSIC_FLOATS[name] for name in ("fmin", "fmax")}
    operators |= {"fma": _INTRINSIC_FLOATS["fma"], "abs": _INTRINSIC_FLOATS["fabs"], "neg": (1, ops.negate)}
    functions = []
    for pattern, table in (("h{}", math), ("h2{}", math), ("__h{}", operators), ("__h{}2", operators)):
        functions += _of_one_type(table, Library.TIR, FLOAT32, pattern)
    for name, half in (("half", FLOAT16), ("bfloat16", BFLOAT16)):
        functions.append(CFunction(f"__{name}2float", Library.TIR, (half,), FLOAT32, lambda x: x))
        functions += [
            CFunction(f"__float2{name}{mode}", Library.TIR, (FLOAT32,), half, lambda x: x) for mode in ("", "_rn")
        ]
    return functions


def _bit_functions() -> list[CFunction]:
    functions = [
        CFunction("labs", Library.TIR, (INT64,), INT64, abs),
        CFunction("llabs", Library.TIR, (INT64,), INT64, abs),
        CFunction("__mulhi", Library.CUDA, (INT32, INT32), INT32, formulas.multiply_high),
        CFunction("__umulhi", Library.CUDA, (UINT32, UINT32), UINT32, formulas.multiply_high),
        CFunction("__byte_perm", Library.CUDA, (UINT32,) * 3, UINT32, formulas.permute_bytes),
        CFunction("__funnelshift_l", Library.CUDA, (UINT32,) * 3, UINT32, formulas.funnel_shift_left),
        CFunction("__funnelshift_r", Library.CUDA, (UINT32,) * 3, UINT32, formulas.funnel_shift_right),
    ]
    for ending, signed, unsigned in (("", INT32, UINT32), ("ll", INT64, UINT64)):
        functions += [
            CFunction(f"__popc{ending}", Library.TIR, (unsigned,), INT32, _intrinsic("popcount")),
            CFunction(f"__clz{ending}", Library.TIR, (signed,), INT32, _intrinsic("clz")),
            CFunction(f"__ffs{ending}", Library.CUDA, (signed,), INT32, formulas.first_set_bit),
            CFunction(f"__brev{ending}", Library.CUDA, (unsigned,), unsigned, formulas.reverse_bits),
        ]
    types = {"float": FLOAT32, "int": INT32, "uint": UINT32, "double": FLOAT64, "longlong": INT64}
    for pair in (("float", "int"), ("float", "uint"), ("double", "longlong")):
        for source, target in (pair, pair[::-1]):
            formula = functools.partial(_same_bits, types[target])
            functions.append(
                CFunction(f"__{source}_as_{target}", Library.TIR, (types[source],), types[target], formula)
            )
    return functions


def _same_bits(dtype: DType, value: Expr) -> Expr:
    return ops.reinterpret(dtype.with_lanes(value.dtype.lanes), value)


def _vote(op: intrinsics.Intrinsic) -> Formula:
    return lambda mask, predicate: ops.call(op, ops.truth(predicate), mask)


def _hardware_functions() -> list[CFunction]:
    return [
        CFunction("clock64", Library.CUDA, (), INT64),
        CFunction("__nanosleep", Library.CUDA, (UINT32,), VOID),
        CFunction("__ballot_sync", Library.TIR, (UINT32, INT32), UINT32, _vote(intrinsics.WARP_BALLOT)),
        CFunction("__any_sync", Library.TIR, (UINT32, INT32), INT32, _vote(intrinsics.WARP_ANY)),
        CFunction("__all_sync", Library.TIR, (UINT32, INT32), INT32, _vote(intrinsics.WARP_ALL)),
        CFunction("__mul64hi", Library.CUDA, (INT64, INT64), INT64),
        CFunction("__umul64hi", Library.CUDA, (UINT64, UINT64), UINT64),
    ]


@functools.cache
def c_functions() -> dict[str, CFunction]:
    groups = [*map(_float_functions, (FLOAT32, FLOAT64))]
    groups += [_approximations(), _half_functions(), _bit_functions(), _hardware_functions()]
    return {function.name: function for group in groups for function in group}


ATOMIC_NAMES = {
    "atomicAdd": "atomic_add", "atomicMin": "atomic_min", "atomicMax": "atomic_max", "atomicExch": "atomic_exchange",
    "atomicAnd": "atomic_and", "atomicOr": "atomic_or", "atomicXor": "atomic_xor", "atomicCAS": "atomic_cas",
}  # fmt: skip


def called_name(call: Call) -> str:
    name = call.args[0]
    if not isinstance(name, StringImm):
        raise TirError(f"T.{call.op.name} needs the name of a function, not `{name}`", at=call)
    return name.value


def printf_operands(call: Call) -> tuple[str, Sequence[Expr]]:
    """The format, and what follows it."""
    if len(call.args) < 2 or not isinstance(template := call.args[1], StringImm):
        raise TirError("printf needs a string first", at=call)
    if any(each.dtype.is_narrow_float or each.dtype.lanes > 1 for each in (call, *call.args)):
        raise TirError("printf cannot be given, or give, half floats or vectors", call, "cast them to float32")
    return template.value, call.args[2:]


def is_atomic(call: Call) -> bool:
    """Whether it is an atomic update, an acquire or a release, under tir's name or under CUDA's."""
    if call.op in (intrinsics.CALL_EXTERN, intrinsics.CALL_PURE_EXTERN):
        return called_name(call) in ATOMIC_NAMES
    return call.op in (*intrinsics.ATOMICS, intrinsics.LOAD_ACQUIRE, intrinsics.STORE_RELEASE)


def _overloaded(name: str, types: Sequence[DType]) -> CFunction | None:
    """The functions that C++ has for every type of number."""
    if not types or HANDLE in types:
        return None
    common = functools.reduce(ops.common_type, types)
    if name == "abs":
        return CFunction(name, Library.TIR, (common,), common, abs)
    if name in ("min", "max") and common.is_float:
        return CFunction(name, Library.TIR, (common, common), common, _intrinsic(f"f{name}"))
    if name in ("min", "max"):
        return CFunction(name, Library.TIR, (common, common), common, ops.minimum if name == "min" else ops.maximum)
    if name in ("isnan", "isinf", "isfinite") and common.is_float:
        return CFunction(name, Library.TIR, (common,), BOOL, _intrinsic(name))
    if name == "__hadd" and common.is_integer:  # On integers it is the mean.
        return CFunction(name, Library.TIR, (INT32, INT32), INT32, _mean)
    return None


def _mean(a: Expr, b: Expr) -> Expr:
    return (ops.cast(INT64.with_lanes(a.dtype.lanes), a) + b) >> 1


def find_c_function(call: Call) -> CFunction | None:
    """What an external call names, if it is known. As in C++, `exp` of a float32 is `expf`."""
    name, args = called_name(call).removeprefix("__nv_"), call.args[1:]
    types = [arg.dtype.element for arg in args]
    function = _overloaded(name, types) or c_functions().get(name)
    if function is None:
        return None
    is_narrow = any(dtype.is_float for dtype in types) and FLOAT64 not in (*types, call.dtype.element)
    if is_narrow and FLOAT64 in function.params:
        function = c_functions().get(f"{name}f", function)
    pointers = [False] * len(function.params) + [True] * len(function.outputs)
    if [dtype.is_handle for dtype in types] != pointers or VOID in types:
        raise TirError(f"the C function {name} takes {function.signature}, but got ({', '.join(types)})", at=call)
    return function
