"""The host time of a warm `tir.jit` call, beyond allocating its output: `python scripts/bench/jit_calls.py`."""

import functools
import importlib.util
import timeit

import tir
from tir.runtime import driver
from tir.runtime.arguments import CPU
from tir.runtime.arrays import allocator
from tir.script import T


@tir.jit
def add(A, B, dtype="float32"):
    n = T.const("n")
    A: T.Tensor((n,), dtype)
    B: T.Tensor((n,), dtype)
    C = T.empty((n,), dtype)
    for i in range(n):
        C[i] = A[i] + B[i]
    return C


def microseconds(function, *args):
    """Batches are short, so that no queue of launches fills up."""
    return min(timeit.repeat(functools.partial(function, *args), number=200, repeat=200)) / 200 * 1e6


def main():
    places = [("numpy", CPU), ("torch", CPU), *[("cupy", 0), ("torch", 0)] * bool(driver.device_count())]
    for library, device in (place for place in places if importlib.util.find_spec(place[0])):
        allocate = allocator(library, device, (8,), tir.ir.FLOAT32)
        a, b = allocate(), allocate()
        c, module = add(a, b), add.compile(a, b).module
        beyond = microseconds(add, a, b) - microseconds(allocate)
        own = microseconds(module, a, b, c)
        print(f"{library} on {module.target}: {beyond:.1f} us, of which the module takes {own:.1f}")


if __name__ == "__main__":
    main()
