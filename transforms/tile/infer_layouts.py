"""Give every fragment, parallel loop and shared tile a layout, and convert where two disagree.

The instruction of each GEMM fixes the layouts of its fragments. A loop then runs each iteration where a known fragment
holds its element, and that gives layouts to the loop's other fragments. When nothing more follows, the largest loop
that is left gets the coalesced layout, and so on. A fragment that a loop cannot reach in its own registers goes through
shared memory, so no program is refused.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tir.analysis.launch import SHARED_SCOPES
from tir.analysis.tile_kernels import EffectFinder, GroupRewriter, Nest, TileKernel, is_within, rewrite_tile_kernels
from tir.analysis.tile_semantics import groups_of_fragments
from tir.arith import Analyzer
from tir.ir import (
    AddressOf, Allocate, Bind, Buffer, BufferLoad, BufferStore, Call, DeclBuffer, Expr, For, PrimFunc, Stmt, Var,
    allocate, indexing, intrinsics, mma, new_buffer, ops, ptx, rewrite, seq, substitute, tiles, walk,
)  # fmt: skip
from tir.ir.function import MIN_BLOCKS
from tir.ir.layout import CHUNK_BYTES, Layout
from tir.ir.target import WARP_SIZE, Gpu
from tir.ir.tiles import Gemm, Reduce, constant_shape, is_fragment, is_parallel
from tir.transforms.base import prim_func_pass
from tir.transforms.tile import gemm as tensor_cores
from tir.transforms.tile.accesses import (
    FragmentAccess, coalesced_layout, fragment_accesses, memory_accesses, sample, serial_ranges, stated_layout,
)  # fmt: skip
from tir.transforms.tile.annotations import CONVERTS, INSTRUCTION, LAYOUT, SWIZZLE, annotated, layout_of, swizzle_of
from tir.transforms.tile.gemm_fma import plan_fma
from tir.transforms.tile.registers import SCALAR_REGISTERS, fragment_registers, initial_registers

# A row is reduced within these many lanes if there are rows enough. They still read 128 contiguous bytes.
_MIN_ROW_LANES = 8
_CONVERSION = 128  # What the barriers of one cost, in iterations of a loop.


@prim_func_pass
def InferLayouts(func: PrimFunc) -> PrimFunc:
    """
    acc = T.alloc_fragment((64, 64), "float32")    ->    acc = T.decl_buffer(..., annotations={"tir.layout": ...})
    T.gemm(A, B, acc)                                    T.gemm(A, B, acc, annotations={"tir.instruction": "wgmma"})
    """
    gpu = func.target.gpu if func.target else None
    return rewrite_tile_kernels(func, lambda kernel, analyzer: _infer(kernel, analyzer, gpu)) if gpu else func


def _infer(kernel: TileKernel, analyzer: Analyzer, gpu: Gpu) -> Stmt:
    """A block whose fragments would spill gets more threads, as long as that gives it more registers."""
    planner = _GemmPlanner(kernel, analyzer, gpu)
    result = _with_swizzles(_Inference(planner.run(), planner.layouts).run(), planner.swizzles)
    count, blocks = len(kernel.everyone), kernel.region.attrs.get(MIN_BLOCKS, 1)
    limit = initial_registers(count, blocks, gpu)
    can_grow = limit == initial_registers(2 * count, blocks, gpu) and not kernel.tells_threads_apart()
    can_grow &= not any(tiles.BLOCKED in loop.annotations for loop in walk(kernel.body, For))
    if can_grow and fragment_registers(result) + SCALAR_REGISTERS // 2 > limit:
        return _infer(kernel.with_threads(2 * count), analyzer, gpu)
    return result.joined()


def _row_major_tiles(kernel: TileKernel) -> set[Var]:
    """The shared tiles that are viewed, or whose address is used for more than one aligned chunk."""
    addresses = {each: each.buffer.data for each in walk(kernel.body, AddressOf)}
    found = {each.buffer.data for each in walk(kernel.body, DeclBuffer)}
    for call in walk(kernel.body, Call):
        found.update(var for var in call.args if isinstance(var, Var))
        if call.op in (*intrinsics.ORDERED_ACCESSES, mma.CP_ASYNC, ptx.LDMATRIX, ptx.STMATRIX):
            for arg in (each for each in call.args if isinstance(each, AddressOf)):
                addresses.pop(arg, None)
    return found | {*addresses.values(), *(var for let in walk(kernel.body, Bind) if isinstance(var := let.value, Var))}


class _GemmPlanner(GroupRewriter):
    """All the GEMMs into one accumulator get one instruction. Without one they become parallel loops."""

    def __init__(self, kernel: TileKernel, analyzer: Analyzer, gpu: Gpu) -> None:
        super().__init__(kernel, analyzer)
        self._gpu, self._row_major = gpu, _row_major_tiles(kernel)
        self._homes = {data: min(groups, key=len) for data, groups in groups_of_fragments(kernel).items()}
        self._plans: dict[Var, tuple[str, tensor_cores.Partition | None]] = {}
        self.layouts: dict[Var, Layout] = {}
        self.swizzles: dict[Var, int] = {}  # The widest that each operand of a GEMM may have.
        for access, _ in kernel.scalar_accesses():
            shape = constant_shape(access.buffer.shape) or ()
            self.layouts[access.buffer.data] = Layout.replicated(shape, self._homes[access.buffer.data])
        self._is_choosing = True
        self._found: dict[Var, list[tuple[Gemm, dict[Var, int] | None]]] = {}
        self.kernel = super().run()
        self._is_choosing = False

    def run(self) -> TileKernel:
        for data, found in self._found.items():
            gemms, group = [gemm for gemm, _ in found], self._homes[data]
            partition = tensor_cores.plan_wgmma(gemms, group, self._gpu)
            if partition and all(widths is not None for _, widths in found):
                self._plans[data] = "wgmma", partition
                for root, width in (each for _, widths in found for each in (widths or {}).items()):
                    self.swizzles[root] = min(width, self.swizzles.get(root, width))
            elif partition := tensor_cores.plan_mma(gemms, group, self._gpu, self._has_fragment_operands()):
                self._plans[data] = "mma", partition
            elif layout := plan_fma(gemms, group):
                self._plans[data], self.layouts[data] = ("fma", None), layout
            for root in (region.buffer.data for gemm in gemms for region in (gemm.a, gemm.b) if data in self._plans):
                self.swizzles.setdefault(root, tensor_cores.SWIZZLE_WIDTHS[0])
            if partition and data in self._plans:
                self.layouts[data] = partition.accumulator(*gemms[0].shape[:2])
        return super().run()

    def _has_fragment_operands(self) -> bool:
        """Then one GEMM's result is likely the next one's A, which it can be only if a warp has whole rows."""
        return any(is_fragment(gemm.a.buffer) for found in self._found.values() for gemm, _ in found)

    def _through(self, gemm: Gemm, name: str, scope: str, is_transposed: bool = False) -> tuple[list[Stmt], Gemm]:
        """With a copy of one operand in its place."""
        old: Buffer = getattr(gemm, name).buffer
        new = new_buffer(old.name, old.dtype, old.shape[:: -1 if is_transposed else 1], scope).at(gemm)
        self._homes[new.data] = self.group
        stmts = [allocate(new) if scope == tiles.FRAGMENT else annotated(allocate(new), CONVERTS, old.name)]
        if name != "c" or not ops.constant_value(gemm.clear):
            stmts.append(_copy(old, new, is_transposed).at(gemm))
        flags = {f"transpose_{name}": not getattr(gemm, f"transpose_{name}")} if is_transposed else {}
        return stmts, gemm.replace(**{name: indexing.whole(new)}, **flags)

    def visit_gemm(self, gemm: Gemm) -> Stmt:
        return self._note(gemm) if self._is_choosing else self._with_instruction(gemm)

    def _note(self, gemm: Gemm) -> Stmt:
        before, after, own = list[Stmt](), list[Stmt](), gemm.c.buffer
        if is_fragment(gemm.b.buffer):
            before, gemm = self._through(
                gemm, "b", "shared.dyn", not gemm.transpose_b and gemm.b.buffer.dtype.bytes != 2
            )
        if own.data in self.layouts or self._homes[own.data] != self.group:
            stmts, gemm = self._through(gemm, "c", tiles.FRAGMENT)
            before, after = before + stmts, [_copy(gemm.c.buffer, own).at(gemm)]
        partition = tensor_cores.plan_wgmma([gemm], self.group, self._gpu)
        widths = partition and tensor_cores.wgmma_swizzles(gemm, partition, self.analyzer, self._row_major)
        self._found.setdefault(gemm.c.buffer.data, []).append((gemm, widths))
        return seq(before, gemm, after)

    def _with_instruction(self, gemm: Gemm) -> Stmt:
        if gemm.c.buffer.data not in self._plans:
            return gemm.plain()
        (instruction, partition), before = self._plans[gemm.c.buffer.data], list[Stmt]()
        if partition and is_fragment(a := gemm.a.buffer):
            layout = partition.a_operand(gemm.shape[0], gemm.shape[2], a.dtype)
            if gemm.transpose_a or self.layouts.get(a.data, layout) != layout or self._homes[a.data] != self.group:
                before, gemm = self._through(gemm, "a", tiles.FRAGMENT, gemm.transpose_a)
            self.layouts[gemm.a.buffer.data] = layout
        return seq(before, annotated(gemm, INSTRUCTION, instruction))


def _copy(source: Buffer, target: Buffer, is_transposed: bool = False) -> Stmt:
    def move(*at: Expr) -> Stmt:
        return tiles.assign(BufferLoad(target, at), BufferLoad(source, at[:: -1 if is_transposed else 1]))

    return tiles.loop_nest(target.shape, move)


@dataclass(eq=False)
class _Loop:
    nest: Nest
    group: range
    accesses: list[FragmentAccess]
    forbids_replicas: bool
    layout: Layout | None = None

    @property
    def size(self) -> int:
        return math.prod(self.nest.shape or ())


class _Inference:
    def __init__(self, kernel: TileKernel, layouts: dict[Var, Layout]) -> None:
        self._kernel, self._layouts = kernel, layouts
        self._homes = {data: min(groups, key=len) for data, groups in groups_of_fragments(kernel).items()}
        self._reductions = list(walk(kernel.body, Reduce))
        self._totals = {total.buffer.data for each in self._reductions for total in each.results}
        self._loops: dict[For, _Loop] = {}
        ranges, effects, loops = serial_ranges(kernel), EffectFinder(kernel.body), self._loops

        class Finder(GroupRewriter):
            def visit_for(self, loop: For) -> Stmt:
                if not is_parallel(loop):
                    return super().visit_for(loop)
                if accesses := fragment_accesses(nest := Nest.of(loop), ranges):
                    # Only one replica may store to memory, so the others could not compute the same from it.
                    found = effects.of(loop)
                    updates = any(root in found.reads and not root.scope.startswith("local") for root in found.writes)
                    updates |= any(each.value.has_effect for each in walk(loop, Bind, BufferStore))  # type: ignore[attr-defined]
                    loops[loop] = _Loop(nest, self.group, accesses, updates and any(each.is_write for each in accesses))
                return loop

        Finder(kernel).run()

    def run(self) -> TileKernel:
        pending = sorted((each for each in self._loops.values() if each.nest.shape), key=lambda each: -each.size)
        for loop in list(pending):
            if layout := stated_layout(loop.nest, loop.group):
                pending.remove(loop)
                self._spread(loop, layout)
        while pending:
            self._reduce()
            ready = next((each for each in pending if any(self._candidates(each, only_injective=True))), None)
            loop = ready or max(pending, key=lambda each: (each.size, _touches_global(each.nest)))
            pending.remove(loop)
            self._spread(loop, self._best(loop, [*([] if ready else [self._coalesced(loop)]), *self._candidates(loop)]))
        for allocation in walk(self._kernel.body, Allocate):
            if is_fragment(buffer := allocation.buffer) and buffer.data not in self._totals:
                shape, home = constant_shape(buffer.shape) or (), self._homes.get(buffer.data, self._kernel.everyone)
                self._layouts.setdefault(buffer.data, Layout.blocked(shape, home, len(shape) - 1, 1))
        self._reduce()
        return self._converted()

    def _reduce(self) -> None:
        for each in self._reductions:
            if source := self._layouts.get(each.sources[0].buffer.data):
                self._layouts |= {total.buffer.data: source.without(each.axes) for total in each.results}

    def _candidates(self, loop: _Loop, only_injective: bool = False) -> Iterator[Layout]:
        shape = loop.nest.shape or ()
        for access in sorted(loop.accesses, key=lambda each: not each.is_write):
            if (held := self._layouts.get(access.buffer.data)) and (access.is_injective or not only_injective):
                spreads = (False,) if access.is_injective else (True, False)
                found = [held] if access.is_identity else [held.invert(access, shape, each) for each in spreads]
                yield from (each for each in found if each and not (loop.forbids_replicas and each.replicas > 1))

    def _misplaced(self, loop: _Loop, layout: Layout | None) -> dict[Buffer, None]:
        """The fragments whose elements are not where the iterations that access them would run."""
        known = [(each, self._layouts.get(each.buffer.data)) for each in loop.accesses]
        return {each.buffer: None for each, held in known if held and not (layout and each.is_local(layout, held))}

    def _best(self, loop: _Loop, layouts: Sequence[Layout]) -> Layout:
        def cost(layout: Layout) -> int:
            """In a thread's iterations. Replicas that repeat all the work can cost more than a conversion."""
            sizes = [math.prod(constant_shape(each.shape) or ()) for each in self._misplaced(loop, layout)]
            return layout.register_count + sum(_CONVERSION + 4 * size // len(layout.group) for size in sizes)

        return layouts[0] if len(unique := dict.fromkeys(layouts)) == 1 else min(unique, key=cost)

    def _spread(self, loop: _Loop, layout: Layout) -> None:
        loop.layout = layout
        for access in sorted(loop.accesses, key=lambda each: not each.is_injective):
            data = access.buffer.data
            is_open = (
                data not in self._layouts and data not in self._totals and is_within(layout.group, self._homes[data])
            )
            if is_open and (held := layout if access.is_identity else layout.compose(access, access.shape)):
                self._layouts[data] = held

    def _coalesced(self, seed: _Loop) -> Layout:
        """It has to suit all the loops and reductions that it will spread to."""
        members, fragments = [seed], set[Var]()
        for loop in members:
            fragments.update(each.buffer.data for each in loop.accesses if each.is_injective)
            others = (each for each in self._loops.values() if each not in members and each.size == seed.size)
            members += [each for each in others if any(access.buffer.data in fragments for access in each.accesses)]
        group = min((self._homes[each.buffer.data] for each in seed.accesses), key=len)
        max_lanes = {
            axis: max(len(group) // math.prod(constant_shape(each.results[0].buffer.shape) or ()), _MIN_ROW_LANES)
            for each in self._reductions
            if (source := each.sources[0].buffer).data in fragments and constant_shape(source.shape) == seed.nest.shape
            for axis in each.axes
        }
        return coalesced_layout([each.nest for each in members], group, max_lanes)

    def _converted(self) -> TileKernel:
        staged: set[Var] = set()

        def with_layout(stmt: Stmt, layout: Layout) -> Stmt:
            assert isinstance(stmt, For | Allocate)
            return annotated(stmt, LAYOUT, layout)

        def convert(loop: _Loop) -> Stmt:
            layout, nest = loop.layout, loop.nest
            if layout and self._misplaced(loop, layout):
                layout = self._best(loop, [layout, *self._candidates(loop), coalesced_layout([nest], loop.group)])
            before, after, body = list[Stmt](), list[Stmt](), nest.body
            for fragment in self._misplaced(loop, layout):
                tile = new_buffer(f"{fragment.name}_shared", fragment.dtype, fragment.shape, "shared.dyn").at(
                    nest.loops[0]
                )
                own, held = [each for each in loop.accesses if each.buffer is fragment], self._layouts[fragment.data]
                before.append(annotated(allocate(tile), CONVERTS, fragment.name))
                if not (len(own) == 1 and own[0].is_identity and any(stmt is own[0].node for stmt in nest.body)):
                    before.append(with_layout(_copy(fragment, tile).at(tile), held))
                    staged.add(fragment.data)
                if any(each.is_write for each in own):
                    after.append(with_layout(_copy(tile, fragment).at(tile), held))
                body = substitute(body, {fragment: tile})
            stmt = nest.around(body)
            has_fragments = any(is_fragment(each) for each in walk(body, Buffer))
            return seq(before, with_layout(stmt, layout) if layout and has_fragments else stmt, after)

        def aligned(reduction: Reduce) -> Stmt:
            """Tiles that are reduced together need the layout of the first."""
            sources, stmts = [each.buffer for each in reduction.sources], list[Stmt]()
            layout = self._layouts[sources[0].data]
            for at, old in enumerate(sources):
                if (held := self._layouts[old.data]) != layout:
                    sources[at] = new = tiles.temporary(old.name, old.dtype, old.shape).at(reduction)
                    tile = new_buffer(f"{old.name}_shared", old.dtype, old.shape, "shared.dyn").at(reduction)
                    self._layouts[new.data] = layout
                    stmts += [allocate(new), annotated(allocate(tile), CONVERTS, old.name)]
                    stmts += [
                        with_layout(_copy(old, tile).at(tile), held),
                        with_layout(_copy(tile, new).at(tile), layout),
                    ]
            return seq(stmts, reduction.replace(sources=tuple(map(indexing.whole, sources)))) if stmts else reduction

        def place(allocation: Allocate) -> Stmt:
            if not is_fragment(buffer := allocation.buffer):
                return allocation
            layout, stmts = self._layouts[buffer.data], list[Stmt]()
            if buffer.data in staged:  # A conversion copies all of it, of which only a part may have been written.
                zero = tiles.loop_nest(
                    buffer.shape, lambda *at: tiles.assign(BufferLoad(buffer, at), ops.const(0, buffer.dtype))
                )
                stmts.append(with_layout(zero.at(allocation), layout))
            return seq(with_layout(allocation, layout), stmts)

        loops = self._loops

        class Converter(GroupRewriter):
            def visit_for(self, loop: For) -> Stmt:
                return convert(loops[loop]) if loop in loops else loop if is_parallel(loop) else super().visit_for(loop)

            def visit_reduce(self, reduction: Reduce) -> Stmt:
                return aligned(reduction)

        return self._kernel.with_body(rewrite(Converter(self._kernel).run().body, {Allocate: place}))


def _touches_global(nest: Nest) -> bool:
    return any(each.buffer.scope() == "global" for each in memory_accesses(nest))


def _with_swizzles(kernel: TileKernel, limits: dict[Var, int]) -> TileKernel:
    """An operand of the tensor cores is swizzled, and so is any other tile that then has fewer bank conflicts."""
    row_major, widths = _row_major_tiles(kernel), dict[Var, int]()
    for each in walk(kernel.body, Allocate):
        buffer, shape = each.buffer, constant_shape(each.buffer.shape) or ()
        is_matrix = (
            len(shape) > 1
            and shape[-2] > 1
            and not buffer.strides
            and 8 <= buffer.dtype.bits * buffer.dtype.lanes <= 64
        )
        if buffer.scope() in SHARED_SCOPES and is_matrix and each.data not in row_major:
            fitting = (width for width in tensor_cores.SWIZZLE_WIDTHS if shape[-1] * buffer.dtype.bytes % width == 0)
            if width := next(fitting, 0):
                widths[each.data] = min(width, limits.get(each.data, width))
    moves = [call for call in walk(kernel.body, Call) if call.op in (ptx.LDMATRIX, ptx.STMATRIX)]
    operands = {*limits, *(each.buffer.data for call in moves for each in walk(call, AddressOf))}
    saved = dict.fromkeys(widths.keys() - operands, 0)

    class Counter(GroupRewriter):
        def visit_for(self, loop: For) -> Stmt:
            if not is_parallel(loop):
                return super().visit_for(loop)
            nest = Nest.of(loop)
            accesses = [each for each in memory_accesses(nest) if each.buffer.data in saved] if nest.shape else []
            layout = (layout_of(loop) or coalesced_layout([nest], self.group)) if accesses else None
            for access in accesses if layout and len(layout.group) >= WARP_SIZE else ():
                assert layout is not None
                point = {var: table[:WARP_SIZE, 0] for var, table in zip(nest.vars, layout.table(), strict=True)}
                indices, buffer = [sample(index, point) for index in access.indices], access.buffer
                is_vector = nest.vars[layout.vector.axis] in set(walk(access.indices[-1], Var))
                width = math.gcd(layout.vector.size, CHUNK_BYTES // buffer.dtype.bytes) if is_vector else 1
                before, after = (
                    swizzle_of(buffer, each).bank_conflicts(indices, width) for each in (0, widths[buffer.data])
                )
                saved[buffer.data] += before - after
            return loop

    if saved:
        Counter(kernel).run()
    chosen = {data: width for data, width in widths.items() if saved.get(data, 1) > 0}
    return kernel.with_body(
        rewrite(
            kernel.body,
            {Allocate: lambda each: annotated(each, SWIZZLE, chosen[each.data]) if each.data in chosen else each},
        )
    )
