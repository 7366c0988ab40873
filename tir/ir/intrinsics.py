"""The record of an op, and the ops that reach memory, other threads or the runtime.

The math ops are declared in `tir.ir.math_ops`, and the GPU's instructions in `tir.ir.ptx` and `tir.ir.mma`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tir.errors import TirError
from tir.ir.dtype import BOOL, FLOAT_NAMES, HANDLE, INT32, INT64, UINT8, UINT32, VOID, DType
from tir.ir.meaning import Operation
from tir.ir.node import HAS_EFFECT, READS_MEMORY

if TYPE_CHECKING:
    from tir.ir.expr import Expr

# From the operands' types and the type that the call states, to the result's type. None refuses the operands.
Rule = Callable[[Sequence[DType], DType], DType | None]

_OPAQUE_EFFECTS = READS_MEMORY | HAS_EFFECT

INTRINSICS: dict[str, "Intrinsic"] = {}


@dataclass(eq=False)
class Intrinsic:
    """All that the parser, the printer, the constant folder, the interpreter and the back ends know of one op."""

    name: str
    takes: str  # What the rule accepts, in words.
    rule: Rule
    effects: int = 0
    states_type: bool = False  # The operands don't decide the result's type, so script writes it first.
    check: Callable[[Any], None] | None = None  # Given the call, it refuses what the types alone do not show.
    spell: Callable[[list[str]], list[str]] | None = None  # The arguments in script, from the operands' texts.
    reads_only: tuple[int, ...] = ()  # The positions of the pointers that it does not write through.
    feature: str | None = None  # What a GPU must have to run it, as `tir.ir.target` names that.
    is_for_host: bool = False  # Though it needs a GPU.

    expansion: Callable[..., "Expr"] | None = None  # The same in simpler ops, so that no back end needs to know it.

    # These describe a math op, which is pure and applies to a vector lane by lane.
    arity: int = 0
    compute: Operation | None = None  # Its meaning, on NumPy values. Narrow floats are computed in float32,
    compute_narrow: Operation | None = None  # unless this is given.
    libm: str | None = None  # Its C function for double. The one for float ends in "f".
    folds_floats: bool = False  # Every digit is defined. Otherwise a float constant is left to the target's library.
    is_elementwise: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.is_elementwise = self.compute is not None
        INTRINSICS[self.name] = self

    def result_type(self, operands: Sequence[DType], stated: DType = VOID) -> DType:
        result = self.rule(operands, stated)
        if result is None:
            raise TirError(f"T.{self.name} takes {self.takes}, but got ({', '.join(operands)})")
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


class Foreign(Intrinsic):
    """An intrinsic of another runtime or of other hardware. Script can hold it, with any operands, but nothing runs it.

    Any text can make one, so it is known by its name and stays out of the table that all programs share.
    """

    def __post_init__(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Foreign) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


def named(name: str) -> Intrinsic:
    """The intrinsic of tir's that has this name, or else a foreign one."""
    return INTRINSICS.get(name) or Foreign(
        name, "anything", lambda _, stated: stated, _OPAQUE_EFFECTS, states_type=True
    )


def _fixed(name: str, takes: str, operands: Sequence[DType], result: DType | None, effects: int = 0) -> Intrinsic:
    """An intrinsic with one signature. A `result` of None is stated by the call."""

    def rule(types: Sequence[DType], stated: DType) -> DType | None:
        return (result or stated) if list(types) == list(operands) else None

    return Intrinsic(name, takes, rule, effects, states_type=result is None)


def _same_size(types: Sequence[DType], stated: DType) -> DType | None:
    if len(types) != 1 or types[0].is_bool or stated.is_bool:
        return None
    return stated if types[0].width == stated.width else None


REINTERPRET = Intrinsic("reinterpret", "one value, not a bool, of the result's size", _same_size, states_type=True)
ASSUME = _fixed("assume", "a bool", [BOOL], VOID, HAS_EFFECT)
UNDEF = _fixed("undef", "no operand", [], None)

# Pointers.
IS_NULL = _fixed("isnullptr", "a pointer", [HANDLE], BOOL)
POINTER_ADD = _fixed("handle_add_byte_offset", "a pointer and an int64", [HANDLE, INT64], HANDLE)
STORE_NIBBLE = _fixed(
    "store_nibble",
    "the address of a byte, whether to store its high half, a uint8 below 16, and whether that must be atomic",
    [HANDLE, BOOL, UINT8, BOOL],
    VOID,
    _OPAQUE_EFFECTS,
)
TYPE_ANNOTATION = _fixed("type_annotation", "no operand", [], None)
ACCESS_PTR = Intrinsic(  # Its expansion is in `tir.ir.indexing`.
    "tvm_access_ptr",
    "a type annotation, a pointer, an offset, an extent and a mask",
    lambda types, stated: HANDLE if len(types) == 5 and types[1] is HANDLE and types[2].is_integer else None,
)

