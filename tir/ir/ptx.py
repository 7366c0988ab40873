"""Inline PTX, and the PTX intrinsics around tensor cores: ldmatrix, barriers, clusters, TMA and wgmma.

`tir.script.language.tensor_cores` says what each does.
Memory and register fragments are given as the address of their first element, so every operand has a type and a scope,
which are checked when the call is made.
"""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tir.errors import TirError
from tir.ir import ops
from tir.ir.buffer import AddressOf
from tir.ir.dtype import BOOL, FLOAT32, HANDLE, INT32, INT64, UINT64, VOID, DType
from tir.ir.expr import Call, Expr, StringImm, Var
from tir.ir.intrinsics import Intrinsic
from tir.ir.node import HAS_EFFECT, MAY_TRAP, READS_MEMORY

TENSOR_MAP_SCOPE = "tensor_map"  # Of a variable that holds one. Its pointee is the type of the tensor's elements.
HALVES = ("float16", "bfloat16")
FLOAT8S = ("float8_e4m3fn", "float8_e5m2")
SWIZZLES = (0, 32, 64, 128)  # The bytes of a row within which 16-byte chunks are permuted.
MAX_TENSOR_AXES = 5

# The types of A, B and the accumulator.
HALF_PRODUCTS = [("float16", "float16", "float32"), ("float16",) * 3, ("bfloat16", "bfloat16", "float32")]
BYTE_PRODUCTS = [(a, b, "int32") for a in ("int8", "uint8") for b in ("int8", "uint8")]
FLOAT8_PRODUCTS = [(a, b, "float32") for a in FLOAT8S for b in FLOAT8S]
WGMMA_PRODUCTS = [
    *HALF_PRODUCTS, ("float32",) * 3, *FLOAT8_PRODUCTS, *((a, b, "float16") for a, b, _ in FLOAT8_PRODUCTS),
    *BYTE_PRODUCTS,
]  # fmt: skip
WGMMA_K_BYTES = 32
WGMMA_INTEGER_COLUMNS = (8, 16, 24, *range(32, 257, 16))
TMA_ADD_TYPES = ("float16", "bfloat16", "float32", "int32", "uint32", "int64", "uint64")

_SHARED, _LOCAL = ("shared", "shared.dyn"), ("local",)

Check = Callable[[Call, int], None]


def _refuse(call: Call, position: int, expected: str, hint: str | None = None) -> TirError:
    given = call.args[position]
    if isinstance(given, AddressOf):
        text = f"an element of `{given.buffer.name}`, which holds {given.buffer.dtype} in {given.buffer.scope()} memory"
    else:
        text = f"`{given}`, which is {given.dtype}"
    return TirError(f"T.{call.op.name} takes {expected}, but got {text}", given if given.span else call, hint)


def element(role: str, scopes: Sequence[str], types: Collection[str] = ()) -> Check:
    def check(call: Call, position: int) -> None:
        address = call.args[position]
        if not (
            isinstance(address, AddressOf)
            and address.buffer.scope() in scopes
            and (not types or address.buffer.dtype in types)
        ):
            kinds = f"{' or '.join(types)} " if types else ""
            raise _refuse(call, position, f"an element of a {scopes[0]} {kinds}buffer as {role}")

    return check


def constant(role: str, allowed: Collection[Any], words: str | None = None) -> Check:
    def check(call: Call, position: int) -> None:
        given = call.args[position]
        if (given.value if isinstance(given, StringImm) else ops.constant_value(given)) not in allowed:
            raise _refuse(call, position, f"a constant as {role} ({words or ', '.join(map(repr, allowed))})")

    return check


def value(role: str, dtype: DType = INT32) -> Check:
    def check(call: Call, position: int) -> None:
        if call.args[position].dtype is not dtype:
            raise _refuse(call, position, f"{'an' if dtype.is_signed else 'a'} {dtype} as {role}")

    return check


def type_of(operand: Expr) -> DType | None:
    """The type of the elements behind an address, a tensor map or a matrix descriptor."""
    if isinstance(operand, Call) and operand.op is WGMMA_DESCRIPTOR:
        operand = operand.args[0]
    return operand.buffer.dtype if isinstance(operand, AddressOf) else getattr(operand, "pointee", None)


def same_type(first: int, second: int) -> Callable[[Call], None]:
    def check(call: Call) -> None:
        a, b = type_of(call.args[first]), type_of(call.args[second])
        if a is not b:
            raise TirError(f"T.{call.op.name} takes operands of one type, but got {a} and {b}", call)

    return check


