"""Times every form of attention beside cuDNN, flash and Inductor's FlexAttention, after checking it against float64.

`--dry-run` needs no GPU: it runs and checks tir's side of each case on the simulator, with few heads and tokens.
"""

import argparse
import contextlib
import functools
import math
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from timing import Trial, device_time, interleaved

import tir

Calls = dict[str, Callable[[], Any]]

_WINDOW, _CAP, _DROPOUT, _LARGE_CACHE = 1024, 50.0, 0.1, 256 << 20


class Case(NamedTuple):
    model: str
    form: str
    batch: int
    heads: int
    key_heads: int
    keys: int
    size: int
    value_size: int = 0
    is_backward: bool = False

    def __str__(self) -> str:
        return f"{self.model}, {self.form}{', backward' * self.is_backward}, {self.batch}x{self.keys}"

    @property
    def is_decode(self) -> bool:
        return self.form.split()[0] in ("decode", "paged", "latent")

    @property
    def target(self) -> float:
        """The least speed, as a ratio to the fastest baseline."""
        if self.form.startswith("flex"):
            return 1.1
        return 1.0 if self.is_decode or (self.size in (64, 128) and not self.is_backward) else 0.9

    def small(self) -> "Case":
        return self._replace(batch=1, heads=2, key_heads=1 + (self.heads == self.key_heads), keys=192)


def cases() -> Iterator[Case]:
    trained = [
        Case("Llama 3 8B", "causal", 4, 32, 8, 4096, 128),
        Case("Llama 3 8B", "causal mask", 2, 32, 8, 4096, 128),
        Case("Llama 2 7B", "packed", 1, 32, 32, 8192, 128),
        Case("Llama 3 8B", "flex documents", 1, 32, 8, 8192, 128),
        Case("GPT-2", "causal", 16, 12, 12, 1024, 64),
        Case("GPT-2", "causal dropout", 16, 12, 12, 1024, 64),
        Case("BERT large", "padding", 32, 16, 16, 512, 64),
        Case("T5 large", "bias", 16, 16, 16, 512, 64),
        Case("ViT-B", "full", 64, 12, 12, 197, 64),
        Case("ViT-H", "full", 64, 16, 16, 257, 80),
        Case("FLUX.1", "full", 1, 24, 24, 4608, 128),
        Case("Phi-3 mini", "causal", 4, 32, 32, 4096, 96),
        Case("Gemma 7B", "causal", 2, 16, 16, 4096, 256),
        Case("Gemma 2 9B", "flex window and cap", 2, 16, 8, 8192, 256),
        Case("MPT 7B", "flex causal ALiBi", 4, 32, 32, 2048, 128),
        Case("DeepSeek-V3", "causal", 1, 128, 128, 4096, 192, 128),
    ]
    yield from (each._replace(is_backward=is_backward) for each in trained for is_backward in (False, True))
    yield Case("Llama 3 8B", "causal deterministic", 4, 32, 8, 4096, 128, is_backward=True)
    yield Case("gpt-oss 20B", "causal sinks", 2, 64, 8, 4096, 64)
    yield from (
        Case("Llama 3 8B", "decode", batch, 32, 8, keys, 128) for batch, keys in ((1, 4096), (1, 131072), (64, 4096))
    )
    yield from (Case("Llama 3 70B", f"paged {page}", 64, 64, 8, 4096, 128) for page in (16, 64))
    yield from (
        Case(f"DeepSeek-V3 with {heads} heads", "latent 64", 64, heads, 1, 4096, 576, 512) for heads in (16, 128)
    )


