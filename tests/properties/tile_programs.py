"""Random tile kernels, which every target must run as the interpreter does.

All values are small integers, so every order of a sum gives the same result. A tile is either an operand, whose values
stay within 3 of zero, or holds sums of such values.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

import tir
from tests.properties.comparison import Disagreement, call_fenced, step
from tests.properties.dice import Dice
from tests.support import _call_on_gpu, assert_round_trips, has_gpu, numpy_type
from tir.script import from_source
from tir.transforms import PassContext

_BLOCKS = 2
_MAX_ELEMENTS = 8192
_FEATURES = {"wgmma": "wgmma_n", "mma": "mma_m16", "TMA": "tma_load", "cp.async": "cp_async_", "stmatrix": "stmatrix"}
_FEATURES |= {"ldmatrix": "ldmatrix", "producer": "_empty[", "multicast": "multicast", "TMA store": "tma_store"}


class Tile(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    scope: str
    is_operand: bool


def _text(values):
    return ", ".join(map(str, values))


class TileProgram:
    def __init__(self, seed, target):
        self._dice = dice = Dice.seeded(seed)
        self._random = np.random.default_rng(seed)
        arch = dice.pick(["sm_90a"] * 10 + ["sm_80"] * 2 + ["sm_89", "sm_75"])
        # A real GPU runs only code for its own architecture. On Hopper, sm_90 stands for those without wgmma.
        suffixes = {"cuda-sim": f" -arch={arch}", "cuda": " -arch=sm_90" * (arch != "sm_90a")}
        self.target = target + suffixes.get(target, "")
        self._is_regular = not dice.one_in(3)
        sizes = [64, 64, 128, 32, 16] if self._is_regular else [1, 3, 8, 16, 24, 33, 48, 64, 96, 192]
        self._sizes = [64 if self._is_regular else dice.pick(sizes), dice.pick(sizes), dice.pick(sizes)]
        self._dtype = dice.pick(["float16"] * 4 + ["bfloat16", "float32", "int8", "float8_e4m3fn"])
        self._sum_type = "int32" if self._dtype == "int8" else "float32"
        threads = dice.pick([128, 128, 256] if self._is_regular else [7, 32, 64, 96, 128, "(16, 8)", 256, 384])
        # Without tensor cores, a large GEMM would take the simulator minutes.
        self._has_mma = arch != "sm_75" and not (arch == "sm_80" and self._dtype.startswith("float8"))
        self._warpgroups = 2 if threads == 256 else 0
        self._params, self._views, self.arguments = [], [], []
        self._tiles, self._defined, self._counters = [], set(), []
        self._top, self._lines, self._depth, self._group = [], [], 0, None

        self._statements(dice.between(0, 2))
        self._loop() if not dice.one_in(3) else None
        self._statements(dice.between(1, 2))
        for tile in [each for each in self._tiles if each in self._defined][-3:]:
            self._store(tile)
        attrs = {key: True for key in ("tir.disable_tma", "tir.disable_warp_specialization") if dice.one_in(6)}
        launch = f"T.Kernel({_BLOCKS}, threads={threads}, cluster={dice.pick([1, 1, 2])}, attrs={attrs})"
        tiles = [f'{each.name} = T.alloc_{each.scope}({each.shape}, "{each.dtype}")' for each in self._tiles]
        body = [*self._views, f"with {launch} as bx:", *(f"    {each}" for each in (*tiles, *self._top, *self._lines))]
        self.text = f"@T.prim_func\ndef main({_text(self._params)}):\n" + "".join(f"    {each}\n" for each in body)

    def check(self):
        """Gives the features that the kernel came to use."""
        with step("reference"):
            func = from_source(self.text)
            assert_round_trips(func)
            expected = call_fenced(lambda *arrays: tir.interpret(func, *arrays), self.arguments)
        with step(self.target), PassContext(verify=True):
            module = tir.build(func, self.target)
            if self.target.split()[0] == "cuda" and not has_gpu():
                return []
            actual = self._run(module)
        for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            if wrong := np.argwhere(got != wanted).tolist():
                at = tuple(wrong[0])
                raise Disagreement(self.target, f"G{position} has {got[at]} at {wrong[0]}, not {wanted[at]}")
        return [name for name, word in _FEATURES.items() if word in (module.device_source or "")]

    def _run(self, module):
        if self.target.split()[0] != "cuda":
            return call_fenced(module, self.arguments)
        _call_on_gpu(module, *(arrays := [each.copy() for each in self.arguments]))
        return arrays

    # Tensors and tiles.

    def _emit(self, line, depth=0):
        self._lines.append("    " * (self._depth + depth) + line)

    def _tensor(self, shape, dtype, low=-3, high=3):
        name, sizes = f"G{len(self.arguments)}", list(shape)
        self.arguments.append(self._random.integers(low, high + 1, shape).astype("f4").astype(numpy_type(dtype)))
        if self._dice.one_in(6):
            axis = self._dice.below(len(shape))
            self._views.append(f"{name}_size = T.int32()")
            sizes[axis] = f"{name}_size"
        self._params.append(f"{name}_handle: T.handle")
        self._views.append(f'{name} = T.match_buffer({name}_handle, ({_text(sizes)},), "{dtype}")')
        return name

    def _number(self):
        """From 0 to 3, and the same in all threads."""
        dice = self._dice
        if dice.one_in(8):
            return f"{self._tensor((_BLOCKS,), 'int32', 0, 3)}[bx]"
        return dice.pick([*(f"{each} % 4" for each in self._counters * 3), "bx", "0", "1"])

    def _window(self, shape, dtype, is_own=False):
        """A tensor, and the corner of a tile that may hang over its edges. If it `is_own`, each block has its own."""
        dice, sizes, corner = self._dice, [], []
        for size in shape:
            is_odd = dice.one_in(10 if self._is_regular else 3)
            sizes.append(max(size * dice.between(1, 3) + (dice.pick([-1, 5, 8]) if is_odd else dice.pick([0, -16])), 1))
            corner.append(f"{self._number()} * {size}" + dice.pick([" + 1", " - 8", " + 16"]) * dice.one_in(8))
        if is_own or dice.one_in(4):
            sizes, corner = [_BLOCKS, *sizes], ["bx", *corner]
        return self._tensor(tuple(sizes), dtype), corner

    def _shape(self, rank=2):
        shape = tuple(self._dice.pick(self._sizes) for _ in range(rank))
        return shape if math.prod(shape) <= _MAX_ELEMENTS else (shape[0], 32)

    def _fitting(self, shape, is_operand, scope):
        return [
            each
            for each in self._tiles
            if (each.shape, each.is_operand) == (shape, is_operand)
            and scope in (None, each.scope)
            and (self._group is None or each.scope == "shared" or each in self._group)
        ]

    def _target(self, shape, is_operand=True, scope=None):
        """A tile to overwrite."""
        dice, known = self._dice, self._fitting(shape, is_operand, scope)
        if known and (dice.one_in(3) or len(known) > 2):
            return dice.pick(known)
        scope = scope or dice.pick(["shared", "fragment"])
        tile = Tile(
            f"{scope[0]}{len(self._tiles)}", shape, self._dtype if is_operand else self._sum_type, scope, is_operand
        )
        self._tiles.append(tile)
        if self._group is not None:
            self._group.append(tile)
        return tile

    def _source(self, shape, is_operand=True, scope=None):
        """A tile that has values. A new one gets them here, or else before all the loops."""
        dice = self._dice
        known = [each for each in self._fitting(shape, is_operand, scope) if each in self._defined]
        if known and not dice.one_in(3):
            return dice.pick(known)
        tile = self._target(shape, is_operand, scope)
        if self._group is not None or not dice.one_in(4 if is_operand else 1):
            self._load(tile)
            return tile
        outer = self._lines, self._depth, self._counters
        self._lines, self._depth, self._counters = self._top, 0, []
        self._load(tile) if is_operand or dice.one_in(4) else self._emit(f"T.clear({tile.name})")
        self._lines, self._depth, self._counters = outer
        self._defined.add(tile)
        return tile

    def _parallel(self, shape):
        indices = list("ij"[: len(shape)])
        self._emit(f"for {_text(indices)} in T.Parallel({_text(shape)}):")
        return indices

    def _shifted(self, corner, indices):
        lead = len(corner) - len(indices)
        return _text([*corner[:lead], *(f"{a} + {b}" for a, b in zip(corner[lead:], indices, strict=True))])

    # Statements.

    def _statements(self, count):
        kinds = [self._gemm] * 4 + [self._map] * 3 + [self._reduce, self._scan, self._slice, self._copy]
        kinds += [self._update, self._scalar, lambda: self._store(self._source(self._shape()))]
        for _ in range(count):
            controls = [self._loop] * (3 if not self._depth else 1) + [self._branch] if self._depth < 2 else []
            controls += [self._warpgroup] * bool(self._warpgroups and self._group is None and self._dice.one_in(3))
            self._dice.pick(kinds + controls)()

    @contextlib.contextmanager
    def _inside(self, header, counter=None, always_runs=False):
        outer, counters = set(self._defined), self._counters
        self._emit(header)
        self._depth, self._counters = self._depth + 1, counters + [counter] * bool(counter)
        yield
        self._depth, self._counters = self._depth - 1, counters
        if not always_runs:
            at_top = {each for each in self._defined if any(f"{each.name})" in line for line in self._top)}
            self._defined = outer | at_top

    def _loop(self):
        dice, k = self._dice, f"k{len(self._lines)}"
        trips = dice.pick([0, 1, 2, 3, 5, 5, f"{self._number()} + 1", self._number()])
        if dice.one_in(10):
            self._emit(f'{k} = T.alloc_var("int32")')
            with self._inside(f"while {k} < 2:", k):
                self._statements(dice.between(1, 2))
                self._emit(f"{k} += 1")
            return
        first = dice.pick([0, 0, 0, 1])
        loop = dice.pick([f"T.Pipelined({first}, {trips}, num_stages={dice.between(1, 3)})"] * 5 + [f"range({trips})"])
        with self._inside(f"for {k} in {loop}:", k, trips in (2, 3, 5)):
            self._gemm() if dice.one_in(2) else None
            self._statements(dice.between(1, 3))
            if dice.one_in(16):
                self._emit(f"if {k} == 1:")
                self._emit(dice.pick(["break", "continue"]), 1)

    def _branch(self):
        with self._inside(f"if {self._number()} != 1:"):
            self._statements(self._dice.between(1, 2))

    def _warpgroup(self):
        with self._inside(f"with T.ws({self._dice.below(self._warpgroups)}):", always_runs=True):
            self._group = []
            self._statements(self._dice.between(1, 2))
            for tile in [each for each in self._group if each.scope == "fragment"]:
                self._store(tile) if tile in self._defined else None
                self._defined.discard(tile)
                self._tiles[self._tiles.index(tile)] = tile._replace(is_operand=None)  # No other code may use it.
        self._group = None

    def _load(self, tile):
        dice = self._dice
        name, corner = self._window(tile.shape, self._dtype if dice.one_in(8) else tile.dtype)
        if not dice.one_in(5):
            self._emit(f"T.copy({name}[{_text(corner)}], {tile.name})")
        else:
            at = self._parallel(tile.shape)
            place = [f"{self._tensor(tile.shape[:1], 'int32', -1, 70)}[i]", *at[1:]] if dice.one_in(2) else at
            self._emit(f"{tile.name}[{_text(at)}] = {name}[{self._shifted(corner, place)}]", 1)
        self._defined.add(tile)

    def _store(self, tile):
        dice = self._dice
        is_atomic, is_transposed = dice.one_in(5), dice.one_in(6)
        dtype = self._sum_type if is_atomic else "float16" if dice.one_in(3) else tile.dtype
        name, corner = self._window(tile.shape[:: -1 if is_transposed else 1], dtype, is_own=not is_atomic)
        if is_transposed or dice.one_in(4):
            at = self._parallel(tile.shape)
            place, value = (
                f"{name}[{self._shifted(corner, at[:: -1 if is_transposed else 1])}]",
                f"{tile.name}[{_text(at)}]",
            )
            mask = f"if i < 17 * {self._number()} + 5:" if dice.one_in(2) else None
            self._emit(mask, 1) if mask else None
            self._emit(
                f'T.atomic_add({place}, T.cast({value}, "{dtype}"))' if is_atomic else f"{place} = {value}",
                1 + bool(mask),
            )
        elif is_atomic:
            self._emit(f"T.atomic_add({name}[{_text(corner)}], {tile.name})")
        else:
            self._emit(f"T.copy({tile.name}, {name}[{_text(corner)}])")
            if tile.is_operand and dice.one_in(4):
                self._emit(f"T.copy({name}[{_text(corner)}], {(again := self._target(tile.shape)).name})")
                self._defined.add(again)

    def _gemm(self):
        dice, (m, n) = self._dice, self._shape()
        m, k = self._sizes[0] if dice.one_in(2) else m, dice.pick([each for each in self._sizes if each <= 64] or [32])
        n = n if m * n <= _MAX_ELEMENTS else 32
        is_on_tensor_cores = self._has_mma and self._is_regular and k * numpy_type(self._dtype).itemsize >= 32
        if not is_on_tensor_cores and m * n * k > _MAX_ELEMENTS:
            m, n, k = (m, n, 1) if dice.one_in(3) else (min(m, 32), min(n, 24), min(k, 16))
        flips = dice.one_in(5), dice.one_in(2)
        a = self._source((k, m) if flips[0] else (m, k), scope=dice.pick(["shared", "shared", "fragment"]))
        b = self._source((n, k) if flips[1] else (k, n), scope=dice.pick(["shared"] * 7 + ["fragment"]))
        clear, scope = dice.pick([True, False, False, f"{self._number()} == 0"]), dice.pick(["fragment"] * 9 + [None])
        c = (self._target if clear is True else self._source)((m, n), False, scope)
        policy = dice.pick(["Square", "FullRow", "FullCol"])
        self._emit(f'T.gemm({a.name}, {b.name}, {c.name}, {_text(flips)}, "{policy}", {clear}, precision="tf32")')
        self._defined.add(c)

    def _any(self, shape):
        sums = [each for each in self._fitting(shape, False, None) if each in self._defined]
        return self._dice.pick(sums) if sums and not self._dice.one_in(3) else self._source(shape)

    def _map(self):
        dice = self._dice
        shape = dice.pick([each.shape for each in self._tiles[-3:]] + [self._shape()])
        m, n, at = shape[0], shape[-1], _text("ij"[: len(shape)])
        reads = [(shape, at)] * 3 + [((m,), "i"), ((m,), f"{m - 1} - i")]
        if len(shape) == 2:
            reads += [((n,), "j"), ((n, m), "j, i"), (shape, "i, j // 2"), (shape, f"(i + {self._number()}) % {m}, j")]
        terms = [(self._any(own), index) for own, index in (dice.pick(reads) for _ in range(dice.between(1, 3)))]
        target = self._target(shape)
        terms = [f'T.cast({tile.name}[{index}], "int32")' for tile, index in terms if tile is not target or index == at]
        self._parallel(shape)
        self._emit(f"{target.name}[{at}] = ({' + '.join([*terms, 'i'])}) % 7 - 3", 1)
        self._defined.add(target)

    def _update(self):
        """A sum into elements that several iterations share."""
        shape, axis = self._shape(), self._dice.below(2)
        source, total = self._source(shape), self._source((shape[axis],), False)
        self._parallel(shape)
        self._emit(f'{total.name}[{"ij"[axis]}] += T.cast({source.name}[i, j], "{total.dtype}")', 1)

    def _reduce(self):
        dice, shape, axis = self._dice, self._shape(), self._dice.pick([1, 1, 0])
        op, clear = dice.pick(["sum", "max", "min", "absmax"]), dice.one_in(2)
        source = self._source(shape) if op == "sum" else self._any(shape)
        total = (self._target if clear else self._source)((shape[1 - axis],), False)
        self._emit(f"T.reduce_{op}({source.name}, {total.name}, {axis}, {clear})")
        self._defined.add(total)

    def _scan(self):
        dice = self._dice
        shape = self._shape(dice.between(1, 2))
        source, target = self._source(shape), self._target(shape, False)
        self._emit(f"T.cumsum({source.name}, {target.name}, {dice.below(len(shape))}, {dice.one_in(3)})")
        self._defined.add(target)

    def _copy(self):
        shape = self._shape()
        source = self._any(shape)
        target = self._target(shape, source.is_operand)
        self._emit(f"T.copy({source.name}, {target.name})")
        self._defined.add(target)

    def _slice(self):
        dice, shape = self._dice, self._shape()
        source, target = self._source(shape), self._source(shape)
        sizes = [dice.pick([size, max(size // 2, 1), max(size // 4, 1), dice.between(1, size)]) for size in shape]

        def part(tile):
            starts = [
                dice.pick([0, a - b, f"{self._number()} % 2 * {a - b}"]) for a, b in zip(shape, sizes, strict=True)
            ]
            return f"{tile.name}[{_text(f'{a}:{a} + {b}' for a, b in zip(starts, sizes, strict=True))}]"

        self._emit(f"T.fill({part(target)}, 2)" if dice.one_in(3) else f"T.copy({part(source)}, {part(target)})")

    def _scalar(self):
        """Every thread reads one element."""
        shape = self._shape(self._dice.between(1, 2))
        source, target = self._source(shape), self._target(self._shape())
        self._emit(f"T.fill({target.name}, {source.name}[{_text(self._dice.below(size) for size in shape)}])")
        self._defined.add(target)
