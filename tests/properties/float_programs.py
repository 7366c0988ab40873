"""Random unscheduled float programs, at sizes that reach each automatic schedule, checked against intervals.

An output is checked as soon as it is defined, and then taken as known. So whatever reads it must have read that very
value, and a sum of squares about a mean that is an output is held to a few last digits, however large the mean is.
"""

import contextlib
import math
import zlib

import ml_dtypes
import numpy as np

import tir
from tests.properties.comparison import Disagreement, call_fenced, step
from tests.properties.dice import Dice
from tests.properties.float_data import make_array
from tests.properties.float_definitions import ARGMAX, EXTREMA, SCAN, SUMS, Definition, Oracle, Tensor, nest, spread
from tests.properties.intervals import Interval
from tests.properties.statements import indented
from tests.support import has_gpu
from tir.script import from_source

_SHORT = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 33, 49, 64]
_MEDIUM = [65, 100, 127, 128, 130, 197, 256, 260, 384, 511, 512, 768, 1000, 1024, 1030]
_LONG = [2048, 2050, 3001, 4096, 4100, 8192, 8200, 12288, 16384, 16390]
_READ_TWICE = [20000, 28680, 32768, 32772, 33001, 40000, 66000]  # Too long for registers, and then for shared memory.
_SIDES = [5, 8, 16, 17, 24, 33, 40, 64, 72, 128, 130, 136]
_MANY, _VERY_MANY = 10_000, 100_000  # Elements.
_FILLER = 77  # What an output holds before the call.
_MIN_ON_CPU = 8192  # A smaller nest is left as it is written.
_LONGEST_SIMULATED_IN_ORDER = 260  # The simulator takes as long for one thread's step as for a whole grid's.