# Threads.
BARRIER = _fixed("tvm_storage_sync", "the name of a scope", [HANDLE], VOID, _OPAQUE_EFFECTS)
BARRIER_ANY = _fixed("syncthreads_or", "a bool", [BOOL], BOOL, _OPAQUE_EFFECTS)

# The arguments of a packed function: each takes the argument list and a position in it.
ARG_IS = _fixed("arg_is", "the arguments, a position and a trait or a type", [HANDLE, INT32, HANDLE], BOOL)
ARG_VALUE = _fixed("arg_value", "the arguments and a position", [HANDLE, INT32], None)
ARG_FIELD = _fixed("arg_field", "the arguments, a position and a field's name", [HANDLE, INT32, HANDLE], INT64)
ARG_OVERLAP = _fixed("arg_overlap", "the arguments, a position and a row of rules", [HANDLE, INT32, HANDLE], INT64)
ARG_SHAPE = _fixed("arg_shape", "the arguments, a position and an axis", [HANDLE, INT32, INT32], INT64)
ARG_STRIDE = _fixed("arg_stride", "the arguments, a position and an axis", [HANDLE, INT32, INT32], INT64)


def _is_word(dtype: DType) -> bool:
    return dtype.lanes == 1 and (dtype.is_integer or dtype.is_float or dtype.is_bool)


def _shuffle(types: Sequence[DType], stated: DType) -> DType | None:
    fits = len(types) == 4 and types[0] is UINT32 and _is_word(types[1]) and types[2] is types[3] is INT32
    return types[1] if fits else None


WARP_SHUFFLES = tuple(
    Intrinsic(
        f"tvm_warp_shuffle{kind}", "a uint32 mask, a scalar, an int32 lane and a width", _shuffle, _OPAQUE_EFFECTS
    )
    for kind in ("", "_up", "_down", "_xor")
)
ACTIVE_MASK = _fixed("tvm_warp_activemask", "no operand", [], UINT32, _OPAQUE_EFFECTS)
WARP_ALL, WARP_ANY, WARP_BALLOT = (
    _fixed(f"warp_{name}", "a bool and a uint32 mask", [BOOL, UINT32], result, _OPAQUE_EFFECTS)
    for name, result in (("all", BOOL), ("any", BOOL), ("ballot", UINT32))
)
WARP_MATCH = Intrinsic(
    "warp_match",
    "an integer and a uint32 mask",
    lambda types, _: (
        UINT32 if len(types) == 2 and types[0].is_integer and types[0].lanes == 1 and types[1] is UINT32 else None
    ),
    _OPAQUE_EFFECTS,
)
WARP_VOTES = (WARP_ALL, WARP_ANY, WARP_BALLOT, WARP_MATCH)
WARP_EXCHANGES = (*WARP_SHUFFLES, *WARP_VOTES)  # They need the other lanes, but touch and order no memory.


def _check_lanes(atomic: Any) -> None:
    lanes = max((index.dtype.lanes for index in getattr(atomic.args[0], "indices", ())), default=1)
    if lanes != atomic.dtype.lanes:
        raise TirError(f"T.{atomic.op.name} is given a value of {atomic.dtype.lanes} lanes for a place of {lanes}")


def _spell_place(texts: list[str]) -> list[str]:
    """As an element, since `T.address_of` would keep only the first lane."""
    place = texts[0].removeprefix("T.address_of(")
    return texts if place == texts[0] else [place[:-1], *texts[1:]]


def _atomic(name: str, values: int, floats: Sequence[str] = ()) -> Intrinsic:
    allowed = ("int32", "uint32", "int64", "uint64", *floats)

    def rule(types: Sequence[DType], stated: DType) -> DType | None:
        fits = len(types) == 1 + values and types[0] is HANDLE and types[-1] is types[1]
        return types[1] if fits and (types[1].element if name == "add" else types[1]) in allowed else None

    takes = f"an address and a value of type {', '.join(allowed)}"
    return Intrinsic(f"atomic_{name}", takes, rule, _OPAQUE_EFFECTS, check=_check_lanes, spell=_spell_place)