def declare(
    name: str,
    feature: str,
    *operands: Check,
    more: Check | None = None,
    also: Callable[[Call], None] | None = None,
    result: DType = VOID,
    effects: int = READS_MEMORY | HAS_EFFECT,
    **options: Any,
) -> Intrinsic:
    """An intrinsic for GPUs that have `feature`. Any operands past those listed must pass `more`."""

    def rule(types: Sequence[DType], stated: DType) -> DType | None:
        return result if len(types) == len(operands) or (more and len(types) > len(operands)) else None

    def check(call: Call) -> None:
        for position in range(len(call.args)):
            (operands[position] if position < len(operands) else more or operands[-1])(call, position)
        if also:
            also(call)

    takes = f"{len(operands)}{' or more' if more else ''} operands"
    return Intrinsic(name, takes, rule, effects, check=check, feature=feature, **options)


def _listed(texts: Sequence[str]) -> str:
    return f"[{', '.join(texts)}]"


# Moving 8x8 matrices of 16-bit values between shared memory and the registers of a warp.
_MATRICES = constant("the number of matrices", (1, 2, 4)), constant("`transpose`", (0, 1), "a bool")
LDMATRIX = declare(
    "ldmatrix",
    "ldmatrix",
    element("its destination", _LOCAL),
    element("its source", _SHARED),
    *_MATRICES,
    also=same_type(0, 1),
    reads_only=(1,),
)
STMATRIX = declare(
    "stmatrix",
    "stmatrix",
    element("its destination", _SHARED),
    element("its source", _LOCAL),
    *_MATRICES,
    also=same_type(0, 1),
    reads_only=(1,),
)
EXP2_APPROX = declare("exp2_approx", "approximate_math", value("its operand", FLOAT32), result=FLOAT32, effects=0)
RECIPROCAL_APPROX = declare(
    "reciprocal_approx", "approximate_math", value("its operand", FLOAT32), result=FLOAT32, effects=0
)
PREFETCH_L2 = declare("prefetch_l2", "prefetch", element("what to fetch", ("global",)), reads_only=(0,))


