"""The function that is being scheduled, with what a primitive needs to know of it. A primitive makes a new one."""

import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, NoReturn, Self, TypeAlias

from tir.analysis.accesses import Access, AccessFinder, Loop
from tir.analysis.symbols import free_symbols
from tir.arith.algebra import IndexAlgebra
from tir.errors import ScheduleError
from tir.ir import (
    Allocate, Block, Buffer, Expr, For, ForKind, Node, PrimFunc, Range, Seq, Stmt, Symbol, Var, ops, rewrite, seq,
    serial_loop, substitute, walk,
)  # fmt: skip
from tir.schedule.rewriting import bodies, contents, declare_ranges, domains_of, redirected, with_inserted, with_regions

Path: TypeAlias = tuple[Stmt, ...]  # The statements around one, from the outermost, and then that one.


class Refusal(NamedTuple):
    """Raises the errors of one primitive, such as "cannot inline `B`: it is a reduction"."""

    action: str
    at: Stmt

    def __call__(self, reason: str, hint: str | None = None, at: Stmt | Expr | None = None) -> NoReturn:
        raise self.error(reason, hint, at)

    def error(self, reason: str, hint: str | None = None, at: Stmt | Expr | None = None) -> ScheduleError:
        return ScheduleError(f"cannot {self.action}: {reason}", at if at is not None and at.span else self.at, hint)


class Coverage(enum.Enum):
    """Which points of its domain a block runs at. Splitting, fusing and reordering loops don't change that."""

    UNKNOWN = enum.auto()
    WHOLE = enum.auto()  # Each of them once.
    ON_DEMAND = enum.auto()  # Those whose results are about to be read. It is safe to run at any.


class BlockName(str):
    """A name that also identifies its block, since it is the one field that every rewrite hands on as it is."""

    key: object
    coverage: Coverage

    def __new__(cls, name: str, coverage: Coverage = Coverage.UNKNOWN, key: object = None) -> Self:
        self = super().__new__(cls, name)
        self.key, self.coverage = key or object(), coverage
        return self


def name_of(block: Block) -> BlockName:
    assert isinstance(block.name, BlockName)
    return block.name


def successor_name(block: Block, coverage: Coverage, suffix: str = "") -> BlockName:
    """For what takes the place of a block, and so its handles."""
    return BlockName(block.name + suffix, coverage, name_of(block).key)


def key_of(stmt: For | Block) -> object:
    return stmt.var if isinstance(stmt, For) else name_of(stmt).key


class Site(NamedTuple):
    """An access site: an access with its indices in terms of loops, and where it stands."""

    access: Access
    path: Path
    time: int  # Its place in the text.

    @property
    def block(self) -> Block:
        """The innermost one around it."""
        return next(stmt for stmt in reversed(self.path) if isinstance(stmt, Block))

    @property
    def loops(self) -> list[For]:
        return loops_in(self.path)

    @property
    def name(self) -> str:
        return self.access.root.name if self.access.buffer is None else self.access.buffer.name


def writes_among(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.access.is_write]


def loops_in(path: Sequence[Stmt]) -> list[For]:
    return [stmt for stmt in path if isinstance(stmt, For)]


def common_path(*paths: Path) -> Path:
    return tuple(stmts[0] for stmts in zip(*paths, strict=False) if all(stmt is stmts[0] for stmt in stmts))


