"""tir.Schedule. Each method finds what its handles stand for, and applies a primitive whole or not at all."""

import functools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar, overload

from tir.analysis.blocks import paddings_of
from tir.analysis.launch import SHARED_SCOPES, WARP_SCOPE
from tir.analysis.tile_patterns import TILE_OPS
from tir.errors import ScheduleError, TirError, did_you_mean, entry_point
from tir.ir import Block, Buffer, Expr, For, ForKind, IRModule, PrimFunc, ThreadAxis, Var, ops
from tir.ir.function import as_attribute
from tir.schedule import (
    block_layout, blockize, caching, compute_at, concurrency, inlining, layout, loops, reductions, reindexing, sampling,
    tensorize,
)  # fmt: skip
from tir.schedule.dependences import conflicting
from tir.schedule.padding import decompose_padding, pad_einsum
from tir.schedule.scheduled_func import Refusal, ScheduledFunc, writes_among
from tir.schedule.state import BlockRV, LoopRV, ModuleState, StmtSRef, block_handle, buffer_of, integer, loop_handle
from tir.schedule.trace import Arguments, InstructionKind, Trace, with_sampled_values
from tir.tvm_intrinsics.registry import TensorIntrin

P = ParamSpec("P")
R = TypeVar("R")

BlockLike: TypeAlias = BlockRV | str
BufferLike: TypeAlias = int | str | Buffer

_SCOPES = ("global", "local", *SHARED_SCOPES, WARP_SCOPE, "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator")
# What `sample_compute_location` gives for the places that are not loops.
_PLACES = {sampling.AT_ROOT: LoopRV(name="root"), sampling.INLINED: LoopRV(name="inlined")}


def _choice(value: Any, known: Sequence[str], what: str) -> str:
    if not isinstance(value, str) or value not in known:
        hint = did_you_mean(str(value), known) or f"choose from {', '.join(known)}"
        raise ScheduleError(f"{value!r} is not {what}", hint=hint)
    return value


def _scope(value: Any) -> str:
    return _choice(value, _SCOPES, "a scope")


def _factor(value: Any) -> Expr | None:
    return value if value is None or isinstance(value, Expr) else ops.as_expr(integer(value, "a factor"))


def _key(value: Any) -> str:
    """The key of an annotation, as it is held."""
    if not isinstance(value, str):
        raise ScheduleError(f"the key of an annotation is a string, not {value!r}")
    (key,) = as_attribute({value: None})
    return str(key)


def _listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise ScheduleError(f"{what} must be a list, not {value!r}")
    return list(value)


Method: TypeAlias = Callable[Concatenate["Schedule", P], R]