def register_types(dtype: DType) -> list[DType]:
    """What each register holds of an operand or the result of inline PTX. Narrow lanes are packed into 32 bits."""
    per_register = min(max(32 // dtype.bits, 1), dtype.lanes) if dtype.bits and not dtype.is_bool else 1
    per_register = 1 if dtype.lanes % per_register else per_register
    return [dtype.with_lanes(per_register)] * (dtype.lanes // per_register) if dtype.bits else []


def _check_inline(call: Call) -> None:
    text, *operands = call.args
    if not isinstance(text, StringImm):
        raise _refuse(call, 0, "the text of the instructions")
    for position, operand in enumerate(operands, 1):
        is_pointer = operand.dtype.is_handle and call.op is INLINE_PURE_PTX
        if isinstance(operand, StringImm) or not operand.dtype.bits or is_pointer:
            raise _refuse(call, position, "numbers" if is_pointer else "numbers and pointers")
    count = sum(len(register_types(each.dtype)) for each in (call, *operands))
    for number in map(int, re.findall(r"%(\d+)", text.value.replace("%%", ""))):
        if number >= count:
            raise TirError(f"this PTX uses %{number}, but its result and operands make {count} registers", call)


# Even the pure one stays where it is written, since nothing is known of what it may trap on.
INLINE_PTX, INLINE_PURE_PTX = (
    Intrinsic(
        name,
        "a text and operands",
        lambda types, stated: stated if types else None,
        effects,
        states_type=True,
        check=_check_inline,
        feature="inline_ptx",
    )
    for name, effects in (("inline_ptx", READS_MEMORY | HAS_EFFECT), ("inline_pure_ptx", READS_MEMORY))
)

# Barriers.
_BARRIER = element("the barrier", _SHARED, ("uint64",))
MBARRIER_INIT = declare("mbarrier_init", "mbarrier", _BARRIER, value("the count"))
MBARRIER_ARRIVE = declare("mbarrier_arrive", "mbarrier", _BARRIER)
MBARRIER_ARRIVE_IN = declare("mbarrier_arrive_in", "clusters", _BARRIER, value("the block's rank"))
MBARRIER_EXPECT = declare("mbarrier_expect", "tma", _BARRIER, value("the number of bytes"))
MBARRIER_EXPECT_BYTES = declare("mbarrier_expect_bytes", "tma", _BARRIER, value("the number of bytes"))
MBARRIER_WAIT = declare("mbarrier_wait", "mbarrier", _BARRIER, value("the parity"))
_NAMED = value("the barrier's number"), constant("the number of threads", range(32, 1025, 32), "a multiple of 32")
NAMED_BARRIER = declare("named_barrier", "named_barriers", *_NAMED)
NAMED_BARRIER_ARRIVE = declare("named_barrier_arrive", "named_barriers", *_NAMED)
CLUSTER_SYNC = declare("cluster_sync", "clusters")
STORE_IN = declare(
    "store_in",
    "clusters",
    element("its destination", _SHARED, ("float32", "float64", "int32", "int64", "uint32", "uint64")),
    value("the block's rank"),
    lambda call, position: value("the value", call.args[0].buffer.dtype)(call, position),  # type: ignore[attr-defined]
    more=_BARRIER,
)
SYNC_GRID = declare("sync_grid", "cooperative_launch")
CLUSTER_RANK = declare("cluster_rank", "clusters", result=INT32, effects=READS_MEMORY)
ELECT = declare("elect", "elect", result=BOOL)
FENCE_PROXY_ASYNC = declare("fence_proxy_async", "tma")
SETMAXNREG = declare(
    "setmaxnreg",
    "setmaxnreg",
    constant("its direction", ("inc", "dec")),
    constant("the number of registers", range(24, 257, 8), "a multiple of 8 from 24 to 256"),
)

# The tensor memory accelerator (TMA).


def tensor_map_parts(call: Call) -> tuple[Sequence[Expr], Sequence[Expr], Sequence[Expr]]:
    """The shape, the strides of all axes but the last, and the box."""
    rank = (len(call.args) - 1) // 3
    return call.args[2 : 2 + rank], call.args[2 + rank : 1 + 2 * rank], call.args[1 + 2 * rank :]


def _check_tensor_map(call: Call) -> None:
    shape, _, box = tensor_map_parts(call)
    if (len(call.args) - 1) % 3 or not 1 <= len(shape) <= MAX_TENSOR_AXES:
        raise TirError(
            f"a tensor map has 1 to {MAX_TENSOR_AXES} axes, each with a size and a box, and all but the last a stride",
            call,
        )
    sides, dtype, swizzle = (
        [ops.constant_value(side) or 0 for side in box],
        type_of(call.args[0]),
        ops.constant_value(call.args[1]),
    )
    assert dtype is not None
    if not all(1 <= side <= 256 for side in sides):
        raise TirError(f"the sides of a tensor map's box are constants from 1 to 256, not {list(box)}", call)
    row = sides[-1] * dtype.bytes
    if dtype.is_packed:
        raise TirError(f"a tensor map cannot have elements of {dtype}", call, "map a view of the memory as uint8")
    if dtype.lanes > 1 or row % 16 or (swizzle and row != swizzle):
        expected = f"the {swizzle} of its swizzle" if swizzle else "a multiple of 16"
        raise TirError(f"a row of this tensor map's box has {row} bytes of {dtype}, and must have {expected}", call)


def _spell_tensor_map(texts: list[str]) -> list[str]:
    rank = (len(texts) - 1) // 3
    parts = texts[2 : 2 + rank], texts[2 + rank : 1 + 2 * rank], texts[1 + 2 * rank :]
    return [texts[0], *map(_listed, parts), f"swizzle={texts[1]}"]


def _tensor_map(call: Call, position: int) -> None:
    given = call.args[position]
    if not (isinstance(given, Var) and given.scope == TENSOR_MAP_SCOPE):
        raise _refuse(call, position, "a tensor map", "in host code, write `name = T.tensor_map(...)`")


TENSOR_MAP = declare(
    "tensor_map",
    "tma",
    element("the tensor's first element", ("global",)),
    constant("the swizzle", SWIZZLES),
    more=value("a size or a stride", INT64),
    also=_check_tensor_map,
    result=HANDLE,
    effects=MAY_TRAP,
    spell=_spell_tensor_map,
    is_for_host=True,
)


def _multicast(call: Call, position: int) -> None:
    value("`multicast`")(call, position)
    if (ops.constant_value(call.args[position]) or 0) not in range(1 << 8):
        raise _refuse(call, position, "a mask with a bit for each block of the cluster as `multicast`")


TMA_LOAD = declare(
    "tma_load",
    "tma",
    element("its destination", _SHARED),
    _tensor_map,
    _BARRIER,
    _multicast,
    more=value("a coordinate"),
    also=same_type(0, 1),
    reads_only=(1,),
    spell=lambda texts: [*texts[:2], _listed(texts[4:]), texts[2], *[f"multicast={texts[3]}"] * (texts[3] != "0")],
)


def is_tma_add(call: Call) -> bool:
    """Whether a `tma_store` adds, in which case "add" follows its coordinates."""
    return isinstance(call.args[-1], StringImm)


def _coordinate_or_reduction(call: Call, position: int) -> None:
    is_reduction = 2 < position == len(call.args) - 1 and is_tma_add(call)
    (constant("`reduce`", ("add",)) if is_reduction else value("a coordinate"))(call, position)
    if is_reduction:
        element("the source of a sum", _SHARED, TMA_ADD_TYPES)(call, 0)


def _spell_tma_store(texts: list[str]) -> list[str]:
    options = [f"reduce={texts.pop()}"] if texts[-1] == '"add"' else []
    return [texts[1], _listed(texts[2:]), texts[0], *options]


TMA_STORE = declare(
    "tma_store",
    "tma",
    element("its source", _SHARED),
    _tensor_map,
    more=_coordinate_or_reduction,
    also=same_type(0, 1),
    reads_only=(0,),
    spell=_spell_tma_store,
)
_GROUPS = constant("the number of groups that may stay pending", range(8), "0 to 7")
TMA_COMMIT = declare("tma_commit", "tma")
TMA_WAIT = declare("tma_wait", "tma", _GROUPS)
TMA_WAIT_COMPLETE = declare("tma_wait_complete", "tma", _GROUPS)
MULTIPROCESSOR_COUNT = declare(
    "multiprocessor_count", "multiprocessor_count", result=INT32, effects=MAY_TRAP, is_for_host=True
)

# Warpgroup MMA.
_OFFSETS = range(0, 1 << 18, 16)
_WGMMA_OPERANDS = tuple(dict.fromkeys(a for a, _, _ in WGMMA_PRODUCTS))


def _check_transpose(call: Call) -> None:
    if ops.constant_value(call.args[4]) and (dtype := type_of(call.args[0])) not in HALVES:
        hint = "lay it out in shared memory with k as its last axis"
        raise TirError(
            f"T.wgmma can read only a matrix of 16-bit values transposed, and this holds {dtype}", call, hint
        )


WGMMA_DESCRIPTOR = declare(
    "wgmma_descriptor",
    "wgmma",
    element("the matrix's first element", _SHARED, _WGMMA_OPERANDS),
    constant("the leading offset", _OFFSETS, "a multiple of 16 bytes"),
    constant("the stride offset", _OFFSETS, "a multiple of 16 bytes"),
    constant("the swizzle", SWIZZLES),
    constant("`transpose`", (0, 1), "a bool"),
    also=_check_transpose,
    result=UINT64,
    effects=READS_MEMORY,  # So that it stays in the call that uses it, where its type can be seen.
    reads_only=(0,),
)


def is_descriptor(operand: Expr) -> bool:
    return isinstance(operand, Call) and operand.op is WGMMA_DESCRIPTOR


def _descriptor(call: Call, position: int) -> None:
    if not is_descriptor(call.args[position]):
        raise _refuse(
            call,
            position,
            "T.wgmma_descriptor(...) as a matrix in shared memory",
            "write it in the call, or name it with T.meta_var",
        )


def _descriptor_or_fragment(call: Call, position: int) -> None:
    is_fragment = isinstance(call.args[position], AddressOf)
    (element("operand A, if not a descriptor", _LOCAL) if is_fragment else _descriptor)(call, position)


def _check_product(call: Call) -> None:
    c, a, b = map(type_of, call.args[:3])
    if (a, b, c) not in WGMMA_PRODUCTS:
        allowed = ", ".join("{} x {} into {}".format(*each) for each in WGMMA_PRODUCTS if each[1] == b)
        raise TirError(f"T.wgmma cannot multiply {a} x {b} into {c}: it takes {allowed}", call)
    if c is INT32:
        constant("n", WGMMA_INTEGER_COLUMNS, "for integers 8, 24 or a multiple of 16")(call, 3)


WGMMA = declare(
    "wgmma",
    "wgmma",
    element("the accumulator", _LOCAL),
    _descriptor_or_fragment,
    _descriptor,
    constant("n", range(8, 257, 8), "a multiple of 8 up to 256"),
    value("`accumulate`", BOOL),
    also=_check_product,
    reads_only=(1,),
)
WGMMA_FENCE = declare("wgmma_fence", "wgmma")
WGMMA_COMMIT = declare("wgmma_commit", "wgmma")
WGMMA_WAIT = declare("wgmma_wait", "wgmma", _GROUPS)