class FloatProgram:
    """The sizes depend on the target too, since each has other thresholds and other costs."""

    def __init__(self, seed, target):
        self.seed, self.target, self._dice = seed, target, Dice.seeded(seed)
        self._pick, self._one_in = self._dice.pick, self._dice.one_in
        self._stored = self._pick(["float32"] * 5 + ["float16", "bfloat16", "float64"])
        self.inputs, self.definitions = {}, []
        self._style = self._pick(["block"] * 5 + ["loops", "scalar", "mixed", "mixed"])
        self._pick([self._rows] * 7 + [self._product] * 2 + [self._elementwise])()
        self._observed = {each.tensor.name for each in self.definitions if self._one_in(2 if each.reducer else 8)}
        self._shares_a_loop = self._style in ("loops", "scalar") and self._one_in(2)
        # A GPU module for symbolic sizes has a dozen kernels, and takes seconds to build.
        is_symbolic = self._one_in(4 if target == "llvm" else 50)
        self._symbolic = [self._pick(list(self.sizes)) for _ in range(is_symbolic * self._pick([1, 1, 2]))]
        if self._one_in(25):
            self.sizes[self._pick([*self.sizes, *self._along])] = 0
        self.full_target = target
        if target == "cuda-sim":
            # The checks for races and for unwritten memory double its time.
            is_checked = self._length(self.sizes) < _MANY and self._one_in(4)
            self.full_target += self._pick([""] * 4 + [" -arch=sm_80", " -arch=sm_75"]) + " -checks=0" * (
                not is_checked
            )

    # Pieces of formulas.

    def _input(self, axes, role="data"):
        tensor = Tensor(f"In{len(self.inputs)}", "".join(axes), self._stored)
        self.inputs[tensor] = role
        return tensor

    def _widened(self, text):
        return str(text) if self._dtype == self._stored else f'T.Cast("{self._dtype}", {text})'

    def _load(self, axes, role="data"):
        return self._widened(self._input(axes, role))

    def _literal(self, *options):
        value = self._pick(options)
        return f"T.{self._dtype}({value!r})" if math.isfinite(value) else f'T.{self._dtype}("{value}")'

    @property
    def _lowest(self):
        return float(ml_dtypes.finfo(self._dtype).min)

    def _shuffled(self, axes):
        axes = list(axes)
        return "".join(axes.pop(self._dice.below(len(axes))) for _ in range(len(axes)))

    def _without(self, reduced):
        return "".join(axis for axis in self._axes if axis not in reduced)

    def _count(self, axes):
        return f'T.Cast("{self._dtype}", {" * ".join(axes.upper())})'

    def _define(self, axes, *factors, reduced="", reducer=None, start=None, dtype=None, **freedoms):
        tensor = Tensor(f"T{len(self.definitions)}", axes, dtype or self._dtype)
        style = (
            self._pick(["block", "block", "split block", "loops", "scalar"]) if self._style == "mixed" else self._style
        )
        is_slow = self.target == "cuda-sim" and self._length(reduced) > _LONGEST_SIMULATED_IN_ORDER
        loops = "".join(dict.fromkeys(axes + reduced))
        if is_slow or (style == "split block" and not loops):
            style = "block"
        loops = self._shuffled(loops) if self._one_in(4) else loops
        has_halves = self._stored.endswith("16") and self.target != "llvm" and len(loops) > 2
        factors = tuple(map(str, factors))
        self.definitions.append(
            Definition(tensor, factors, loops, style, reduced, reducer, start, has_halves, **freedoms)
        )
        return tensor

    def _length(self, axes):
        return math.prod(self.sizes[axis] for axis in axes)

    def _named(self, formula):
        """Sometimes through a buffer of its own, which a schedule will compute again for each reader."""
        return f"({formula})" if self._one_in(3) else self._define(self._axes, formula)

    def _sum(self, *factors, over=None, **freedoms):
        over = over or self._along
        start = None if self._one_in(12) else self._literal(0.0, 0.0, 0.0, -0.0, 1.5)
        return self._define(
            self._without(over), *factors, reduced=over, reducer=self._pick(SUMS), start=start, **freedoms
        )

    def _extremum(self, x, over=None, is_maximum=None):
        over, is_maximum = over or self._along, not self._one_in(3) if is_maximum is None else is_maximum
        reducer = self._pick([form for form, (kind, _) in EXTREMA.items() if kind == is_maximum])
        sign = 1 if is_maximum else -1
        start = None if self._one_in(12) else self._literal(*[-sign * math.inf, sign * self._lowest] * 3, 0.0)
        return self._define(self._without(over), x, reduced=over, reducer=reducer, start=start)

    def _finish(self, formula):
        is_narrowed = self._dtype != self._stored
        axes = self._shuffled(self._axes) if self._one_in(10) else self._axes
        self._define(axes, f'T.Cast("{self._stored}", {formula})' if is_narrowed else formula, dtype=self._stored)

    def _choose_dtype(self):
        self._dtype = "float32" if self._stored.endswith("16") and not self._one_in(5) else self._stored

    # Elementwise work.

    def _some_axes(self):
        options = [self._axes, self._along, self._along, self._without(self._along), self._shuffled(self._axes)]
        return self._pick(options[:-1] if self.target == "cuda-sim" and self._length(self._axes) > _MANY else options)

    def _changed(self, x):
        def scale():
            return self._load("", "weights") if self._one_in(4) else self._literal(0.3, 0.125, 0.08838835, -1.7)

        def other(role="weights"):
            return self._load(self._some_axes(), role)

        first, last = self._axes[0], self._axes[-1]
        lowest = self._literal(-math.inf, self._lowest, max(-1e9, self._lowest))
        forms = [
            lambda: f"{x} * {scale()}",
            lambda: f"{x} * {scale()}",
            lambda: f"{x} * {scale()} + {other('mask')}",
            lambda: f"({x} + {other('mask')}) * {scale()}",
            lambda: f"{x} * {other()} {self._pick('+-')} {other()}",
            lambda: f"{x} {self._pick('+-*/')} {other()}",
            lambda: f"T.if_then_else({last} <= {first}, {x} * {scale()}, {lowest})",
            lambda: f"T.Select({other()} > {self._literal(0.0)}, {x}, {lowest}) * {scale()}",
            lambda: self._pick(list(EXTREMA)[:4]).format(x, self._literal(0.0, -0.0, 1.0)),
            lambda: self._pick(list(EXTREMA)[:4]).format(x, other("data")),
            lambda: self._pick(["-{}", "T.abs({})"]).format(x),
        ]
        return self._named(self._pick(forms)())

    def _operand(self):
        source = self._input(self._axes)
        x = self._widened(source)
        if self._one_in(12):
            axis = self._pick(self._axes)
            shifted, mirrored = (
                self._widened(source.at(**{axis: index})) for index in (f"{axis} - 1", f"{axis.upper()} - 1 - {axis}")
            )
            x = self._pick([mirrored, f"T.if_then_else({axis} >= 1, {shifted}, {self._literal(0.0, -math.inf)})"])
        for _ in range(self._pick([0, 0, 1, 1, 1, 2])):
            x = self._changed(x)
        return x

    def _elementwise(self):
        self._choose_dtype()
        self._choose_rows(self._pick(_SHORT + _MEDIUM))
        x = self._changed(self._operand())
        if self._one_in(2):
            x = f"{x} {self._pick('+-*')} {self._load(self._axes[::-1])}"
        self._finish(x)

    # Reductions along rows, and what goes over the rows again.

    def _choose_rows(self, length):
        elements = self._pick([_MIN_ON_CPU, 10_000, 20_000] if self.target == "llvm" else [300, 2000, 2000, 9000])
        if self._one_in({"cuda": 25, "llvm": 100, "cuda-sim": 400}[self.target]):
            elements = self._pick([300_000, 600_000])
        count = -(-elements // length) + self._pick([0, 0, 1, 2])
        self.sizes = {"i": count + -count % self._pick([1, 1, 8] if count > 8 else [1]), "j": length}
        self._axes, self._along = self._pick(["ij", "ij", "ji"]), "j"
        if self._one_in(5):
            # A third axis, as one more of the rows or of the reduced ones.
            parent, size = self._pick("ij"), self._pick([2, 3, 4, 8])
            self.sizes |= {"b": size, parent: -(-self.sizes[parent] // size)}
            self._axes, self._along = self._shuffled("bij"), "j" if parent == "i" else "bj"
        elif count == 1 and self._one_in(2):
            self.sizes, self._axes = {"j": length}, "j"

    def _rows(self):
        self._choose_dtype()
        lengths = [_SHORT] * 5 + [_MEDIUM] * 6 + [_LONG] * 2 + [_READ_TWICE] * (2 if self.target == "cuda" else 1)
        self._choose_rows(self._pick(self._pick(lengths)))
        kinds = [self._plain_reductions] * 4 + [self._softmax] * 3 + [self._centred] * 3
        kinds += [self._compared, self._both_ways] * 2 + [self._scan, self._pooling]
        self._pick(kinds)(self._operand())

    def _plain_reductions(self, x):
        for _ in range(self._pick([1, 1, 2])):
            over = self._axes if self._one_in(6) else self._along
            match self._pick(["sum", "sum", "dot", "extremum", "extremum", "extremum", ARGMAX]):
                case "sum":
                    self._sum(*[x] * self._pick([1, 1, 2]), over=over)
                case "dot":
                    self._sum(x, self._load(self._along, "weights"), over=over)
                case "extremum":
                    self._extremum(x, over)
                case _:
                    start = self._literal(-math.inf, self._lowest)
                    self._define(self._without("j"), x, reduced="j", reducer=ARGMAX, start=start, dtype="int32")

    def _softmax(self, x):
        top = self._extremum(x, is_maximum=True)
        power = self._named(f"T.exp({x} - {top})")
        total = self._sum(power)
        if not self._one_in(5):
            self._finish(self._pick([f"{power} / {total}"] * 3 + [f"{x} - {top} - {total}"]))

    def _centred(self, x):
        kept, count = self._without(self._along), self._count(self._along)
        is_mean = not self._one_in(3)
        centre = self._define(kept, f"{self._sum(x)} / {count}") if is_mean else self._extremum(x)
        distance = self._named(f"{x} - {centre}")
        may_be_one_pass = is_mean and self.target != "llvm"
        squares = self._sum(distance, distance, may_be_one_pass=may_be_one_pass)
        if self._one_in(4):
            excess = self._sum(distance, may_be_one_pass=may_be_one_pass)
            squares = self._define(kept, f"{squares} - {excess} * {excess} / {count}")
        if not self._one_in(5):
            normed = f"{distance} / T.sqrt({squares} / {count} + {self._literal(1e-3)})"
            self._finish(self._pick([normed, f"{normed} * {self._load(self._along, 'weights')}", f"{x} + {squares}"]))

    def _compared(self, x):
        top, one, zero = self._extremum(x), self._literal(1.0), self._literal(0.0)
        formula = self._pick([f"T.Select({x} == {top}, {one}, {zero})", f"{x} - {top}", f"{x} / {top}"])
        self._sum(formula) if self._one_in(3) else self._finish(formula)

    def _both_ways(self, x):
        """As in the gradient of a layer norm."""
        gradient = self._load(self._axes, "weights")
        along = self._sum(x, gradient) if self._one_in(2) else self._extremum(x)
        self._finish(f"{gradient} - {x} * {along}")
        across = self._without(self._along) or self._along
        self._extremum(x, across) if self._one_in(3) else self._sum(x, over=across)

    def _scan(self, x):
        """Its iterations depend on each other, which leaves it to the fallback."""
        axis = min(self._axes, key=self.sizes.get)
        if len(self._axes) == 1 or self.sizes[axis] > _LONGEST_SIMULATED_IN_ORDER:
            return self._softmax(x)
        self._style = "loops"
        return self._define(self._axes, x, reduced=axis, reducer=SCAN, start=self._literal(0.0, -0.0))

    def _pooling(self, x):
        if not isinstance(x, Tensor):
            x = self._define(self._axes, x)
        self.sizes["k"], is_sum = self._pick([2, 3, 5]), self._one_in(2)
        padding = self._literal(0.0 if is_sum else -math.inf)
        window = f"T.if_then_else(j + k < J, {x.at(j='j + k')}, {padding})"
        self._axes += "k"
        self._sum(window, over="k") if is_sum else self._extremum(window, "k", is_maximum=True)

    # Matrix products.

    def _product(self):
        self._stored = self._pick([self._stored, self._stored, "float16", "bfloat16"])
        self._choose_dtype()
        is_thin = self._one_in(3)
        m, n = self._pick([1, 2, 3, 4, 8] if is_thin else _SIDES), self._pick(_SIDES + [2, 4, 256] * is_thin)
        depth = self._pick(_SHORT + [128, 136, 264] + [512, 520, 1030] * is_thin + [4100] * (m * n <= 64) * 8)
        if self.target == "llvm":
            depth = max(depth, -(-_MIN_ON_CPU // (m * n)))
        self.sizes = dict(zip(self._shuffled("ij"), (m, n), strict=True)) | {"k": depth}
        batch, self._along = "b" * self._one_in(6), "k"
        self.sizes |= {"b": self._pick([2, 3])} if batch else {}
        factors = []
        for side, role in zip("ij", self._pick([("data", "weights"), ("weights", "data")]), strict=True):
            self._axes = batch + self._shuffled(side + "k")
            x = self._load(self._axes, role)
            factors.append(self._changed(x) if self._one_in(6) else x)
        self._axes = batch + "ijk"
        result = self._sum(*factors)
        if self.seed % 3 == 0:  # A second GEMM with the same left operand, as in SwiGLU.
            result = f"{result} * {self._sum(factors[0], self._load(batch + self._shuffled('jk'), role))}"
        self._axes, self._along = batch + "ij", "j"
        if not self._one_in(3):
            self._finish(self._changed(result) if self._one_in(2) else result)
        self._along = "k"

    # The script, and its calls.

    @property
    def _used_inputs(self):
        return [tensor for tensor in self.inputs if any(tensor.name in each.reads for each in self.definitions)]

    @property
    def _outputs(self):
        read = {name for each in self.definitions for name in each.reads}
        return [
            each.tensor
            for each in self.definitions
            if each.tensor.name in self._observed or each.tensor.name not in read or (each.reducer and not each.start)
        ]

    @property
    def text(self):
        def declared(tensor):
            return f'({"".join(axis.upper() + ", " for axis in tensor.axes)}), "{tensor.dtype}"'

        outputs = self._outputs
        params = [f"{each.name}: T.Buffer({declared(each)})" for each in (*self._used_inputs, *outputs)]
        params += [f"{axis.upper()}: T.int32" for axis in self._scalar_sizes]
        scratch = [each.tensor for each in self.definitions if each.tensor not in outputs]
        for each in self.definitions:
            if each.reducer == ARGMAX:
                scratch.append(Tensor(f"{each.tensor.name}_best", each.tensor.axes, self._dtype))
        body = [f"{each.name} = T.alloc_buffer({declared(each)})" for each in scratch]
        outer = "i" * (self._shares_a_loop and all(map(self._stays_in_its_row, self.definitions)))
        body += nest(outer, [line for each in self.definitions for line in each.lines(outer)])
        sizes = {axis: "T.int32()" if axis in self._symbolic else size for axis, size in self.sizes.items()}
        head = [f"{axis.upper()} = {size}" for axis, size in sizes.items() if axis not in self._scalar_sizes]
        return "\n".join([*head, "@T.prim_func", f"def main({', '.join(params)}):", *indented(body)])

    @property
    def _scalar_sizes(self):
        """The symbolic sizes that no argument's shape gives."""
        given = {axis for each in (*self._used_inputs, *self._outputs) for axis in each.axes}
        return sorted(set(self._symbolic) - given)

    @staticmethod
    def _stays_in_its_row(definition):
        return "i" in definition.tensor.axes and "i" not in definition.reduced and "block" not in definition.style

    def _is_serial(self, definition):
        is_ordered = definition.reducer and "block" not in definition.style
        return is_ordered and self._length(set(definition.loops) - set(definition.reduced)) <= 1

    def _sizes_of_calls(self):
        random, elements = np.random.default_rng(self.seed), self._length(self.sizes)
        most_calls, many = (3, _MANY) if self.target == "cuda-sim" else (5, _VERY_MANY)
        calls = [self.sizes] * (2 if elements > many else most_calls)
        for axis in self._symbolic:
            most = 2 * max(self.sizes[axis], 8)
            sizes = [size for size in _SHORT + _MEDIUM + _LONG if size <= most]
            calls += [self.sizes | {axis: int(size)} for size in (0, *random.choice(sizes, 2))]
        return calls

    def _arguments(self, call, sizes):
        arrays, starts = {}, {each.tensor for each in self.definitions if each.reducer and not each.start}
        for tensor in (*self._used_inputs, *self._outputs):
            shape = [sizes[axis] for axis in tensor.axes]
            if tensor in self.inputs or tensor in starts:
                random = np.random.default_rng([self.seed, call, zlib.crc32(tensor.name.encode())])
                along = [position for position, axis in enumerate(tensor.axes) if axis in self._along]
                is_tame = call == 0 and "k" in self._along
                role = self.inputs.get(tensor, "weights")
                arrays[tensor] = make_array(random, role, shape, tensor.dtype, along, is_tame)
            else:
                arrays[tensor] = np.full(shape, _FILLER, tensor.dtype)
        return arrays

    def check(self):
        """The rules that scheduled it, and its traits. Without a GPU, "cuda" is only compiled."""
        with step(self.target):
            try:
                candidates = [self.seed // 2 % 7 * (self.seed % 2)] * 4  # Half the programs take the defaults.
                module = tir.build(from_source(self.text).with_attr("tir.candidates", candidates), self.full_target)
            except tir.TirError as error:
                # A GPU may refuse plain loops of which none is independent.
                if "cannot run the loop" in error.message and any(map(self._is_serial, self.definitions)):
                    return {"(refused)"}
                raise
        for call, sizes in enumerate(self._sizes_of_calls() if self.target != "cuda" or has_gpu() else ()):
            before = self._arguments(call, sizes)
            with step(self.target):
                arguments = [*before.values(), *(sizes[axis] for axis in self._scalar_sizes)]
                after = dict(zip(before, call_fenced(module, arguments, self.target == "cuda"), strict=False))
            with np.errstate(all="ignore"):
                problem = self._problem(sizes, before, after)
            if problem:
                raise Disagreement(self.full_target, f"{problem}, in call {call} with {sizes}")
        traits = {
            "(tensor cores)": "mma" in (module.device_source or ""),
            "(cluster)": "store_in" in (module.device_source or ""),
            "(symbolic)": self._symbolic,
            "(empty)": self._symbolic or 0 in self.sizes.values(),
        }
        return {*module.rules.values(), *(trait for trait, is_present in traits.items() if is_present)}

    def cut_down(self):
        """Drop each definition that no other reads, and each output, without which it still fails."""
        for definition in self.definitions[::-1]:
            name, before = definition.tensor.name, (self.definitions, self._observed)
            self._observed = {each.name for each in self._outputs} - {name}
            if not any(name in each.reads for each in self.definitions):
                self.definitions = [each for each in self.definitions if each is not definition]
            with contextlib.suppress(Disagreement):
                if self.definitions:
                    self.check()
                self.definitions, self._observed = before
        return self

    def _problem(self, sizes, before, after):
        oracle = Oracle(sizes)
        for tensor, array in before.items():
            oracle.set(tensor, Interval.of(spread(array, tensor.axes)))
        for definition in self.definitions:
            tensor, interval = definition.tensor, oracle.interval_of(definition)
            if tensor in after:
                actual = Interval.of(spread(after[tensor], tensor.axes))
                if (is_wrong := (interval.unfused or interval).excludes(actual.low)).any():
                    return _described(tensor, interval.unfused or interval, actual.low, is_wrong)
                actual.extremum_of, interval = interval.extremum_of, actual
            oracle.set(tensor, interval)
        return None


def _described(tensor, interval, actual, is_wrong):
    where = tuple(np.argwhere(is_wrong)[0])
    ends = (interval.low, interval.high, interval.may_be_nan)
    low, high, may_be_nan = (np.broadcast_to(each, actual.shape)[where] for each in ends)
    allowed = "nan" if np.isnan(low) else f"in [{low}, {high}]" + " or nan" * bool(may_be_nan)
    element = tensor.at(**dict(zip("bijk", map(str, where), strict=True)))
    return f"{element} is {actual[where]}, not {allowed} ({is_wrong.sum()} of {is_wrong.size} are wrong)"