class Problem:
    """The operands of a case, and its functions as FlexAttention takes them."""

    def __init__(self, case: Case, device: str) -> None:
        import torch

        self.case, self.device, self.queries = case, device, 1 if case.is_decode else case.keys
        self.target = "cuda" if device == "cuda" else "cuda-sim"
        random = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
        shapes = [(self.queries, case.heads, case.size)]
        shapes += [(case.keys, case.key_heads, size) for size in (case.size, case.value_size or case.size)]
        q, k, v = (random(case.batch, *shape).transpose(1, 2).requires_grad_(case.is_backward) for shape in shapes)
        self.qkv = q, k, k[..., : case.value_size] if "latent" in case.form else v
        self.grad = random(case.batch, self.queries, case.heads, v.size(3)).transpose(1, 2)
        self.bias = random(case.heads, case.keys, case.keys) if "bias" in case.form else None
        self.lengths = torch.randint(case.keys // 2, case.keys, (case.batch,), device=device)
        self.per_head = torch.rand(case.heads, device=device) / 16  # ALiBi's slopes, or the sinks.
        cuts = (torch.randperm(case.keys - 1, device=device)[:7] + 1).sort().values
        self.starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), case.keys)]).int()
        self.documents = torch.bucketize(torch.arange(case.keys, device=device), cuts, right=True).int()

    def mask(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        form = self.case.form
        if "packed" in form or "documents" in form:
            return (j <= i) & (self.documents[i] == self.documents[j])
        if "window" in form:
            return (j <= i) & (i - j < _WINDOW)
        return j <= i if "causal" in form else j < self.lengths[b] if "padding" in form else j >= 0

    def score(self, x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if "ALiBi" in self.case.form:
            return x + self.per_head[h] * (j - i)
        return (
            _CAP * (x / _CAP).tanh() if "cap" in self.case.form else x if self.bias is None else x + self.bias[h, i, j]
        )

    def check(self, results: list[Any]) -> None:
        """The heads of the last key head of the last sequence. Dropout has no reference, so that check is loose."""
        import torch

        case, group = self.case, self.case.heads // self.case.key_heads
        q, k, v = (
            x[-1, -count:].detach().double().requires_grad_() for x, count in zip(self.qkv, (group, 1, 1), strict=True)
        )
        heads, keys, queries = (
            torch.arange(size, device=self.device) for size in (case.heads, case.keys, self.queries)
        )
        outputs = []
        for member, head in enumerate(heads[-group:]):  # One at a time, since all the cases share the GPU's memory.
            at = case.batch - 1, head, queries[:, None], keys
            logits = self.score(q[member] @ k[0].T / math.sqrt(case.size), *at).masked_fill(~self.mask(*at), -math.inf)
            sink = self.per_head[head] if "sinks" in case.form else torch.tensor(-math.inf)
            output = (logits - logits.logsumexp(-1, True).logaddexp(sink.to(logits))).exp() @ v[0]
            output.backward(self.grad[-1, head].double())
            outputs.append(output.detach())
        expected = [q.grad, k.grad, v.grad] if case.is_backward else [torch.stack(outputs)]
        for result, wanted in zip(results, expected, strict=True):
            found = result[-1, -len(wanted) :].double()
            error = (found - wanted).norm() / wanted.norm()
            assert error < (0.5 if "dropout" in case.form else 0.01), f"{case}: a relative error of {error:.3f}"

    def timed(self, function: Callable[..., Any]) -> Callable[[], list[Any]]:
        """The forward or the backward pass of a function of q, k and v."""
        import torch

        if not self.case.is_backward:
            return lambda: [function(*self.qkv)]
        with _deterministic(self.case):
            output = function(*self.qkv)

        def backward() -> list[Any]:
            with _deterministic(self.case):
                return list(torch.autograd.grad(output, self.qkv, self.grad, retain_graph=True))

        return backward


@contextlib.contextmanager
def _deterministic(case: Case) -> Iterator[None]:
    import torch

    torch.use_deterministic_algorithms("deterministic" in case.form)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def sdpa(p: Problem) -> Callable[..., Any]:
    import torch

    case, at = p.case, torch.arange(p.case.keys, device=p.device)
    mask = None if p.bias is None else p.bias[None]
    if "mask" in case.form or "padding" in case.form:
        mask = p.mask(torch.arange(case.batch, device=p.device)[:, None, None, None], 0, at[None, None, :, None], at)
    options = {"is_causal": "causal" in case.form and mask is None, "dropout_p": _DROPOUT * ("dropout" in case.form)}
    attend = torch.nn.functional.scaled_dot_product_attention
    if (
        p.device == "cpu" and (options["dropout_p"] or case.value_size) and not case.is_decode
    ):  # It would be decomposed.
        return lambda *qkv: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, True, **options)[0]
    return lambda *qkv: attend(*qkv, mask, enable_gqa=case.heads != case.key_heads, **options)


def flex(p: Problem) -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    batch = p.case.batch if "padding" in p.case.form else None
    # PyTorch counts the parameters of these, and would count `self`.
    mask, score = lambda b, h, i, j: p.mask(b, h, i, j), lambda x, b, h, i, j: p.score(x, b, h, i, j)
    blocks = create_block_mask(mask, batch, None, p.queries, p.case.keys, device=p.device)
    return lambda *qkv: flex_attention(*qkv, score, blocks, enable_gqa=True)


def packed(p: Problem) -> Callable[..., Any]:
    import torch

    longest = int(p.starts.diff().max())

    def attend(*qkv: Any) -> Any:
        by_tokens = [each[0].transpose(0, 1) for each in qkv]
        results = torch.ops.aten._flash_attention_forward(
            *by_tokens, p.starts, p.starts, longest, longest, 0.0, True, False
        )
        return results[0].transpose(0, 1)[None]

    return attend


def library_kernel(p: Problem) -> Callable[[], list[Any]]:
    """For the forms that no op of PyTorch has."""
    import torch

    case, (q, k, v), options = p.case, p.qkv, {"target": p.target}
    if case.is_decode:
        page, is_latent = int(case.form.split()[1]), "latent" in case.form
        options |= {"page_size": page, "latent": is_latent, "value_size": v.size(3)}
        func = tir.kernels.decode_attention("bfloat16", case.size, **options)
        order = torch.randperm(case.batch * case.keys // page, device=p.device)
        pages = [
            x.transpose(1, 2).reshape(-1, page, case.key_heads, x.size(3))[order.argsort()]
            for x in (k, v)[: 2 - is_latent]
        ]
        cache, more = [each.transpose(1, 2) for each in pages], [torch.full_like(p.lengths, case.keys).int()]
        more.append(order.int().view(case.batch, -1))
    else:
        func = tir.kernels.attention("bfloat16", case.size, "causal" in case.form, sinks=True, **options)
        cache, more = [k, v], [p.per_head]
    module, out, log_sum_exp = tir.build(func, p.target), torch.empty_like(p.grad), q.new_empty(q.shape[:3]).float()

    def call() -> list[Any]:
        module(q, *cache, out, log_sum_exp, case.size**-0.5, *more)
        return [out]

    return call


def ours(p: Problem) -> Callable[[], list[Any]]:
    import torch

    from tir.fusion.torch_backend import Report, backend

    torch._functorch.config.donated_buffer = False  # One backward pass is run many times.
    form, report = p.case.form, Report()
    if any(word in form for word in ("paged", "latent", "sinks")):
        call = library_kernel(p)
    else:
        function = (flex if "flex" in form else packed if "packed" in form else sdpa)(p)
        options = {"report": report, "target": p.target}
        call = p.timed(torch.compile(function, backend=backend, dynamic=False, options=options))
    p.check(call())
    assert not [each for each in report.fallbacks if "attention" in each.op], f"{p.case}: {report}"
    return call


def baselines(p: Problem) -> Calls:
    """Those that take the case. They have no sinks and no pages, and so do a little less there."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def on(backend: Any, function: Callable[..., Any], *qkv: Any) -> Any:
        with sdpa_kernel(backend):
            return function(*qkv)

    form, functions = p.case.form, dict[str, Any]()
    if "packed" in form:
        functions["flash"] = packed(p)
    elif "flex" not in form:
        kernels = {"cuDNN": "CUDNN", "flash": "FLASH", "efficient": "EFFICIENT"}
        for name, kernel in kernels.items():
            functions[name] = functools.partial(on, getattr(SDPBackend, f"{kernel}_ATTENTION"), sdpa(p))
    # It takes long to compile, and on the plain forms cuDNN is faster.
    if form not in ("full", "causal") and not any(word in form for word in ("dropout", "sinks", "latent", "paged")):
        functions["FlexAttention"] = torch.compile(flex(p), dynamic=False)
    calls: Calls = {}
    for name, function in functions.items():
        # A kernel that does not take the case says why in warnings.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            (call := p.timed(function))()
            calls[name] = call
    cache_bytes = sum(each.numel() * 2 for each in p.qkv[1 : 2 if "latent" in form else 3])
    if p.case.is_decode and cache_bytes > _LARGE_CACHE:
        source, copy = torch.empty(2, cache_bytes // 2, dtype=torch.uint8, device=p.device)
        calls["copy"] = lambda: copy.copy_(source)
    return calls


def prepare(case: Case) -> Trial:
    problem = Problem(case, "cuda")
    return {name: device_time(call) for name, call in {"tir": ours(problem), **baselines(problem)}.items()}


def report(case: Case, times: dict[str, float]) -> float | None:
    """Prints a line, and gives the ratio to the fastest baseline."""
    ratios = {name: seconds / times["tir"] for name, seconds in times.items() if name != "tir"}
    ratio = min((each for name, each in ratios.items() if name != "copy"), default=None)
    is_met = (ratio is None or ratio >= case.target) and ratios.get("copy", 1) >= 0.8
    others = ", ".join(f"{each:.2f} of {name}" for name, each in ratios.items())
    print(f"{case!s:<58}{times['tir'] * 1e6:9.1f} us  {others}  {'met' if is_met else 'MISSED'}")
    return ratio


def dry_run(case: Case) -> None:
    import torch
    from torch.nn.attention import flex_attention

    torch.compiler.reset()
    with mock.patch.object(flex_attention, "_validate_device", lambda *_: None):  # PyTorch has no gradient on the CPU.
        ours(Problem(case.small(), "cpu"))
    print(f"{case}: checked")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="take only the cases that this regular expression finds")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    chosen, ratios = [case for case in cases() if re.search(arguments.pattern, str(case))], []
    if arguments.dry_run:
        for case in chosen:
            dry_run(case)
        return
    for case, times in zip(chosen, interleaved(prepare, [(case,) for case in chosen]), strict=True):
        ratios.append(print(f"{case}: {times}") if isinstance(times, str) else report(case, times))
    known = [each for each in ratios if each]
    print(
        f"The geometric mean of {len(known)} of {len(chosen)} cases is {statistics.geometric_mean(known or [1]):.3f}."
    )


if __name__ == "__main__":
    main()
