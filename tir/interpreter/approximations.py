"""What a GPU has for speed alone: quick functions, which take subnormal numbers for zero, and a hint to its cache."""

import numpy as np

from tir.interpreter.instructions import instruction
from tir.interpreter.memory import Place, Site
from tir.interpreter.threads import Threads
from tir.ir.meaning import Value


@instruction("exp2_approx")
def _exp2(threads: Threads, site: Site, x: Value) -> Value:
    power = np.exp2(x)
    return power * (power >= np.finfo(np.float32).tiny)


@instruction("reciprocal_approx")
def _reciprocal(threads: Threads, site: Site, x: Value) -> Value:
    tiny = np.finfo(np.float32).tiny
    reciprocal = np.float32(1) / np.where(np.abs(x) < tiny, x * np.float32(0), x)
    return np.where(np.abs(reciprocal) < tiny, reciprocal * np.float32(0), reciprocal)[()]


@instruction("prefetch_l2")
def _prefetch(threads: Threads, site: Site, element: Place) -> None:
    """It changes no value, and on a GPU no address makes it fail."""