class _SiteFinder(AccessFinder):
    def __init__(self) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._path: Path = ()

    def within_block(self, path: Path, block: Block) -> list[Site]:
        """Its sites again, as if the block were all of the program and its axes were loops."""
        inner = _SiteFinder()
        inner._path, inner._roots = path, dict(self._roots)
        for axis in block.axes:
            start, extent = (ops.cast(axis.var.dtype, each) for each in (axis.domain.start, axis.domain.extent))
            inner.context += (Loop(axis.var, start, start + extent, ForKind.SERIAL, None),)
        inner.visit(contents(block))
        times = [site.time for site in self.sites if block in site.path[:-1]]
        return [site._replace(time=time) for site, time in zip(inner.sites, times, strict=True)]

    def visit(self, node: Node) -> None:
        if not isinstance(node, Stmt) or isinstance(node, Seq):
            super().visit(node)
            return
        self._note()
        self._path += (node,)
        super().visit(node)
        self._note()
        self._path = self._path[:-1]

    def _note(self) -> None:
        for access in self.accesses[len(self.sites) :]:
            self.sites.append(Site(access, self._path, len(self.sites)))

    def _let(self, var: Var, value: Expr) -> None:
        if isinstance(self._path[-1], Block) and value.is_pure:  # An axis is written out, however large.
            self.lets[var] = self.inline(value)
        else:
            super()._let(var, value)