ATOMIC_ADD = _atomic("add", 1, [name for name in FLOAT_NAMES if DType(name).bits >= 16])
ATOMICS = (
    ATOMIC_ADD,
    *(_atomic(name, 1, ("float32", "float64")) for name in ("min", "max", "exchange")),
    *(_atomic(name, 1) for name in ("and", "or", "xor")),
    _atomic("cas", 2),
)
FENCE = _fixed("memory_fence", "the name of a scope", [HANDLE], VOID, _OPAQUE_EFFECTS)
LOAD_ACQUIRE = Intrinsic(
    "load_acquire",
    "the address of a 32- or 64-bit scalar",
    lambda types, stated: stated if list(types) == [HANDLE] and _is_word(stated) and stated.bits >= 32 else None,
    _OPAQUE_EFFECTS,
    states_type=True,
)
STORE_RELEASE = Intrinsic(
    "store_release",
    "an address and a 32- or 64-bit scalar",
    lambda types, _: (
        VOID if len(types) == 2 and types[0] is HANDLE and _is_word(types[1]) and types[1].bits >= 32 else None
    ),
    _OPAQUE_EFFECTS,
)
ORDERED_ACCESSES = (*ATOMICS, LOAD_ACQUIRE, STORE_RELEASE)


def _named_call(types: Sequence[DType], stated: DType) -> DType | None:
    return stated if types and types[0] is HANDLE else None


# Even a pure external function stays where it is written: it may exist on the host or on the device alone.
CALL_EXTERN = Intrinsic("call_extern", "a name and arguments", _named_call, _OPAQUE_EFFECTS, states_type=True)
CALL_PURE_EXTERN = Intrinsic("call_pure_extern", "a name and arguments", _named_call, READS_MEMORY, states_type=True)

MAX_PRINTED = 26  # CUDA's printf takes 32 values, of which six say the block and the thread.


def _check_print(call: Any) -> None:
    numbers = [each for each in call.args if not isinstance(getattr(each, "value", None), str)]
    for each in numbers:
        if not (each.dtype.is_bool or each.dtype.is_integer or each.dtype.element in ("float32", "float64")):
            raise TirError(f"T.print takes numbers and strings, but `{each}` is {each.dtype}", call)
    if sum(each.dtype.lanes for each in numbers) > MAX_PRINTED:
        raise TirError(f"T.print takes at most {MAX_PRINTED} numbers for one line", call, "print them as a buffer")


# One line, of its operands with nothing between them. `tir.extern.printing` makes and expands it.
PRINT = Intrinsic(
    "print", "anything", lambda *_: VOID, _OPAQUE_EFFECTS, check=_check_print, spell=lambda texts: [*texts, 'sep=""']
)


# The foreign ones that `T` names, with the type that a call has unless it says otherwise. For None, it must say.
FOREIGN_NAMES: dict[str, DType | None] = {
    **dict.fromkeys(
        """call_packed call_cpacked call_packed_lowered call_cpacked_lowered tvm_call_packed tvm_call_cpacked
        tvm_call_packed_lowered tvm_call_cpacked_lowered tvm_call_trace_packed tvm_check_return tvm_struct_set
        anylist_resetitem anylist_setitem_call_packed anylist_setitem_call_cpacked TVMBackendFreeWorkspace""".split(),
        INT32,
    ),
    **dict.fromkeys(
        """lookup_param tvm_tuple tvm_stack_alloca tvm_stack_make_array tvm_stack_make_shape tvm_throw_last_error
        tvm_context_id tvm_static_handle anylist_getitem
        TVMBackendAllocWorkspace tvm_fill_fragment tvm_load_matrix_sync tvm_store_matrix_sync tvm_mma_sync
        tvm_bmma_sync make_filled_simdgroup_matrix simdgroup_load simdgroup_store
        simdgroup_multiply_accumulate""".split(),
        HANDLE,
    ),
    **dict.fromkeys(
        """ptx_commit_group ptx_wait_group ptx_cp_async_barrier ptx_init_barrier_thread_count ptx_arrive_barrier
        ptx_arrive_barrier_expect_tx ptx_wait_barrier create_barriers tvm_global_barrier_kinit""".split(),
        VOID,
    ),
    **dict.fromkeys(("tvm_struct_get", "vscale", "llvm_lookup_intrinsic_id"), INT32),
    **dict.fromkeys(
        """call_llvm_intrin call_llvm_pure_intrin ptx_mma ptx_mma_sp ptx_ldmatrix ptx_cp_async ptx_cp_async_bulk
        ptx_ldg32 mma_store mma_fill get_active_lane_mask""".split()
    ),
}
