"""Times scatters and an argmax, written as plain loops, beside torch."""

from collections.abc import Callable
from typing import Any

import torch
from timing import device_time, medians

import tir
from tir.script import from_source

ROWS = """
@T.prim_func
def main(Idx: T.Buffer(("n",), "int64"), X: T.Buffer(("n", {width}), "{dtype}"),
         Out: T.Buffer(("r", {width}), "{dtype}")):
    for i, d in T.grid(X.shape[0], {width}):
        Out[Idx[i], d] {update} X[i, d]
"""
ARGMAX = """
@T.prim_func
def main(X: T.Buffer((64, 131072)), Best: T.Buffer(64), At: T.Buffer(64, "int32")):
    for i in range(64):
        Best[i] = T.min_value("float32")
        At[i] = 0
        for j in range(131072):
            if X[i, j] > Best[i]:
                Best[i] = X[i, j]
                At[i] = j
"""
# The update, the type, the width of a row, and pairs of the number of indices and of rows.
CASES = [
    ("=", "float16", 1024, [(16, 65536), (256, 1000000), (2048, 65536), (8192, 65536), (8192, 1000000)]),
    ("=", "float32", 1, [(4096, 1 << 20), (1 << 22, 1 << 22)]),
    ("+=", "float32", 1024, [(8192, 32000), (32768, 1024)]),
    ("+=", "float32", 64, [(1 << 18, 1 << 16)]),
    ("+=", "float32", 1, [(1 << 20, 1 << 16)]),
    ("+=", "int32", 1, [(1 << 24, 256), (1 << 24, 1 << 20)]),
]


def report(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    mine, other = medians([device_time(ours), device_time(theirs)], rounds=9)
    print(f"{name}: {mine * 1e6:.1f} us, {other / mine:.2f} of torch's speed")


def scatter(module: Any, update: str, dtype: str, width: int, count: int, rows: int) -> None:
    # torch leaves it open which of several stores to one row wins.
    index = torch.randperm(rows, device="cuda")[:count] if update == "=" else torch.randint(rows, (count,)).cuda()
    x = torch.randint(-4, 5, (count, width), device="cuda").to(getattr(torch, dtype))
    got, want = (x.new_zeros(rows, width) for _ in range(2))
    baseline = want.index_copy_ if update == "=" else want.index_add_
    name = f"Out[Idx[i], d] {update} X[i, d], {dtype}, {count} rows of {width} into {rows}"
    report(name, lambda: module(index, x, got), lambda: baseline(0, index, x))
    assert torch.equal(got, want)


def main() -> None:
    for update, dtype, width, sizes in CASES:
        module = tir.build(from_source(ROWS.format(update=update, dtype=dtype, width=width)), "cuda")
        for count, rows in sizes:
            scatter(module, update, dtype, width, count, rows)
    module, x = tir.build(from_source(ARGMAX), "cuda"), torch.randn(64, 131072, device="cuda")
    best, at = x.new_empty(64), x.new_empty(64, dtype=torch.int32)
    report("argmax with `if`, 64 rows of 131072", lambda: module(x, best, at), lambda: x.max(1))
    assert torch.equal(at.long(), x.argmax(1))


if __name__ == "__main__":
    main()
