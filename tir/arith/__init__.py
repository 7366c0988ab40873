"""Reasoning about integers.

There is one interval arithmetic (`bounds`) and one prover of inequalities (`elimination`, to which `constraints` gives
the meaning of each quotient and extremum). Two front ends use them, since integers are of two kinds:

- `Analyzer` and `simplify` are for the values of a program, which wrap. Facts come and go with the scopes. A sum has an
  `affine` form only if it is proved to fit its type, and a product stays one atom, with bounds and factors of its own.
- `IndexAlgebra` is for indices, which the language lets us take not to overflow. So it can multiply `i * n + j` out
  into a `polynomial`, and cancel quotients by symbolic strides, which would be wrong for a value. Its normal forms
  rest on the ranges of the loops, so those hold for as long as the algebra does.

The passes ask the `Analyzer` about every expression. It therefore stops after a few steps of elimination on its affine
forms: the whole prover would make a build a third slower. The bounds checks and the dependence test go all the way.
"""

from tir.arith.affine import Affine
from tir.arith.analyzer import Analyzer, is_index
from tir.arith.bounds import Interval
from tir.arith.facts import FactRewriter
from tir.arith.simplify import ExprSimplifier, simplify

__all__ = ["Affine", "Analyzer", "ExprSimplifier", "FactRewriter", "Interval", "is_index", "simplify"]