def _primitive(method: Method[P, R], is_pure: bool = False) -> Method[P, R]:
    """Mark a method that the trace records. What the language refuses in its arguments is a ScheduleError."""
    kind = InstructionKind(method, is_pure)

    @functools.wraps(method)
    def attempt(self: "Schedule", /, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments, self._decision = Arguments(args, kwargs, self._sampled), None
        try:
            result = method(self, *arguments.args, **arguments.kwargs)
        except ScheduleError:
            raise
        except TirError as error:
            raise ScheduleError(error.message, error.span, error.hint) from None
        self._trace.append(arguments.instruction(kind, result), self._decision)
        return result

    return entry_point(attempt)


def _query(method: Method[P, R]) -> Method[P, R]:
    """The same for one that leaves the program as it is."""
    return _primitive(method, is_pure=True)


class Schedule:
    """A module, and the primitives that rearrange its loops and blocks. `mod` is the module as it stands.

    A primitive either keeps the results of the program, or raises ScheduleError and changes nothing. With a
    `debug_mask` other than "none", the module is also verified after each. `seed` fixes what the sampling primitives
    draw. TVM's other options have no effect.
    """

    @entry_point
    def __init__(
        self,
        mod: PrimFunc | IRModule,
        *,
        seed: int | None = None,
        debug_mask: str | int = "none",
        error_render_level: str = "detail",
        enable_check: bool = True,
    ) -> None:
        self._state = ModuleState(mod, verifies=debug_mask not in ("none", 0))
        self._trace, self._sampled = Trace(), dict[Var, int]()
        self._decision: Any = None  # That of the sampling primitive which is running.
        self.seed(seed)

    @property
    @entry_point
    def mod(self) -> IRModule:
        return self._state.module()

    @property
    def trace(self) -> Trace:
        """What has been done so far."""
        return Trace(self._trace.insts, self._trace.decisions)

    def show(self) -> None:
        self.mod.show()

    def copy(self) -> "Schedule":
        """A schedule that goes its own way from here. The handles so far work in both."""
        other = object.__new__(Schedule)
        other._state, other._trace, other._sampled = self._state.copy(), self.trace, dict(self._sampled)
        other.seed(self.fork_seed())
        return other

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Schedule":
        return self.copy()

    # Finding loops and blocks.

    @_primitive
    def work_on(self, func_name: str) -> None:
        """Choose the function in which blocks are looked up by name."""
        self._state.current = self._state.function(func_name)

    @property
    def func_working_on(self) -> str | None:
        """The name of that function, if it has been chosen or is the only one."""
        return self._state.current

    def remove_rv(self, rand_var: BlockRV | LoopRV | Var) -> None:
        """Give up a handle or a sampled number. Other handles to the same statement go on working."""
        self.get(rand_var)
        self._state.removed[id(rand_var)] = rand_var
        self._sampled = {var: value for var, value in self._sampled.items() if var is not rand_var}

    @_query
    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        return self._state.named(name, func_name)

    get_sblock = get_block

    @overload
    def get(self, handle: LoopRV) -> For: ...
    @overload
    def get(self, handle: BlockLike) -> Block: ...
    @overload
    def get(self, handle: Expr) -> int: ...
    @entry_point
    def get(self, handle: LoopRV | BlockLike | Expr) -> For | Block | int:
        """The statement that a handle stands for now, or the value of what has been sampled."""
        if not isinstance(handle, Expr):
            function, _, stmt = self._state.find(handle)
            return self._state.shown(function, stmt)
        return integer(with_sampled_values(handle, self._sampled), "what has been sampled in this schedule")

    @entry_point
    def get_sref(self, handle: LoopRV | BlockLike) -> StmtSRef:
        """The same statement as `stmt`, with the loop or the block around it as `parent`."""
        function, program, stmt = self._state.find(handle)
        found = None
        for each in program.path(stmt):
            if isinstance(each, For | Block):
                found = StmtSRef(self._state.shown(function, each), found)
        assert found is not None
        return found

    @_query
    def get_loops(self, block: BlockLike) -> list[LoopRV]:
        """The loops around a block, from the outermost one in the block that holds it."""
        function, program, stmt = self._state.block(block)
        return [loop_handle(function, loop) for loop in program.loops_around(stmt)]

    @_query
    def get_child_blocks(self, block_or_loop: BlockLike | LoopRV) -> list[BlockRV]:
        function, program, stmt = self._state.find(block_or_loop)
        children = [block for block in _children(program, stmt) if not self._state.is_replaced(function, block)]
        return [block_handle(function, block) for block in children]

    @_query
    def get_producers(self, block: BlockLike) -> list[BlockRV]:
        """The earlier blocks beside this one that write a buffer which it uses, in the order of its reads."""
        return self._neighbours(block, are_earlier=True)

    @_query
    def get_consumers(self, block: BlockLike) -> list[BlockRV]:
        """The later blocks beside this one that use a buffer which it writes."""
        return self._neighbours(block, are_earlier=False)

    def _neighbours(self, handle: BlockLike, are_earlier: bool) -> list[BlockRV]:
        function, program, block = self._state.block(handle)
        siblings = [block] if block is program.root else _children(program, program.scope(block))
        at, found = siblings.index(block), {}
        ranks = {region.buffer.data: rank for rank, region in enumerate(block.reads)} if are_earlier else {}
        for other in siblings[:at] if are_earlier else siblings[at + 1 :]:
            first, second = (other, block) if are_earlier else (block, other)
            pairs = conflicting(program.sites_in(first), program.sites_in(second))
            if shared := [a.access.root for a, _ in pairs if a.access.is_write]:
                found[other] = min(ranks.get(root, len(ranks)) for root in shared)
        return [block_handle(function, other) for other in sorted(found, key=found.__getitem__)]

    @_query
    def get_output_blocks(self, scope_block: BlockLike) -> list[BlockRV]:
        """The blocks at any depth inside a block that write a buffer from outside it."""
        function, program, scope = self._state.block(scope_block)
        lasting = [site for site in writes_among(program.sites) if scope not in program.homes.get(site.access.root, ())]
        found = [block for block in program.blocks_in(scope) if any(block in site.path for site in lasting)]
        return [block_handle(function, block) for block in found if not self._state.is_replaced(function, block)]

    # Sampling. A sampled number is a variable, which any primitive takes in place of an integer.

    def seed(self, seed: int | None) -> None:
        """None, or TVM's -1, leaves it to the operating system."""
        self._random = random.Random(None if seed in (None, -1) else integer(seed, "the seed"))

    def fork_seed(self) -> int:
        """A seed for another schedule."""
        return self._random.randrange(1, 2**31)

    @entry_point
    def resampled(self, seed: int | None = None) -> "Schedule":
        """A schedule of the same module by the same primitives, in which every decision is drawn anew."""
        other = Schedule(self._state.original, seed=self.fork_seed() if seed is None else seed)
        Trace(self._trace.insts).apply_to_schedule(other)
        return other

    def _variable_for(self, value: Any) -> Var:
        self._sampled[var := Var(f"v{len(self._sampled)}")] = integer(value, "a candidate")
        return var

    @_query
    def sample_categorical(self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None) -> Var:
        """One of the candidates, each as likely as its weight says. The decision is its position."""
        self._decision = sampling.categorical(self._random, candidates, probs, decision)
        return self._variable_for(candidates[self._decision])

    @_query
    def sample_perfect_tile(
        self, loop: LoopRV, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
    ) -> list[Var | None]:
        """`n` factors that split a loop with no tail. For a symbolic extent they are None, and then ones."""
        _, program, stmt = self._state.loop(loop)
        limits = integer(n, "`n`"), integer(max_innermost_factor, "`max_innermost_factor`")
        extent = program.algebra.poly(stmt.extent).constant
        self._decision = sampling.perfect_tile(self._random, extent, *limits, decision)
        return [None if factor < 0 else self._variable_for(factor) for factor in self._decision]

    @_query
    def sample_compute_location(self, block: BlockLike, decision: int | None = None) -> LoopRV:
        """A place for `compute_at`: a loop of the block's first consumer, where the block is now, or inlined."""
        function, program, stmt = self._state.block(block)
        consumer = next((self._state.block(each)[2] for each in self._neighbours(block, are_earlier=False)), None)
        self._decision, loop = sampling.compute_location(self._random, program, stmt, consumer, decision)
        return LoopRV(**vars(_PLACES[self._decision])) if loop is None else loop_handle(function, loop)

    @_primitive
    def enter_postproc(self) -> None:
        """Mark where a replay with `remove_postproc` stops."""

    # Loops.

    @_primitive
    def split(
        self,
        loop: LoopRV,
        factors: Sequence[int | Expr | None],
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRV]:
        """Make a loop of each factor. One may be None, and is worked out. Iterations past the end are guarded."""
        function, program, stmt = self._state.loop(loop)
        if isinstance(factors, str | Expr) or not isinstance(factors, Iterable):
            raise ScheduleError(f"`factors` must be a list, such as [None, 32], not {factors!r}", stmt)
        sizes = [_factor(factor) for factor in factors]
        result, parts = loops.split(program, stmt, sizes, preserve_unit_iters, disable_predication)
        self._state.commit(function, result)
        return [loop_handle(function, part) for part in parts]

    def _loops(self, handles: Sequence[LoopRV]) -> tuple[str, ScheduledFunc, list[For]]:
        if not handles:
            raise ScheduleError("this primitive needs at least one loop")
        function, program, _ = self._state.loop(handles[0])
        return function, program, [self._state.loop(handle, function)[2] for handle in handles]

    @_primitive
    def fuse(self, *nested: LoopRV, preserve_unit_iters: bool = True) -> LoopRV:
        """Make one loop of several, each of which holds just the next."""
        function, program, stmts = self._loops(nested)
        return self._state.commit_loop(function, *loops.fuse(program, stmts, preserve_unit_iters))

    @_primitive
    def reorder(self, *ordered_loops: LoopRV) -> None:
        """Put loops of one nest in this order, in the places that they have now."""
        if ordered_loops:
            function, program, stmts = self._loops(ordered_loops)
            self._state.commit(function, loops.reorder(program, stmts))

    @_primitive
    def merge(self, *siblings: LoopRV) -> LoopRV:
        """Make one loop that runs the bodies of several with the same bounds."""
        function, program, stmts = self._loops(siblings)
        return self._state.commit_loop(function, *loops.merge(program, stmts))

    @_primitive
    def add_unit_loop(self, block_or_loop: BlockLike | LoopRV) -> LoopRV:
        """Put a loop of one iteration around a block or a loop."""
        function, program, stmt = self._state.find(block_or_loop)
        return self._state.commit_loop(function, *loops.add_unit_loop(program, stmt))

    def _set_kind(self, loop: LoopRV, kind: ForKind, axis: ThreadAxis | None = None) -> None:
        function, program, stmt = self._state.loop(loop)
        self._state.commit(function, concurrency.set_kind(program, stmt, kind, axis))

    @_primitive
    def parallel(self, loop: LoopRV) -> None:
        self._set_kind(loop, ForKind.PARALLEL)

    @_primitive
    def vectorize(self, loop: LoopRV) -> None:
        self._set_kind(loop, ForKind.VECTORIZED)

    @_primitive
    def unroll(self, loop: LoopRV) -> None:
        self._set_kind(loop, ForKind.UNROLLED)

    @_primitive
    def bind(self, loop: LoopRV, thread_axis: str) -> None:
        """Run a loop's iterations on "blockIdx.x", "threadIdx.y", "vthread.x" and so on."""
        axis = _choice(thread_axis, [axis.value for axis in ThreadAxis], "a thread axis")
        self._set_kind(loop, ForKind.THREAD, ThreadAxis(axis))

    # Copies.

    def _cache(
        self, block: BlockLike, side: str, which: BufferLike, scope: str, others: Sequence[BlockLike] | None
    ) -> BlockRV:
        function, program, stmt = self._state.block(block)
        listed = others if isinstance(others, Iterable) and not isinstance(others, str) else [others]
        consumers = [] if others is None else [self._state.block(other, function)[2] for other in listed]
        primitive = caching.cache_read if side == "read" else caching.cache_write
        result, copy = primitive(program, stmt, buffer_of(stmt, side, which), _scope(scope), consumers)
        return self._state.commit_block(function, result, copy)

    @_primitive
    def cache_read(
        self,
        block: BlockLike,
        read_buffer_index: BufferLike,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Add a block that copies an input to other memory, from which its readers then take it."""
        return self._cache(block, "read", read_buffer_index, storage_scope, consumer_blocks)

    @_primitive
    def cache_write(
        self,
        block: BlockLike,
        write_buffer_index: BufferLike,
        storage_scope: str,
        consumer_blocks: Sequence[BlockLike] | None = None,
    ) -> BlockRV:
        """Have a block write to other memory, and add a block that copies the result to its place."""
        return self._cache(block, "write", write_buffer_index, storage_scope, consumer_blocks)

    @_primitive
    def cache_inplace(self, block: BlockLike, read_buffer_index: BufferLike, storage_scope: str) -> list[BlockRV]:
        """Have a block update a copy of a buffer. Gives the two new blocks, which fill it and write it back."""
        function, program, stmt = self._state.block(block)
        buffer, scope = buffer_of(stmt, "read", read_buffer_index), _scope(storage_scope)
        result, copies = caching.cache_inplace(program, stmt, buffer, scope)
        self._state.commit(function, result)
        return [block_handle(function, copy) for copy in copies]

    @_primitive
    def reindex(self, block: BlockLike, buffer: tuple[str, int] | str | Buffer) -> BlockRV:
        """Add a copy of an operand that the block then indexes by its axes alone."""
        function, program, stmt = self._state.block(block)
        found = _operand(stmt, buffer)
        is_write = any(site.access.is_write and site.access.buffer is found for site in program.sites_in(stmt))
        return self._state.commit_block(function, *reindexing.reindex(program, stmt, found, is_write))

    def _reindex_cache(
        self, block: BlockLike, side: str, which: BufferLike, scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        function, program, stmt = self._state.block(block)
        buffer, scope = buffer_of(stmt, side, which), _scope(scope)
        result, copy = reindexing.reindex_cache(program, stmt, buffer, side == "write", scope, index_map)
        return self._state.commit_block(function, result, copy)

    @_primitive
    def reindex_cache_read(
        self, block: BlockLike, read_buffer_index: BufferLike, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """As `cache_read` for this block alone, which finds its element of the copy at `index_map(*axes)`."""
        return self._reindex_cache(block, "read", read_buffer_index, storage_scope, index_map)

    @_primitive
    def reindex_cache_write(
        self, block: BlockLike, write_buffer_index: BufferLike, storage_scope: str, index_map: Callable[..., Any]
    ) -> BlockRV:
        """As `cache_write`, to a copy in which the block's element is at `index_map(*axes)`."""
        return self._reindex_cache(block, "write", write_buffer_index, storage_scope, index_map)

    # Iteration domains.

    @_primitive
    def transform_block_layout(self, block: BlockLike, index_map: Callable[..., Any]) -> None:
        """Give a block the axes `index_map(*axes)`, and a new loop for each."""
        function, program, stmt = self._state.block(block)
        self._state.commit(function, block_layout.transform_block_layout(program, stmt, index_map))

    @_primitive
    def pad_einsum(self, block: BlockLike, padding: Sequence[int]) -> None:
        """Round the extent of each axis up to a multiple of its entry, on copies that are padded with zeros."""
        function, program, stmt = self._state.block(block)
        multiples = [integer(each, "a multiple") for each in _listed(padding, "`padding`")]
        self._state.commit(function, pad_einsum(program, stmt, multiples))

    @_primitive
    def decompose_padding(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Have a new block before `loop` write the padding value everywhere, and `block` write only the rest."""
        function, program, target = self._state.loop(loop)
        result, fill = decompose_padding(program, self._state.block(block, function)[2], target)
        return self._state.commit_block(function, result, fill)

    def can_decompose_padding(self, block: BlockLike, loop: LoopRV) -> bool:
        try:
            self.copy().decompose_padding(block, loop)
        except ScheduleError:
            return False
        return True

    # Tensorization.

    @_primitive
    def blockize(self, target: LoopRV | Sequence[BlockLike], preserve_unit_iters: bool = True) -> BlockRV:
        """Put a new block around a loop nest, or around the nests of neighbouring blocks. Its axes choose a tile."""
        if isinstance(target, list | tuple) and target:
            function, program, _ = self._state.block(target[0])
            blocks = [self._state.block(each, function)[2] for each in target]
            result, outer = blockize.blockize_blocks(program, blocks, preserve_unit_iters)
        else:
            function, program, loop = self._state.loop(target)
            result, outer = blockize.blockize(program, loop, preserve_unit_iters)
        return self._state.commit_block(function, result, outer)

    @_primitive
    def tensorize(
        self, block_or_loop: BlockLike | LoopRV, tensor_intrin: str, preserve_unit_iters: bool = True
    ) -> None:
        """Replace a nest, or the body of a block, by the intrinsic or the tile operation of this name."""
        function, program, stmt = self._state.find(block_or_loop)
        if isinstance(tensor_intrin, str) and tensor_intrin in TILE_OPS:
            self._state.commit(function, tensorize.as_tile_operation(program, stmt, tensor_intrin))
            return
        intrinsic = TensorIntrin.get(tensor_intrin)
        if isinstance(stmt, For):
            program, stmt = blockize.blockize(program, stmt, preserve_unit_iters)
        refuse = Refusal(f"tensorize `{stmt.name}` with {tensor_intrin}", stmt)
        self._state.commit(function, program, tensorize.match(program, stmt, tensor_intrin, intrinsic, refuse))

    # Where blocks are computed.

    @_primitive
    def compute_at(self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1) -> None:
        """Move a producer into a loop of its consumers, where it computes what each iteration of that loop reads."""
        if isinstance(loop, LoopRV) and loop in _PLACES.values():
            function, program, stmt = self._state.block(block)
            is_inlined = loop == _PLACES[sampling.INLINED]
            self._state.commit(function, inlining.compute_inline(program, stmt) if is_inlined else program)
            return
        function, program, target = self._state.loop(loop)
        stmt, index = self._state.block(block, function)[2], integer(index, "`index`")
        self._state.commit(function, compute_at.compute_at(program, stmt, target, preserve_unit_loops, index))

    @_primitive
    def reverse_compute_at(
        self, block: BlockLike, loop: LoopRV, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Move a consumer into a loop of its producer, where it uses what each iteration of that loop has made."""
        function, program, target = self._state.loop(loop)
        stmt, index = self._state.block(block, function)[2], integer(index, "`index`")
        self._state.commit(function, compute_at.reverse_compute_at(program, stmt, target, preserve_unit_loops, index))

    @_primitive
    def compute_inline(self, block: BlockLike) -> None:
        """Compute a block's value wherever its buffer is read."""
        function, program, stmt = self._state.block(block)
        self._state.commit(function, inlining.compute_inline(program, stmt))

    @_primitive
    def reverse_compute_inline(self, block: BlockLike) -> None:
        """Merge an elementwise block into its producer."""
        function, program, stmt = self._state.block(block)
        self._state.commit(function, inlining.reverse_compute_inline(program, stmt))

    # Reductions.

    @_primitive
    def decompose_reduction(self, block: BlockLike, loop: LoopRV) -> BlockRV:
        """Make a reduction's init a block of its own, just before `loop`. `block` then stands for the update."""
        function, program, target = self._state.loop(loop)
        result, init = reductions.decompose_reduction(program, self._state.block(block, function)[2], target)
        return self._state.commit_block(function, result, init)

    @_primitive
    def rfactor(self, loop: LoopRV, factor_axis: int) -> BlockRV:
        """Add a block with a partial result for each iteration of a reduce loop. The old block then combines those."""
        function, program, stmt = self._state.loop(loop)
        result, partial = reductions.rfactor(program, stmt, integer(factor_axis, "`factor_axis`"))
        return self._state.commit_block(function, result, partial)

    # Buffers.

    @_primitive
    def set_scope(self, block: BlockLike, buffer_index: BufferLike, storage_scope: str) -> None:
        """Keep the scratch buffer that a block writes in other memory."""
        function, program, stmt = self._state.block(block)
        buffer, scope = buffer_of(stmt, "write", buffer_index), _scope(storage_scope)
        self._state.commit(function, layout.set_scope(program, stmt, buffer, scope))

    @_primitive
    def storage_align(self, block: BlockLike, buffer_index: BufferLike, axis: int, factor: int, offset: int) -> None:
        """Pad the scratch buffer that a block writes, so that the stride of `axis` is `offset` modulo `factor`."""
        function, program, stmt = self._state.block(block)
        numbers = integer(axis, "`axis`"), integer(factor, "`factor`"), integer(offset, "`offset`")
        buffer = buffer_of(stmt, "write", buffer_index)
        self._state.commit(function, layout.storage_align(program, stmt, buffer, *numbers))

    @_primitive
    def transform_layout(
        self,
        block: BlockLike,
        buffer: tuple[str, int] | str | Buffer,
        index_map: Callable[..., Any],
        pad_value: Any = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Keep each element of a buffer at `index_map(*indices)`. `pad_value` fills the gaps, if it is written."""
        function, program, stmt = self._state.block(block)
        found = _operand(stmt, buffer)
        if found in program.func.buffers and (callers := self._state.callers(function)):
            reason = f"cannot change the layout of `{found.name}`: `{callers[0]}` would go on passing the old one"
            raise ScheduleError(reason, stmt, "transform a copy made with cache_read or cache_write")
        result = layout.transform_layout(program, stmt, found, index_map, pad_value, assume_injective_transform)
        self._state.commit(function, result)

    # Annotations.

    @_primitive
    def annotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str, ann_val: Any) -> None:
        """Attach a note, such as "pragma_unroll", to a loop or a block."""
        function, program, stmt = self._state.find(block_or_loop)
        annotated = stmt.replace(annotations=as_attribute({**stmt.annotations, _key(ann_key): ann_val}))
        if isinstance(annotated, Block):
            paddings_of(annotated)  # It refuses what a build could not follow.
        result = program.edited({stmt: annotated})
        result.require_in_scope(Refusal("add this annotation", stmt))
        self._state.commit(function, result)

    @_primitive
    def unannotate(self, block_or_loop: BlockLike | LoopRV, ann_key: str) -> None:
        function, program, stmt = self._state.find(block_or_loop)
        if _key(ann_key) not in stmt.annotations:
            raise ScheduleError(f"there is no annotation {ann_key!r} here", stmt)
        annotations = {key: value for key, value in stmt.annotations.items() if key != _key(ann_key)}
        self._state.commit(function, program.edited({stmt: stmt.replace(annotations=annotations)}))


def _operand(block: Block, buffer: Any) -> Buffer:
    is_pair = isinstance(buffer, tuple | list) and len(buffer) == 2
    return buffer_of(block, *buffer) if is_pair else buffer_of(block, None, buffer)


def _children(program: ScheduledFunc, stmt: For | Block) -> list[Block]:
    """The blocks inside a statement that are inside no other there."""
    return [block for block in program.blocks_in(stmt) if program.scope(block) in program.path(stmt)]