class ScheduledFunc:
    """`func` has one statement, which is its root block, and each block has a `BlockName`.

    `listed` and `declared` are for `presentation.as_shown`. The first has, in order, the allocations that belong in a
    block's list, each with that block's key. The second has the declared domain of each axis that covers less.
    """

    def __init__(
        self, func: PrimFunc, listed: Mapping[Var, object] | None = None, declared: Mapping[Range, Range] | None = None
    ) -> None:
        self.func = func
        (root,) = func.body
        assert isinstance(root, Block)
        self.root = root
        self.paths: dict[object, Path] = {}  # Of each loop and block, by its key, in the order of the text.
        self.homes: dict[Var, Path] = {}  # Of the statement that holds each allocation.
        self.allocations: dict[Var, Allocate] = {}
        self.definitions: dict[For, Mapping[Symbol, Node]] = {}  # What each loop defines, once that has been asked.
        self._index((root,))
        self.listed = {data: owner for data, owner in (listed or {}).items() if data in self.allocations}
        for block in self.blocks():
            for each in block.buffers:
                if isinstance(each, Allocate):
                    self.listed.setdefault(each.data, key_of(block))
        self.declared = declared or {}
        self._inner_sites: dict[Block, list[Site]] = {}

    def _index(self, path: Path) -> None:
        stmt = path[-1]
        if isinstance(stmt, For | Block):
            self.paths[key_of(stmt)] = path
        inner = [each for _, body in bodies(stmt) for each in body]
        for each in (*stmt.buffers, *inner) if isinstance(stmt, Block) else inner:
            if isinstance(each, Allocate):
                self.homes[each.data], self.allocations[each.data] = path, each
            elif each.contains(For, Block, Allocate):
                self._index((*path, each))

    def new_algebra(self, keeps_unit_loops: bool = False, knows_all_axes: bool = False) -> IndexAlgebra:
        """It knows the loops, and the axes of blocks that hold others, if those are known to keep to their domains."""
        sizes = [size for buffer in self.func.buffers for size in buffer.shape if isinstance(size, Var)]
        algebra = IndexAlgebra(self.loops(), sizes, keeps_unit_loops)
        for block in self.blocks():
            if (knows_all_axes or block.body.contains(Block)) and name_of(block).coverage is not Coverage.UNKNOWN:
                declare_ranges(algebra, domains_of(block.axes))
        return algebra

    def algebra_inside(self, block: Block) -> IndexAlgebra:
        """It knows the domains of the block's axes, and does not drop those of extent 1."""
        return declare_ranges(self.new_algebra(keeps_unit_loops=True), domains_of(block.axes))

    @functools.cached_property
    def algebra(self) -> IndexAlgebra:
        return self.new_algebra()

    @functools.cached_property
    def algebra_of_axes(self) -> IndexAlgebra:
        return self.new_algebra(knows_all_axes=True)

    @functools.cached_property
    def finder(self) -> _SiteFinder:
        finder = _SiteFinder()
        finder.visit(self.root)
        return finder

    @property
    def sites(self) -> list[Site]:
        return self.finder.sites

    def sites_within(self, block: Block) -> list[Site]:
        """Those inside a block, in terms of its axes and of its own loops. Code that goes there can name no others."""
        if block not in self._inner_sites:
            is_root = block is self.root
            self._inner_sites[block] = self.sites if is_root else self.finder.within_block(self.path(block), block)
        return self._inner_sites[block]

    def seen_from(self, block: Block, site: Site) -> Site:
        """One of `sites_within`."""
        inner = self.sites_within(block)
        return inner[site.time - inner[0].time]

    def sites_in(self, stmt: Stmt) -> list[Site]:
        return [site for site in self.sites if stmt in site.path]

    def sites_of(self, root: Var) -> list[Site]:
        return [site for site in self.sites if site.access.root is root]

    def loops(self) -> list[For]:
        return loops_in([path[-1] for path in self.paths.values()])

    def blocks(self) -> list[Block]:
        return [path[-1] for path in self.paths.values() if isinstance(path[-1], Block)]

    def blocks_in(self, stmt: For | Block) -> list[Block]:
        return [block for block in self.blocks() if stmt in self.path(block)[:-1]]

    def only_block(self, loop: For, refuse: Refusal) -> Block:
        for block in self.blocks():
            if loop in self.own_loops(block):
                return block
        raise refuse.error("the loop must hold one block and nothing else")

    def path(self, stmt: For | Block) -> Path:
        return self.paths[key_of(stmt)]

    def block(self, like: Block) -> Block:
        """What has become of a block of an earlier program."""
        block = self.path(like)[-1]
        assert isinstance(block, Block)
        return block

    def loop(self, like: For) -> For:
        return loops_in(self.path(like))[-1]

    def scope(self, stmt: For | Block) -> Block:
        """The block around a statement."""
        for outer in reversed(self.path(stmt)[:-1]):
            if isinstance(outer, Block):
                return outer
        raise ScheduleError(f"`{self.root.name}` is the root block, which holds all the others", self.root)

    def loops_around(self, stmt: For | Block) -> list[For]:
        """Those inside its scope."""
        return [] if stmt is self.root else loops_in(self.path(stmt)[len(self.path(self.scope(stmt))) : -1])

    def is_in_init(self, stmt: For | Block) -> bool:
        """Whether it is in the init of its scope, and so runs only in the first iteration of that."""
        return stmt is not self.root and any(each in self.path(stmt) for each in self.scope(stmt).init or ())

    def own_loops(self, block: Block) -> list[For]:
        """The loops around a block that hold nothing else."""
        path = self.path(block)
        first = len(path) - 1
        while isinstance(outer := path[first - 1], For) and len(outer.body) == 1:
            first -= 1
        return loops_in(path[first:])

    def new_loop(self, name: str, extent: Expr, origin: Stmt) -> For:
        """A loop from zero with no body yet, whose range the algebra knows."""
        loop = serial_loop(Var(name, extent.dtype), extent).at(origin)
        self.algebra.declare_loop(loop)
        return loop

    def cloned_loops(self, loops: Iterable[For], suffix: str = "") -> tuple[list[For], dict[Var, Expr]]:
        """Empty copies of loops, and the variables that replace theirs."""
        clones: list[For] = []
        renamed: dict[Var, Expr] = {}
        for loop in loops:
            var = renamed[loop.var] = loop.var.copy(name=loop.var.name + suffix)
            clones.append(substitute(loop.replace(var=var, body=seq()), renamed))
            self.algebra.declare_loop(clones[-1])
        return clones, renamed

    # Changes.

    def with_declared(self, domains: Mapping[Range, Range]) -> "ScheduledFunc":
        """With a note that the axes with these domains are to show larger ones."""
        added = {exact: self.declared.get(shown, shown) for exact, shown in domains.items() if exact is not shown}
        return ScheduledFunc(self.func, self.listed, {**self.declared, **added}) if added else self

    def edited(self, edits: Mapping[Stmt, Stmt | Callable[[Stmt], Stmt]]) -> "ScheduledFunc":
        """With statements replaced. A function is given its statement after the edits inside that.

        A loop goes if that leaves it with nothing to do.
        """
        around = {outer for stmt in edits for outer in self._path_to(stmt)[:-1]}

        def memory_of(block: Stmt) -> set[Node]:
            return set(walk(block, Buffer, Allocate))

        def visit(old: Stmt) -> Stmt:
            new = old
            if old in around:
                new = old.replace(**{name: seq([visit(each) for each in body]) for name, body in bodies(old)})
                if isinstance(new, Block) and new.axes and memory_of(new) != memory_of(old):
                    new = with_regions(new)
            if (edit := edits.get(old)) is not None:
                new = edit if isinstance(edit, Stmt) else edit(new)
            return seq() if old in around and isinstance(new, For) and not new.body else new

        return ScheduledFunc(self.func.replace(body=seq(visit(self.root))), self.listed, self.declared)

    def inserted(self, holder: For | Block, position: int, stmt: Stmt) -> "ScheduledFunc":
        """With a statement at a position in the body of what has become of `holder`."""
        now = self.path(holder)[-1]
        return self.edited({now: with_inserted(now, position, stmt)})

    def _path_to(self, stmt: Stmt) -> Path:
        """That of a loop, a block, or another statement that holds an allocation."""
        if isinstance(stmt, For | Block):
            return self.path(stmt)
        return next(home for home in self.homes.values() if home[-1] is stmt)

    def with_allocation(self, allocation: Allocate, home: For | Block | None) -> "ScheduledFunc":
        """With a buffer allocated at the top of `home`, if there is one, and no longer where it was."""
        data = allocation.data
        old = self.homes[data][-1] if data in self.homes else None
        new = None if home is None else self.path(home)[-1]
        if old is new:
            return self

        def move(stmt: Stmt, leaves: bool, arrives: bool) -> Stmt:
            if leaves:
                kept = {name: seq([each for each in body if not is_it(each)]) for name, body in bodies(stmt)}
                stmt = stmt.replace(**kept)
                if isinstance(stmt, Block):
                    stmt = stmt.replace(buffers=tuple(each for each in stmt.buffers if not is_it(each)))
            if isinstance(stmt, Block):
                stmt = stmt.replace(buffers=(*stmt.buffers, allocation)) if arrives else stmt
                return with_regions(stmt) if stmt.axes else stmt
            return stmt.replace(body=seq(allocation, stmt.body)) if arrives and isinstance(stmt, For) else stmt

        def is_it(stmt: Stmt) -> bool:
            return isinstance(stmt, Allocate) and stmt.data is data

        places = [stmt for stmt in (old, new) if stmt is not None]
        edits = {stmt: functools.partial(move, leaves=stmt is old, arrives=stmt is new) for stmt in places}
        added = {data: key_of(self.scope(new))} if old is None and isinstance(new, For) else {}
        return ScheduledFunc(self.edited(edits).func, self.listed | added, self.declared)

    def with_buffer(self, old: Buffer, new: Buffer) -> "ScheduledFunc":
        """With another buffer defined and used in place of one."""

        def allocation(stmt: Allocate) -> Stmt:
            return stmt.replace(data=new.data, buffer=new) if stmt.buffer is old else stmt

        body = seq(redirected(rewrite(self.func.body, {Allocate: allocation}), old, new))
        buffers = tuple(new if buffer is old else buffer for buffer in self.func.buffers)
        listed = {new.data if data is old.data else data: owner for data, owner in self.listed.items()}
        return ScheduledFunc(self.func.replace(body=body, buffers=buffers), listed, self.declared)

    def require_in_scope(self, refuse: Refusal) -> None:
        for symbol in free_symbols(self.func):
            refuse(f"`{symbol.name}` would be used where it is not defined")
