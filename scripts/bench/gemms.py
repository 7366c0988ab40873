"""Times GEMMs that are written as plain loops, one step away from the commonest form, beside torch."""

from collections.abc import Callable, Mapping
from typing import Any

from timing import Trial, device_time, interleaved

import tir
from tir.script import from_source

Case = tuple[dict[str, Any], Mapping[str, int], str, Callable[[], Any]]  # Inputs, axes, the update and the baseline.
SIDE = 4096


def _random(*shape: int, dtype: str = "float16") -> Any:
    import torch

    kind = getattr(torch, dtype)
    if kind.is_floating_point:
        return torch.randn(shape, device="cuda").to(kind)
    return torch.randint(torch.iinfo(kind).min, torch.iinfo(kind).max, shape, device="cuda", dtype=kind)


def square(kind: str) -> Case:
    import torch

    dtype = {"int8": "int8", "float8": "float8_e4m3fn"}.get(kind, "float16")
    a, b, one = _random(SIDE, SIDE, dtype=dtype), _random(SIDE, SIDE, dtype=dtype), torch.ones((), device="cuda")
    x, y = (f'T.Cast("{"int32" if kind == "int8" else "float32"}", {each})' for each in ("A[i, k]", "B[j, k]"))
    terms = {"scaled": f"{x} * {y} * 0.5", "masked": f"T.if_then_else(k <= i, {x}, T.float32(0)) * {y}"}
    plain = a / 2 if kind == "scaled" else a.tril() if kind == "masked" else a
    baselines = {
        "int8": lambda: torch._int_mm(a, b.T),
        "float8": lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32),
    }
    baseline = baselines.get(kind, lambda: torch.mm(plain, b.T, out_dtype=torch.float32))
    return {"A": a, "B": b}, dict.fromkeys("ijk", SIDE), f"C[i, j] += {terms.get(kind, f'{x} * {y}')}", baseline


def linear(m: int, n: int, k: int) -> Case:
    a, b = _random(m, k), _random(n, k)
    return {"A": a, "B": b}, {"i": m, "j": n, "k": k}, "C[i, j] += A[i, k] * B[j, k]", lambda: a @ b.T


def four_bit(m: int, n: int, k: int) -> Case:
    """The baseline is a GEMM with dense float16 weights."""
    import torch

    x, words, scales = _random(m, k), _random(n, k // 8, dtype="int32"), _random(n, k // 128)
    digits = words[..., None] >> torch.arange(0, 32, 4, device="cuda") & 15
    dense = (digits - 8).flatten(1).half() * scales.repeat_interleave(128, 1)
    update = 'C[i, j] += X[i, k] * (T.Cast("float16", (W[j, k // 8] >> (k % 8 * 4) & 15) - 8) * S[j, k // 128])'
    return {"X": x, "W": words, "S": scales}, {"i": m, "j": n, "k": k}, update, lambda: x @ dense.T


def experts(groups: int, rows: int) -> Case:
    """The baseline has its weights gathered beforehand."""
    x, weights, chosen = _random(groups, rows, SIDE), _random(8, SIDE, SIDE), _random(groups, dtype="int32") % 8
    gathered, axes = weights[chosen], {"g": groups, "i": rows, "j": SIDE, "k": SIDE}
    return (
        {"X": x, "W": weights, "E": chosen},
        axes,
        "C[g, i, j] += X[g, i, k] * W[E[g], j, k]",
        lambda: x @ gathered.mT,
    )


def convolution(batch: int, side: int, channels: int) -> Case:
    import torch

    torch.backends.cudnn.benchmark = True
    x, w = _random(batch, side, side, channels), _random(channels, 3, 3, channels)
    axes = {"n": batch, "y": side, "x": side, "f": channels, "r": 3, "s": 3, "c": channels}
    pixel = f"T.if_then_else(0 < y + r <= {side} and 0 < x + s <= {side}, X[n, y + r - 1, x + s - 1, c], T.float16(0))"

    def baseline() -> Any:
        return torch.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1).permute(0, 2, 3, 1)

    return {"X": x, "W": w}, axes, f"C[n, y, x, f] += {pixel} * W[f, r, s, c]", baseline


CASES = [
    *((square, kind) for kind in ("scaled", "masked", "int8", "float8")),
    (linear, SIDE, SIDE, SIDE + 3),
    (linear, SIDE, 50257, 768),
    *((four_bit, rows, 28672, SIDE) for rows in (1, 16, 256, 4096)),
    (experts, 32, 256),
    *((convolution, 32, side, channels) for side, channels in ((56, 64), (56, 128), (28, 256), (14, 512))),
]


def prepare(make: Callable[..., Case], *sizes: Any) -> Trial:
    inputs, axes, update, baseline = make(*sizes)
    wanted, place = baseline(), update.split(" += ")[0]
    arrays = {**inputs, "C": wanted.new_empty(wanted.shape)}
    params = [f'{name}: T.Buffer({tuple(each.shape)}, "{str(each.dtype)[6:]}")' for name, each in arrays.items()]
    kinds, loops = "".join("S" if name in place[1:] else "R" for name in axes), ", ".join(f"{each}_" for each in axes)
    text = f"""
@T.prim_func
def main({", ".join(params)}):
    for {loops} in T.grid({", ".join(map(str, axes.values()))}):
        with T.block("sum"):
            {", ".join(axes)} = T.axis.remap("{kinds}", [{loops}])
            with T.init():
                {place} = 0
            {update}
"""
    module = tir.build(from_source(text), "cuda")
    module(*arrays.values())
    assert (arrays["C"] - wanted).abs().max() <= wanted.abs().max() / 200
    return {"tir": device_time(lambda: module(*arrays.values())), "baseline": device_time(baseline)}


def main() -> None:
    for (make, *sizes), times in zip(CASES, interleaved(prepare, CASES), strict=True):
        if not isinstance(times, str):
            times = f"{times['tir'] * 1e6:.1f} us, {times['baseline'] / times['tir']:.2f} of the baseline's speed"
        print(make.__name__, *sizes, times)


if __name__ == "__main__":
    main()
