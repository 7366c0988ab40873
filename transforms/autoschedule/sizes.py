"""The questions that a rule asks about sizes, which may be known, expected, or left to the call."""

from collections.abc import Callable, Mapping, Sequence

from tir.arith import Analyzer, simplify
from tir.ir import Expr, If, Stmt, Var, ops, seq, substitute, walk
from tir.transforms.lower_device_vectors import address_of

# What a size that nothing is known of is taken to be, where only speed depends on it.
_USUAL_SIZE = 4096


class Sizes:
    """A rule is plain Python that branches on `holds`.

    A question about constants is simply answered. One about `expected` sizes is answered for those, and added to
    `assumed`, which the function then asserts. Any other is left to the call: `for_all_sizes` runs the rule once for
    each answer, and the host code chooses between the results.
    """

    def __init__(self, analyzer: Analyzer, expected: Mapping[Var, int] | None = None) -> None:
        self._analyzer = analyzer
        given = expected or {}
        self._addresses = {var: value for var, value in given.items() if var.dtype.is_handle}
        self._expected = {var: ops.const(value, var.dtype) for var, value in given.items() if var.dtype.is_integer}
        self.assumed: list[Expr] = []
        self._answers: Sequence[bool] = ()
        self._asked: list[tuple[Expr, bool]] = []

    def value(self, size: Expr) -> int | None:
        """The value of a size that is constant or expected. Whatever relies on it must also ask `holds`."""
        if not all(var in self._expected for var in walk(size, Var)):
            return ops.constant_value(simplify(size, self._analyzer))
        return ops.constant_value(simplify(substitute(size, self._expected)))

    def is_known(self, size: Expr) -> bool:
        return self.value(size) is not None

    def estimate(self, size: Expr) -> int:
        value = self.value(size)
        if value is None:
            guesses = {var: ops.cast(var.dtype, _USUAL_SIZE) for var in walk(size, Var)} | self._expected
            value = ops.constant_value(simplify(substitute(size, guesses)))
        return _USUAL_SIZE if value is None else value

    def is_sure(self, condition: Expr) -> bool:
        """Whether it follows from what is known already. This asks nothing new."""
        return self._analyzer.can_prove(simplify(condition, self._analyzer))

    def holds(self, condition: Expr) -> bool:
        plain = simplify(condition, self._analyzer)
        if (truth := self._analyzer.truth(plain)) is not None:
            return truth
        if not plain.is_movable:
            return False
        if (expected := self.value(plain)) is not None:
            answer = bool(expected)
            self.assumed.append(plain if answer else simplify(ops.logical_not(plain)))
        else:
            answer = self._answers[len(self._asked)] if len(self._asked) < len(self._answers) else True
            self._asked.append((plain, answer))
        self._analyzer.assume(plain, answer)
        return answer

    def is_known_to_hold(self, condition: Expr) -> bool:
        """`holds`, for what is not worth another kernel: if only the call can tell, the answer is no."""
        return self.holds(condition) if self.is_known(condition) else self.is_sure(condition)

    def is_aligned(self, pointer: Var, size: int) -> Expr:
        """The condition that an argument's address is a multiple of `size`, as SpecializeKernels would write it."""
        condition = address_of(pointer) % size == 0
        if pointer not in self._addresses:
            return condition
        if self._addresses[pointer] % size == 0 and not self._analyzer.can_prove(condition):
            self.assumed.append(condition)
            self._analyzer.assume(condition)
        return ops.as_expr(self._addresses[pointer] % size == 0)

    def knows_address(self, pointer: Var) -> bool:
        return pointer in self._addresses

    def round_up(self, size: Expr, fine: Sequence[int], coarse: Sequence[int]) -> int | None:
        """The first bound that `size` is within, of the `coarse` ones if each would cost another kernel."""
        value = self.value(size)
        if value is None:
            return next((bound for bound in coarse if self.holds(size <= bound)), None)
        position = sum(bound < value for bound in fine)
        for bound in fine[max(position - 1, 0) : position + 1]:
            self.holds(size <= bound)
        return fine[position] if position < len(fine) else None

    def for_all_sizes(self, rule: Callable[[], Stmt]) -> Stmt:
        """This may be called within a rule, whose own variants then do not depend on the questions of `rule`."""
        outer, result = (self._answers, self._asked), self._explore(rule, ())
        self._answers, self._asked = outer
        return result

    def _explore(self, rule: Callable[[], Stmt], answers: Sequence[bool]) -> Stmt:
        self._answers, self._asked = answers, []
        with self._analyzer.scope():
            result = rule()
        asked = self._asked
        for position in reversed(range(len(answers), len(asked))):
            otherwise = self._explore(rule, [*(answer for _, answer in asked[:position]), False])
            result = If(asked[position][0], seq(result), seq(otherwise))
        return result
