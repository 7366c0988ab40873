"""Times sorts, top-k, top-p sampling and the gradient of an embedding beside torch, once their results are checked.

With `--dry-run` it needs no GPU: it checks small cases on the simulator, and times nothing.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import Trial, device_time, interleaved

import tir
from tir.fusion.torch_backend import Report, backend
from tir.kernels import sort, top_k, top_p_sampling

Calls = tuple[Callable[[], Any], Callable[[], Any]]  # Ours and torch's.
F32, BF16, I64 = "float32", "bfloat16", "int64"
LLAMA_2, GPT_2, LLAMA_3, QWEN, GEMMA = 32000, 50257, 128256, 151936, 262144  # Vocabularies.

# The type, the rows, their length, and k.
VOCABULARIES = [
    *[(F32, rows, length, 50) for length in (LLAMA_2, GPT_2, LLAMA_3, GEMMA) for rows in (1, 16, 256)],
    *[(BF16, rows, QWEN, k) for k in (1, 20, 1024) for rows in (1, 128)],
    *[(F32, rows, GEMMA, 1024) for rows in (1, 64)],
]
# The routers of Mixtral, Qwen3 and DeepSeek-V3, and the indexer of DeepSeek-V3.2.
ROUTERS = [(F32, 8192, 8, 2), (F32, 8192, 128, 8), (F32, 8192, 256, 8), (F32, 128, 32768, 2048)]
SORTS = [
    *[(dtype, rows, LLAMA_3) for dtype in (F32, BF16) for rows in (1, 16, 256)],
    *[(F32, (1 << 22) // length, length) for length in (32, 200, 1024, 4096, 5000)],
    *[(dtype, 1, length) for dtype in (F32, I64) for length in (1 << 16, 1 << 24)],
]
SAMPLES = [(F32, rows, length) for length in (LLAMA_2, LLAMA_3, GEMMA) for rows in (1, 16, 256)]
# The type, the tokens, the vocabulary, and the width.
EMBEDDINGS = [(F32, 16384, GPT_2, 768), (BF16, 2048, LLAMA_2, 4096), (BF16, 8192, LLAMA_3, 4096)]


@functools.cache
def built(target: str, kernel: Callable[..., tir.PrimFunc], *args: Any) -> Any:
    return tir.build(kernel(*args), target)


def scores(dtype: str, *shape: int) -> torch.Tensor:
    return torch.randint(-(2**62), 2**62, shape) if dtype == I64 else (torch.randn(shape) * 3).to(getattr(torch, dtype))


def first_k(target: str, dtype: str, rows: int, length: int, k: int | None = None) -> Calls:
    """A top-k, or without `k` a sort."""
    x, module = scores(dtype, rows, length), built(target, top_k if k else sort, dtype, True)
    values, indices = x.new_empty(rows, k or length), torch.empty(rows, k or length, dtype=torch.int64)
    module(x, values, indices)
    whole = functools.partial(x.sort, descending=True, stable=True)
    assert all(torch.equal(ours, theirs[:, :k]) for ours, theirs in zip((values, indices), whole(), strict=True))
    return lambda: module(x, values, indices), functools.partial(x.topk, k) if k else whole


def sampling(target: str, dtype: str, rows: int, length: int) -> Calls:
    """The baseline sorts, as is usual in torch."""
    probs, module = scores(dtype, rows, length).softmax(1), built(target, top_p_sampling, dtype)
    top_p, uniform, tokens = torch.full((rows,), 0.9), torch.rand(rows), torch.empty(rows, dtype=torch.int64)

    def baseline() -> torch.Tensor:
        ranked, columns = probs.sort(descending=True)
        sums = ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p[:, None], 0).cumsum(1)
        return columns.gather(1, torch.searchsorted(sums, uniform[:, None] * sums[:, -1:]))

    module(probs, top_p, uniform, tokens)
    exact = probs.double()
    ranked = exact.sort(descending=True).values
    kept = exact * (exact >= ranked.gather(1, torch.searchsorted(ranked.cumsum(1), top_p[:, None].double())))
    through = (kept.cumsum(1) / kept.sum(1, keepdim=True)).gather(1, tokens[:, None])[:, 0]
    own = exact.gather(1, tokens[:, None])[:, 0] / kept.sum(1)
    # Rounding may move the last token of the nucleus in or out.
    assert ((through - own - 1e-4 <= uniform) & (uniform <= through + 1e-4)).all()
    return lambda: module(probs, top_p, uniform, tokens), baseline


def embedding_gradient(target: str, dtype: str, count: int, vocabulary: int, width: int) -> Calls:
    """A few tokens are far commoner than the rest, as in text. Small integers have exact sums in any order."""
    tokens = (vocabulary ** torch.rand(count)).long() - 1
    gradient = torch.randint(-1, 2, (count, width)).to(getattr(torch, dtype))

    def eager() -> torch.Tensor:
        return torch.ops.aten.embedding_dense_backward(gradient, tokens, vocabulary, -1, False)

    options = {"report": (report := Report())} | ({} if target == "cuda" else {"target": target})
    compiled = torch.compile(eager, backend=backend, dynamic=False, options=options)
    torch.testing.assert_close(compiled(), eager())
    assert not report.fallbacks, report
    return compiled, eager


def cases(is_dry: bool) -> Iterator[tuple[str, Callable[..., Calls], tuple[Any, ...], float | None]]:
    """A name, a function, its arguments, and the least speed that meets the target."""
    for name, make, sizes, goal in [
        ("top-k", first_k, VOCABULARIES, 1.5),
        ("top-k", first_k, ROUTERS, None),
        ("sort", first_k, SORTS, 1.0),
        ("top-p", sampling, SAMPLES, None),
        ("embedding gradient", embedding_gradient, EMBEDDINGS, 1.0),
    ]:
        for dtype, rows, length, *rest in sizes[: 1 if is_dry else None]:
            shape = (min(rows, 3), min(length, 9000)) if is_dry else (rows, length)
            yield name, make, (dtype, *shape, *rest), goal


def prepare(make: Callable[..., Calls], args: tuple[Any, ...]) -> Trial:
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    return dict(zip(("tir", "torch"), map(device_time, make("cuda", *args)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    chosen = list(cases(is_dry := parser.parse_args().dry_run))
    if is_dry:
        for name, make, args, _ in chosen:
            make("cuda-sim", *args)[1]()
            print(f"{name} {args}: right")
        return
    outcomes = interleaved(prepare, [(make, args) for _, make, args, _ in chosen], rounds=9)
    for (name, _, args, goal), times in zip(chosen, outcomes, strict=True):
        if not isinstance(times, str):
            speedup = times["torch"] / times["tir"]
            verdict = f", short of {goal}" if goal and speedup < goal else ""
            times = f"{times['tir'] * 1e6:.1f} us, {speedup:.2f} of torch's speed{verdict}"
        print(f"{name} {args}: {times}")


if __name__ == "__main__":
    main()
