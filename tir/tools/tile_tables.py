"""What the tile passes decided, as the tables that `tir explain` shows."""

from collections.abc import Iterator
from typing import NamedTuple

from tir.analysis.launch import SHARED_SCOPES, cluster_size
from tir.analysis.tile_kernels import TileKernel
from tir.ir import Allocate, Call, DeviceRegion, IRModule, mma, ptx, walk
from tir.ir.function import RULE
from tir.ir.tiles import SHARED_OFFSET, TILE_RULE, is_fragment, is_tile_kernel
from tir.transforms.tile.annotations import CONVERTS, IS_SPECIALIZED, STAGES, SWIZZLE, layout_of
from tir.transforms.tile.registers import WARPGROUP

_INSTRUCTIONS = {
    ptx.WGMMA: "wgmma", mma.MMA: "mma", ptx.TMA_LOAD: "TMA load", ptx.TMA_STORE: "TMA store", mma.CP_ASYNC: "cp.async",
    ptx.LDMATRIX: "ldmatrix", ptx.STMATRIX: "stmatrix",
}  # fmt: skip


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[tuple[str, ...]]


def tile_tables(planned: IRModule, lowered: IRModule) -> Iterator[Table]:
    """For each kernel, from the modules before and after LowerTileOps."""
    regions = [each for func in planned.values() for each in walk(func, DeviceRegion) if is_tile_kernel(each)]
    results = [each for func in lowered.values() for each in walk(func, DeviceRegion)]
    for region, result in zip(regions, (each for each in results if each.attrs.get(RULE) == TILE_RULE), strict=False):
        kernel = TileKernel.of(region)
        yield Table(_summary(kernel), ("Tile", "Type", "Layout", "Note"), list(_tiles(kernel)))
        if rows := _instructions(result):
            yield Table("", ("Line", "Instructions", "Statement"), rows)


def _summary(kernel: TileKernel) -> str:
    count, blocks = len(kernel.everyone), cluster_size(kernel.region.attrs, kernel.region)
    threads = f"{count} threads"
    if kernel.region.attrs.get(IS_SPECIALIZED):
        threads = f"{count - WARPGROUP} consumer threads and a producer warpgroup"
    line = f" at line {kernel.region.span.line}" if kernel.region.span else ""
    return f"The kernel{line} has {threads}{f', in clusters of {blocks} blocks' * (blocks > 1)}."


def _tiles(kernel: TileKernel) -> Iterator[tuple[str, ...]]:
    pipeline = "the producer" if kernel.region.attrs.get(IS_SPECIALIZED) else "prefetching"
    for allocation in walk(kernel.body, Allocate):
        buffer, facts = allocation.buffer, allocation.annotations
        kind = f"{buffer.dtype}[{', '.join(map(str, buffer.shape))}]"
        if is_fragment(buffer) and (layout := layout_of(allocation)):
            yield buffer.name, kind, str(layout), f"fragment, {layout.register_count} values a thread"
        elif buffer.scope() in SHARED_SCOPES:
            notes = ["shared, bytes {} to {}".format(*facts[SHARED_OFFSET]) if SHARED_OFFSET in facts else "shared"]
            if STAGES in facts:
                notes.append(f"a pipeline of {facts[STAGES]} stage{'s' * (facts[STAGES] > 1)}, filled by {pipeline}")
            if CONVERTS in facts:
                notes.append(f"converts `{facts[CONVERTS]}` to another layout")
            swizzle = f"{facts[SWIZZLE]}-byte swizzle" if SWIZZLE in facts else "row-major"
            yield buffer.name, kind, swizzle, "; ".join(notes)


def _instructions(region: DeviceRegion) -> list[tuple[str, ...]]:
    found: dict[tuple[int, str], dict[str, None]] = {}
    for call in walk(region, Call):
        if call.op in _INSTRUCTIONS and (span := call.span):
            text = "".join(span.source.lines[span.line - 1 : span.line]).strip()
            found.setdefault((span.line, text), {})[_INSTRUCTIONS[call.op]] = None
    return [(str(line), ", ".join(found[line, text]), text) for line, text in sorted(found)]
