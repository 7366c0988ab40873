"""Random runs of plain loops that read and overwrite the same few arrays, which a schedule must keep in order."""

import contextlib
import textwrap

import numpy as np

import tir
from tests.properties.comparison import after_call, check_function
from tests.properties.dice import Dice
from tir.script import from_source

# The axes of each buffer: `i` has m steps and `j` has n. The last three are allocated, and filled before any use.
AXES = {"A": "ij", "B": "ij", "U": "i", "V": "j", "S": "", "C": "ij", "P": "i", "Q": "j"}
# The CPU leaves small nests as they are written.
SHAPES = [(1, 1), (1, 16), (33, 1), (8, 8), (3, 40), (96, 96), (97, 97), (130, 68), (3, 9000), (9000, 3), (1, 40000)]
ARGUMENTS, SCRATCH = "ABUVS", "CPQ"


class Updates:
    def __init__(self, seed):
        self.seed, self.dice = seed, Dice.seeded(seed)
        self.sizes = dict(zip("ij", self.dice.pick(SHAPES), strict=True))
        self.is_square = self.sizes["i"] == self.sizes["j"]
        self.is_symbolic = self.dice.one_in(5)
        symbols = {"i": "m", "j": "m" if self.is_square else "n"}
        self.extents = symbols if self.is_symbolic else self.sizes
        # With few buffers, one is often written several times.
        self.buffers = [name for name in AXES if name == "A" or not self.dice.one_in(3)]
        self.text = self.function()

    def shape(self, name):
        return f"({''.join(f'{self.extents[axis]}, ' for axis in AXES[name])})"

    def function(self):
        lines = [f"{size} = T.int32()" for size in dict.fromkeys(self.extents.values()) if self.is_symbolic]
        lines += [f'{name} = T.match_buffer({name.lower()}, {self.shape(name)}, "int32")' for name in ARGUMENTS]
        scratch = [name for name in SCRATCH if name in self.buffers]
        lines += [f'{name} = T.alloc_buffer({self.shape(name)}, "int32")' for name in scratch]
        self.filled = [name for name in self.buffers if name in ARGUMENTS]
        for name in scratch:
            lines.append(self.nest(AXES[name], f"{name}[{', '.join(AXES[name])}] = {self.value(AXES[name])}"))
            self.filled.append(name)
        updates = [self.update() for _ in range(self.dice.between(2, 5))]
        if self.dice.one_in(6):
            updates[-2:] = [suite("for again in range(2):", *updates[-2:])]
        params = ", ".join(f"{name.lower()}: T.handle" for name in ARGUMENTS)
        return "@T.prim_func\n" + suite(f"def main({params}):", *lines, *updates)

    def nest(self, axes, *body, starts=(0,)):
        for axis in reversed(axes):
            body = [suite(f"for {axis} in range({self.dice.pick(starts)}, {self.extents[axis]}):", *body)]
        return "\n".join(body)

    def index(self, axis, known, depth):
        """An index along `axis` from the loops that are `known`."""
        fitting = [each for each in known if each == axis or self.is_square]
        if depth and self.dice.one_in(6 if fitting else 2):
            return f"{self.load(known, depth - 1)} % {self.extents[axis]}"
        if not fitting or self.dice.one_in(12):
            return "0"
        usual = axis if axis in known else fitting[0]
        return self.dice.pick([usual] * 8 + fitting + [f"{self.extents[axis]} - 1 - {usual}"])

    def load(self, known, depth=1):
        name = self.dice.pick(self.filled)
        return f"{name}[{', '.join(self.index(axis, known, depth) for axis in AXES[name]) or '()'}]"

    def value(self, known):
        form = self.dice.pick(["{}", "{} + {}", "{} * 3 - {}", "T.max({}, {})", "T.if_then_else({} > 0, {}, 2)", "7"])
        return form.format(self.load(known), self.load(known))

    def place(self, known, may_scatter=True):
        """An element that no other step of the `known` loops writes."""
        name = self.dice.pick([each for each in self.filled if set(known) <= set(AXES[each])])
        indices = (axis if axis in known else self.index(axis, known, may_scatter) for axis in AXES[name])
        return f"{name}[{', '.join(indices) or '()'}]"

    def store(self, known):
        statement = f"{self.place(known)} {self.dice.pick(['=', '=', '+='])} {self.value(known)}"
        return suite(f"if {self.condition(known)}:", statement) if self.dice.one_in(5) else statement

    def condition(self, known):
        return self.dice.pick([f"{self.load(known)} > 0", *(f"{axis} % 3 != 1" for axis in known)])

    def update(self):
        kinds = [self.pointwise, self.pointwise, self.several, self.reduction, self.block, self.rows]
        kinds += [self.scatter, self.scatter, self.search]
        return self.dice.pick(kinds + [self.product] * self.is_square)()

    def pointwise(self):
        axes = self.dice.pick(["ij", "ji", "i", "j"])
        return self.nest(axes, self.store(axes), starts=(0, 0, 0, 0, 1))

    def several(self):
        axes = self.dice.pick(["ij", "i", "j"])
        return self.nest(axes, f"old = {self.value(axes)}", self.store(axes), f"{self.place(axes)} = old")

    def combining(self, place, known):
        form = self.dice.pick(["{0} = {0} + {1}", "{0} = {0} - {1}", "{0} = T.max({0}, {1})"])
        return form.format(place, f"({self.value(known)})")

    def reduction(self):
        step = self.combining(self.place(self.dice.pick(["i", "j", ""])), "ij")
        guarded = suite(f"if {self.condition('ij')}:", step)
        return self.nest(self.dice.pick(["ij", "ji"]), guarded if self.dice.one_in(4) else step)

    def block(self):
        """Its steps may be reordered, so it reads nothing that it writes but its own total."""
        kept = self.dice.pick(["i", "j", ""])
        place, all_filled = self.place(kept, may_scatter=False), self.filled
        self.filled = [name for name in all_filled if name != place[0]] or ["B"]
        body = [suite("with T.init():", f"{place} = {self.value(kept)}"), self.combining(place, "ij")]
        self.filled = all_filled
        kinds = "".join("S" if axis == kept else "R" for axis in "ij")
        block = suite('with T.block("total"):', f'i, j = T.axis.remap("{kinds}", [x, y])', *body)
        return suite(f"for x, y in T.grid({self.extents['i']}, {self.extents['j']}):", block)

    @contextlib.contextmanager
    def writing(self, *names):
        """Meanwhile, loads mostly avoid these buffers."""
        all_filled = self.filled
        self.filled = [name for name in all_filled if name not in names or self.dice.one_in(10)] or ["B"]
        yield
        self.filled = all_filled

    def scatter(self):
        """Stores at indices that repeat."""
        axes, names = self.dice.pick(["ij", "ij", "ji", "i", "j"]), [each for each in self.filled if AXES[each]]
        names = [self.dice.pick(names) for _ in range(self.dice.pick([1, 1, 2]))]
        forms = ["{0} = {1}", "{0} = {1}", "{0} += {1}", "{0} = T.min({0}, {1})", "{0} = {0} * 3 + {1}"]
        forms.append("if {0} < {1}: {0} = {1}")
        with self.writing(*names):
            body = [f"key = {self.load(self.dice.pick([axes, axes[0]]))}"]
            for name in names:
                chosen = self.dice.pick(AXES[name])
                indices = (f"key % {self.extents[a]}" if a == chosen else self.index(a, axes, 1) for a in AXES[name])
                body.append(self.dice.pick(forms).format(f"{name}[{', '.join(indices)}]", f"({self.value(axes)})"))
            return self.nest(axes, *([suite(f"if {self.condition(axes)}:", *body)] if self.dice.one_in(3) else body))

    def search(self):
        """An argmax or an argmin, with many ties."""
        kept = self.dice.pick(["i", "j", ""])
        best, at = (self.place(kept, may_scatter=False) for _ in range(2))
        with self.writing(best[0], at[0]):
            sides = self.dice.pick([("new", best), (best, "new")])
            tests = [f" {self.dice.pick(['<', '<=', '>', '>='])} ".join(sides)]
            if self.dice.one_in(3):
                tests.insert(self.dice.between(0, 1), self.condition("ij"))
            stores = [f"{best} = new"]
            stores.insert(self.dice.between(0, 1), f"{at} = {self.dice.pick(['i * 7 + j', self.value('ij')])}")
            update = suite(f"if {' and '.join(tests)}:", *stores[: self.dice.pick([1, 2, 2])])
            body = f"new = {self.value('ij')}", update
        return self.nest(self.dice.pick(["ij", "ji"]), *body)

    def product(self):
        place, extent = self.place("ij"), self.extents["i"]
        left, right = (self.dice.pick([name for name in "ABC" if name in self.filled]) for _ in range(2))
        step = f"{place} += {left}[{self.dice.pick(['i, k', 'k, i'])}] * {right}[{self.dice.pick(['j, k', 'k, j'])}]"
        start = [f"{place} = {self.value('ij')}"] * self.dice.between(0, 1)
        return self.nest("ij", *start, suite(f"for k in range({extent}):", step))

    def rows(self):
        """As in a normalisation."""
        outer, inner = self.dice.pick(["ij", "ji"])
        first = self.nest(inner, self.combining("total", "ij"))
        last = self.nest(inner, f"{self.place('ij')} = total + {self.value('ij')}")
        return self.nest(outer, f"total = {self.value(outer)}", first, self.dice.pick([last, last, self.store(outer)]))

    def calls(self):
        rng = np.random.default_rng(self.seed)
        arrays = [rng.integers(-9, 9, [self.sizes[axis] for axis in AXES[name]], "int32") for name in ARGUMENTS]
        return [arrays, [arrays[0], arrays[0], *arrays[2:]]]


def suite(header, *body):
    return header + "\n" + textwrap.indent("\n".join(body), "    ")


def check(seed, targets):
    """The targets that ran the program. A GPU may refuse loops whose steps depend on each other."""
    program = Updates(seed)
    func = from_source(program.text)
    as_written = tir.build(func.with_attr("tir.is_scheduled", True), "llvm")  # The interpreter would take minutes.
    cases, ran = [(arguments, after_call(as_written, arguments)) for arguments in program.calls()], []
    for target in targets:
        try:
            tir.auto_schedule(func, target)
        except tir.TirError as error:
            assert target != "llvm" and "cannot run the loop" in error.message, program.text
            continue
        check_function(func, target, cases, slice(0))
        ran.append(target)
    return ran
