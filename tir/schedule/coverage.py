"""Which points of its iteration domain a block runs at: its guards, and the proof that it runs once at each."""

from collections.abc import Mapping, Sequence

from tir.analysis.blocks import axes_of, axis_values, conditions, feeding
from tir.analysis.delinearization import is_injective
from tir.analysis.symbols import variables
from tir.arith.algebra import IndexAlgebra, Window, as_digit
from tir.arith.polynomial import Atom, Polynomial
from tir.ir import AxisKind, Block, Expr, FloorDiv, For, Range, Var, ops, structural_equal, substitute
from tir.schedule.rewriting import binding_vars, is_unit, ranges_of
from tir.schedule.scheduled_func import Coverage, Refusal, ScheduledFunc, loops_in, name_of


def runs_once(program: ScheduledFunc, block: Block, loops: Sequence[For]) -> bool:
    """Whether different iterations of `loops` give the block different points."""
    algebra, changing = program.algebra, {loop.var for loop in loops if not is_unit(loop)}
    values = [algebra.poly(value) for value in axis_values(block).values()]
    return is_injective(algebra, values, changing, algebra.slacks(conditions(block)))


def axes_starting_late(program: ScheduledFunc, block: Block, loops: Sequence[For]) -> list[Var]:
    """The reduce axes that are not at the start of their domains in the first iteration of `loops`."""
    starts, values, poly = {loop.var: loop.start for loop in loops}, axis_values(block), program.algebra.poly
    axes = axes_of(block, AxisKind.REDUCE)
    return [axis.var for axis in axes if poly(substitute(values[axis.var], starts)) != poly(axis.domain.start)]


def unfinished_loop(program: ScheduledFunc, block: Block, holder: For | Block) -> For | None:
    """A loop that is the holder or around it, and that the block reduces over."""
    reducing = feeding(block, AxisKind.REDUCE)
    return next((loop for loop in loops_in(program.path(holder)) if loop.var in reducing and not is_unit(loop)), None)


def coverage(program: ScheduledFunc, block: Block) -> Coverage:
    known = name_of(block).coverage
    return Coverage.WHOLE if known is Coverage.WHOLE or covers_domain(program, block) else known


def covers_domain(program: ScheduledFunc, block: Block) -> bool:
    """Whether that can be proved of its loops as they are now."""
    return covered_box(program, block) == [window_of(program.algebra, axis.domain) for axis in block.axes]


def covered_box(program: ScheduledFunc, block: Block) -> list[Window] | None:
    """The points at which a block runs, if they make a box."""
    if block is not program.root:
        between = program.path(block)[len(program.path(program.scope(block))) : -1]
        if not all(isinstance(stmt, For) for stmt in between):
            return None
    constant = constant_guards(program, block)
    parts = [part for part in conditions(block) if not any(structural_equal(part, each) for each in constant)]
    limits = program.algebra.slacks(parts)
    if len(limits) < len(parts):
        return None
    return box_of(program.algebra, ranges_of(program.loops_around(block)), list(axis_values(block).values()), limits)


def window_of(algebra: IndexAlgebra, extent: Range) -> Window:
    return Window(algebra.poly(extent.start), algebra.poly(extent.extent) - 1)


def range_of(algebra: IndexAlgebra, window: Window, like: Range) -> Range:
    """The window in the type of `like`, or that very range if they are equal."""
    if window == window_of(algebra, like):
        return like
    return Range(*(algebra.expr(each, like.extent.dtype) for each in (window.low, window.span + 1)))


def box_of(
    algebra: IndexAlgebra, ranges: Mapping[Var, Range], values: Sequence[Expr], limits: Sequence[Polynomial] = ()
) -> list[Window] | None:
    """The box that the values fill, each point once, as their variables run through the ranges within the limits."""
    reader = _MixedRadix(algebra, ranges, limits)
    box = [reader.window(algebra.poly(value)) if value.is_pure else None for value in values]
    found = [window for window in box if window is not None]
    return found if len(found) == len(box) and reader.has_used_all() else None


def require_regular(program: ScheduledFunc, block: Block, refuse: Refusal, *allowed: Coverage) -> Coverage:
    if program.is_in_init(block):
        refuse(f"`{block.name}` is part of a T.init()", "call decompose_reduction first")
    if (found := coverage(program, block)) not in allowed:
        hint = "give each axis an affine binding over its whole domain, with no `if` around the block"
        refuse(f"`{block.name}` is not known to cover its iteration domain exactly once", hint)
    return found


