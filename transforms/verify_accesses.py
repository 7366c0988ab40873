"""Refuse an access that is proved to be out of bounds, or to read uninitialised memory."""

from collections.abc import Callable, Container, Iterator, Mapping

from tir.analysis.accesses import Access, Guard, Loop, loops_of
from tir.analysis.dependence import may_meet
from tir.analysis.empty_reductions import with_empty_inits
from tir.analysis.out_of_bounds import StrictAccessFinder, find_overrun
from tir.analysis.pointers import size_in_bytes, untyped
from tir.analysis.symbols import defined_symbols, variables
from tir.analysis.tile_kernels import EffectFinder
from tir.arith import Analyzer, simplify
from tir.errors import TirError
from tir.ir import (
    Allocate, Bind, BufferStore, Call, DeviceRegion, Expr, IRModule, MatchBuffer, PrimFunc, Symbol, Var, ops, rewrite,
    seq, substitute, walk,
)  # fmt: skip
from tir.ir.function import IN_BOUNDS
from tir.ir.intrinsics import ATOMICS
from tir.ir.tiles import Gemm, is_fragment, is_tile_kernel
from tir.transforms.base import prim_func_pass
from tir.transforms.insert_checks import unsealed
from tir.transforms.lower_blocks import lower_views

# With more writes than this to one buffer, only their order is looked at, and not their elements.
_MAX_WRITES = 8


@prim_func_pass
def VerifyBounds(func: PrimFunc) -> PrimFunc:
    """An index that depends on data, or that is wrong for some sizes only, is left for InsertChecks."""
    if func.attrs.get(IN_BOUNDS) is True:
        return func
    overrun = find_overrun(func)
    if overrun is None and func.contains(MatchBuffer):
        # An index may be within its view, while the view sticks out of its source.
        overrun = find_overrun(lower_views(func))
    if overrun is None:
        return unsealed(func)
    buffer, reached = overrun.buffer, overrun.reached
    if overrun.axis is None:
        size = simplify(size_in_bytes(buffer))
        problem = f"it starts at byte {untyped(reached)} of `{buffer.name}`, which has {untyped(size)}"
    else:
        which = f"index along axis {overrun.axis}" if len(buffer.shape) > 1 else "index"
        problem = f"its {which} reaches {reached}, and the shape of `{buffer.name}` is {buffer.shape}"
    indices = " and ".join(f"`{var.name}` is {value}" for var, value in overrun.iteration.items())
    raise TirError(
        f"this access is out of bounds: {f'when {indices}, ' if indices else ''}{problem}",
        overrun.access.node,
        "indices run from 0 to one less than the size: shorten the loop, or guard the access with a condition",
    )


@prim_func_pass
def VerifyInitialized(func: PrimFunc, mod: IRModule) -> PrimFunc:
    """An uninitialised read would get whatever an earlier call left there.

    The first and the last iteration of the loops around each read are tried. One that the data decide is for
    "cuda-sim" to find.
    """
    # Tile programs often read padding that they mask later, so of their tiles only accumulators are held to this.
    kernels = list(filter(is_tile_kernel, walk(func, DeviceRegion)))
    for kernel in kernels:
        _verify_accumulators(kernel)
    tiles = {each.data for kernel in kernels for each in walk(kernel, Allocate)}
    scratch = {each.data for each in walk(func, Allocate)} - tiles
    if not scratch or func.attrs.get(IN_BOUNDS) or (func.target and not func.target.has_checks):
        return func
    accesses = [each for each in StrictAccessFinder(mod).find(with_empty_inits(func).body) if each.root in scratch]
    writes: dict[Var, list[tuple[int, Access]]] = {root: [] for root in scratch}
    updates = {call.args[0] for call in walk(func, Call) if call.op in ATOMICS and call.op.name != "atomic_exchange"}
    accesses = [each._replace(is_write=False) if each.node in updates else each for each in accesses]
    for position, access in enumerate(accesses):
        writes[access.root] += [(position, access)] * access.is_write
    # A copy or a let may take in the padding of a tile, which was never written and which nothing uses.
    copies = {store.value for store in walk(func, BufferStore) if store.buffer.data in scratch}
    copies.update(let.value for let in walk(func, Bind))
    inner = defined_symbols(func.body)
    for position, read in enumerate(accesses):
        if read.buffer is None or read.is_write:
            continue
        own = writes[read.root]
        by_element = bool(read.indices) and read.node not in copies and len(own) <= _MAX_WRITES
        if not by_element and own and own[0][0] < position:
            continue
        for corner in _corners(read, inner):
            if not any(_may_reach(write, at < position, read, corner, inner) for at, write in own):
                hint = "a buffer that the program allocates is uninitialised: fill it first"
                raise TirError(f"`{read.buffer.name}` is read before anything has written it", read.node, hint)
    return func


def _verify_accumulators(kernel: DeviceRegion) -> None:
    adding = [gemm for gemm in walk(kernel, Gemm) if ops.constant_value(gemm.clear) == 0 and is_fragment(gemm.c.buffer)]
    if not adding:
        return
    others = rewrite(kernel, {Gemm: lambda gemm: seq() if gemm in adding else gemm})
    written = EffectFinder(kernel).of(others).writes
    for gemm in (each for each in adding if each.c.buffer.data not in written):
        hint = "call T.clear first, or pass clear_accum"
        raise TirError(f"`{gemm.c.buffer.name}` is read before anything has written it", gemm, hint)


def _corners(read: Access, inner: Container[Symbol]) -> Iterator[dict[Var, Expr]]:
    """Values of the loops' variables at which the read is sure to happen, if those loops run at all."""
    loops, guards = loops_of(read.context), [fact for fact in read.context if isinstance(fact, Guard)]
    for loop in loops:
        is_fixed = not any(var in inner for var in variables(loop.start, loop.stop))
        if not is_fixed or ops.constant_value(simplify(loop.start < loop.stop)) == 0:
            return
    analyzer = Analyzer()
    analyzer.assume(ops.all_of(loop.start < loop.stop for loop in loops if guards))
    firsts = {loop.var: loop.start for loop in loops}
    lasts = {loop.var: loop.stop - ops.const(1, loop.var.dtype) for loop in loops}
    for corner in (firsts, lasts) if loops else (firsts,):
        if all(analyzer.truth(simplify(substitute(each.condition, corner))) is each.is_true for each in guards):
            yield corner


def _may_reach(
    write: Access, is_above: bool, read: Access, corner: Mapping[Var, Expr], inner: Container[Symbol]
) -> bool:
    shared = [loop for loop in loops_of(write.context) if loop.var in corner]
    if not (is_above or shared):
        return False

    def comes_first(own: Callable[[Expr], Expr]) -> Expr:
        """In an earlier iteration of a loop around both, or in another thread."""
        is_before = ops.as_expr(is_above)
        for loop in reversed(shared) if not is_above else ():
            differs = _precedes(loop, own(loop.var), read.root.scope == "local")
            is_before = ops.logical_or(differs, ops.logical_and(own(loop.var) == loop.var, is_before))
        return ops.all_of([*(var == value for var, value in corner.items()), is_before])

    return may_meet(read, write, comes_first, lambda var: var not in inner)


def _precedes(loop: Loop, other: Expr, is_per_thread: bool) -> Expr:
    if loop.axis is None:
        return other < loop.var
    return ops.as_expr(False) if is_per_thread and not loop.axis.is_virtual else other != loop.var
