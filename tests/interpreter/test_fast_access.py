"""The shortcuts for harmless accesses change no result and no error. Random kernels run with and without them."""

import collections
import random

import numpy as np
import pytest

import tir
from tests.support import parse
from tir.interpreter import deferred, fast_access


def random_access(dice, buffer, lanes):
    """Mostly in bounds, and often far from the others."""
    own = dice.choice(["t", "t", "t * 2", "t * 4", "(63 - t)", "t // 2", "(t ^ 1)", "t % 32", "0", "Keys[t]", "u"])
    if buffer == "Local":
        own = dice.choice(["0", "0", "t % 2"])
    block = " + b * 640" if buffer == "Out" and dice.random() < 0.9 else ""
    rows = [0, 0, 2] if buffer == "Local" else [0, 0, 64, 128, 256, 320, 500]
    step = dice.choice([0, 0, 1] if buffer == "Local" else [0, 0, 1, 64])
    first = f"{own} * {dice.choice([1, lanes, lanes])} + {dice.choice(rows)} + k * {step}{block}"
    return f"{buffer}[T.Ramp({first}, 1, {lanes})]" if lanes > 1 else f"{buffer}[{first}]"


def random_statement(dice):
    if dice.random() < 0.35:
        return f'T.tvm_storage_sync("{dice.choice(["shared", "shared", "shared", "warp"])}")'
    lanes = dice.choice([1, 1, 2])
    target, source = (random_access(dice, dice.choice(["Shared", "Shared", "Out", "Local"]), lanes) for _ in range(2))
    guard = dice.choice(["True", "True", "True", "t < 32", "t == 3", "b == 1", "t % 2 == k", "t >= 32"])
    is_atomic = lanes == 1 and "Local" not in target and dice.random() < 0.1
    return f"if {guard}: " + (f"T.atomic_add({target}, 1)" if is_atomic else f"{target} = {source} + t")


def random_kernel(dice):
    loops = [f"for k in range({dice.choice(['1', '2', '2', 'b + 1'])}):" for _ in range(2)]
    bodies = [["u = t + k * 64", *(random_statement(dice) for _ in range(dice.randint(1, 3)))] for _ in loops]
    lines = [
        line for loop, body in zip(loops, bodies, strict=True) for line in (loop, *(f"    {each}" for each in body))
    ]
    body = "\n            ".join(lines)
    return parse(f"""
        @T.prim_func
        def main(Keys: T.Buffer((64,), "int32"), Out: T.Buffer((1280,), "int32")):
            T.func_attr({{"tir.own_barriers": True}})
            b = T.launch_thread("blockIdx.x", 2)
            Shared = T.decl_buffer((640,), "int32", scope="shared")
            t = T.launch_thread("threadIdx.x", 64)
            Local = T.decl_buffer((8,), "int32", scope="local")
            for i in range({dice.choice([10, 10, 10, 5])}):
                Shared[i * 64 + t] = i + t
            for i in range({dice.choice([8, 8, 8, 3])}):
                Local[i] = i
            T.tvm_storage_sync("shared")
            {body}
    """)


def outcome(func):
    out = np.arange(1280, dtype="int32")
    try:
        tir.interpret(func, np.arange(64, dtype="int32") * 5 % 64, out)
    except tir.TirError as error:
        return str(error)
    return out.tolist()


@pytest.mark.parametrize("max_weight", [deferred._MAX_WEIGHT, 2 * deferred._MIN_WEIGHT])
def test_the_shortcuts_change_nothing(monkeypatch, max_weight):
    monkeypatch.setattr(deferred, "_MAX_WEIGHT", max_weight)
    dice, seen = random.Random(max_weight), collections.Counter()
    for _ in range(40):
        func = random_kernel(dice)
        with monkeypatch.context() as patch:
            patch.setattr(fast_access, "_is_allowed", lambda *args: False)
            expected = outcome(func)
        assert outcome(func) == expected, func
        seen.update(
            word for word in ("data race", "out of bounds", "before anything", "[0, 1") if word in str(expected)
        )
    assert len(seen) == 4, seen