class _MixedRadix:
    """Reads an index as a mixed-radix number whose digits are loops, or quotients and remainders of such numbers."""

    def __init__(self, algebra: IndexAlgebra, ranges: Mapping[Var, Range], limits: Sequence[Polynomial]) -> None:
        self._algebra, self._ranges = algebra, ranges
        self._limits = [self._without_quotient(slack) for slack in limits]  # Those that no number has used yet.
        self._extents: dict[Polynomial, Polynomial | None] = {}
        # The place values that each piece of a number lies between.
        self._digits: dict[Polynomial, list[tuple[Polynomial, Polynomial | None]]] = {}

    def has_used_all(self) -> bool:
        return not self._limits and all(map(_are_adjacent, self._digits.values()))

    def _moves(self, atom: Atom) -> bool:
        return any(var in self._ranges for var in atom.variables)

    def _without_quotient(self, slack: Polynomial) -> Polynomial:
        """`x < n * d` for `x // d < n`."""
        scales, rest = slack.linear_in(self._moves) or ({}, slack)
        match list(scales.items()):
            case [(atom, scale)] if scale == -1 and atom.operation is FloorDiv and atom.b.constant:
                return (rest + 1) * atom.b - 1 - atom.a
        return slack

    def window(self, number: Polynomial) -> Window | None:
        """Its values, if it takes each of them once."""
        linear = number.linear_in(self._moves)
        if linear is None:
            return None
        scales, total, extent = linear[0], Polynomial(), Polynomial(1)
        # Of two digits with one place value, the lower is the one that the guard of an uneven split cuts short.
        limited = {atom for slack in self._limits for atom in slack.atoms()}
        while scales:
            fitting = [atom for atom, scale in scales.items() if scale == extent]
            atom = max(fitting, key=limited.__contains__, default=None)
            if atom is None or (digit := self._digit(atom)) is None:
                return None
            total += digit[0] * scales.pop(atom)
            extent = self._limited(total, extent * digit[1])
        return Window(number - total, extent - 1)

    def _count(self, number: Polynomial) -> Polynomial | None:
        """`n`, if the number takes each value in [0, n) once."""
        window = self.window(number)
        return None if window is None or window.low else window.span + 1

    def _limited(self, number: Polynomial, extent: Polynomial) -> Polynomial:
        for slack in list(self._limits):
            limit = slack + number + 1
            if not any(map(self._moves, limit.atoms())) and self._algebra.is_not_negative(extent - limit):
                self._limits.remove(slack)
                extent = limit
        return extent

    def _digit(self, atom: Atom) -> tuple[Polynomial, Polynomial] | None:
        """The atom counted from zero, and the number of its values."""
        source, low, high = as_digit(atom)
        self._digits.setdefault(source, []).append((low, high))
        if atom.operation is None:
            own = self._ranges.get(atom.expr) if isinstance(atom.expr, Var) else None
            if own is None or variables(own.start, own.extent) & self._ranges.keys():
                return None
            return source - self._algebra.poly(own.start), self._algebra.poly(own.extent)
        if source.atom is atom:
            return None
        if source not in self._extents:
            pieces = self._digits.pop(source)
            self._extents[source] = self._count(source)
            is_taken = len(self._digits.get(source, ())) > 1
            self._digits[source] = [] if is_taken else pieces
        whole = self._extents[source]
        if whole is None or (high is not None and whole.divided_by(high) is None):
            return None
        count = (whole if high is None else high).divided_by(low)
        return None if count is None else (Polynomial.of(atom), count)


def _are_adjacent(digits: list[tuple[Polynomial, Polynomial | None]]) -> bool:
    highs = dict(digits)
    place: Polynomial | None = Polynomial(1)
    for _ in digits:
        if place is None or place not in highs:
            return False
        place = highs.pop(place)
    return place is None


def guards(program: ScheduledFunc, block: Block) -> list[Expr]:
    """The parts of the predicate that say whether the block runs at all, and so go wherever it goes."""
    placed = binding_vars(block) & {loop.var for loop in program.loops_around(block)}
    return [part for part in conditions(block) if not variables(part) & placed]


def constant_guards(program: ScheduledFunc, block: Block) -> list[Expr]:
    """Those that depend on no loop."""
    loops = {loop.var for loop in program.loops_around(block)}
    return [part for part in conditions(block) if part.is_pure and not variables(part) & loops]


def reduces_anything(program: ScheduledFunc, block: Block) -> list[Expr]:
    """The conditions for a reduction to write its result. One with an init always does."""
    if block.init is not None:
        return []
    return are_positive(program, [axis.domain.extent for axis in axes_of(block, AxisKind.REDUCE)])


def as_size(program: ScheduledFunc, extent: Expr) -> Expr:
    """For the shape of a new buffer. A loop of negative extent is only empty, but such an allocation fails."""
    algebra = program.algebra
    return extent if algebra.is_not_negative(algebra.poly(extent)) else ops.maximum(extent, 0)


def are_positive(program: ScheduledFunc, extents: Sequence[Expr]) -> list[Expr]:
    slacks = [program.algebra.poly(extent) - 1 for extent in extents]
    return [program.algebra.condition(slack) for slack in slacks if not program.algebra.is_not_negative(slack)]


def always_holds(algebra: IndexAlgebra, condition: Expr, facts: Sequence[Polynomial] = ()) -> bool:
    slack = algebra.slack(condition)
    return slack is not None and algebra.is_not_negative(slack, facts)


def normalized(algebra: IndexAlgebra, condition: Expr) -> Expr:
    slack = algebra.slack(condition)
    return condition if slack is None else algebra.condition(slack)
