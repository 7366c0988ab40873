"""Other axes for a block: a change of variables in its iteration domain."""

import math
from collections.abc import Callable
from typing import Any

from tir.analysis.symbols import variables
from tir.arith.polynomial import Polynomial
from tir.ir import AxisKind, Block, Range, ops, substitute
from tir.schedule.concurrency import checked
from tir.schedule.coverage import constant_guards, require_regular, runs_once
from tir.schedule.index_map import map_box
from tir.schedule.inversion import Inverse
from tir.schedule.outputs import outputs
from tir.schedule.rewriting import domains_of, is_plain_loop, with_regions, with_tidy_indices
from tir.schedule.scheduled_func import Coverage, Refusal, ScheduledFunc, successor_name
from tir.schedule.tiles import over_domain, spatial_axis


def transform_block_layout(program: ScheduledFunc, block: Block, index_map: Callable[..., Any]) -> ScheduledFunc:
    """With `lambda i, j: (i * 8 + j,)`:

    for i, j in T.grid(4, 8):    ->    for ax0 in range(32):
        B[i, j] = 0                        B[ax0 // 8, ax0 % 8] = 0
    """
    refuse: Refusal = Refusal(f"change the axes of `{block.name}`", block)
    loops = program.own_loops(block)
    if loops != program.loops_around(block):
        refuse("its loops hold something else too")
    for loop in loops:
        if not is_plain_loop(loop):
            refuse(f"`{loop.var}` is already scheduled, and would be replaced", at=loop)
    outputs(program, block, refuse, may_update=True)
    require_regular(program, block, refuse, Coverage.WHOLE)
    if not runs_once(program, block, loops):
        refuse("one of its loops repeats it")
    algebra = program.algebra_inside(block)
    indices, shape = map_box(algebra, index_map, [axis.var for axis in block.axes], refuse)

    axes = []
    for at, (index, size) in enumerate(zip(indices, shape, strict=True)):
        kinds = {axis.kind for axis in block.axes if axis.var in variables(index) and not _is_unit(axis.domain)}
        if len(kinds) > 1:
            refuse(f"the new axis `{index}` is made of both spatial and reduce axes")
        axis = spatial_axis(at, Range(ops.like(size, 0), size))
        axes.append(axis.replace(kind=kinds.pop() if kinds else AxisKind.SPATIAL))
        algebra.declare_range(axis.var, axis.domain.start, size)

    points = Inverse(program, domains_of(block.axes), indices)
    old_count, new_count = (
        math.prod((algebra.poly(axis.domain.extent) for axis in each), start=Polynomial(1))
        for each in (block.axes, axes)
    )
    if not points.is_one_to_one or old_count != new_count:
        refuse("the index map is not known to be a bijection onto a box", "to pad a block, use pad_einsum")
    inverse = points.axes_at([axis.var for axis in axes])
    origin = {axis.var: axis.domain.start for axis in axes if axis.kind is AxisKind.REDUCE}
    for axis in block.axes:
        first = algebra.poly(substitute(inverse[axis.var], origin))
        if axis.kind is AxisKind.REDUCE and not _is_unit(axis.domain) and first != algebra.poly(axis.domain.start):
            refuse(f"its reduction would no longer begin at the start of `{axis.var}`")
    new = block.replace(name=successor_name(block, Coverage.WHOLE), axes=tuple(axes), predicate=None)
    new = with_regions(with_tidy_indices(algebra, new, inverse))
    result = program.edited({loops[0] if loops else block: over_domain(program, new, constant_guards(program, block))})
    return checked(program, result, refuse)


def _is_unit(domain: Range) -> bool:
    return ops.constant_value(domain.extent) == 1
