"""PyTorch's attention ops, against float64. A GPU's ops are traced here on host tensors too."""

import math

import pytest

from tests.fusion.torch_backend.support import compiled, schedulers, torch

F, aten = torch.nn.functional, torch.ops.aten


def heads(device, queries, keys, key_heads=2, size=16):
    shapes = [(1, queries, 2, size), *[(1, keys, key_heads, size)] * 2]
    return [torch.randn(shape, dtype=torch.float16, device=device).transpose(1, 2) for shape in shapes]


def dense(q, k, v, modify=lambda scores: scores, kept=1.0):
    k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
    return torch._safe_softmax(modify(q @ k.mT / math.sqrt(q.size(3))), -1) * kept @ v


def check_gradients(function, reference, *args, **options):
    """`reference` also takes the result. Gives the report."""
    ours, report = compiled(function, **options)
    given, exact = ([each.to(dtype, copy=True).requires_grad_() for each in args] for dtype in (None, torch.float64))
    result = ours(*given)
    expected, seed = reference(result, *exact), torch.randn_like(result)
    found = [result, *torch.autograd.grad(result, given, seed)]
    wanted = [expected, *torch.autograd.grad(expected, exact, seed.double())]
    torch.testing.assert_close(found, wanted, rtol=5e-3, atol=5e-3, check_dtype=False)
    assert report.fallbacks == []
    return report


def test_a_bias_has_a_gradient_and_may_hide_a_whole_row(device):
    is_later = torch.ones(20, 32, dtype=torch.bool, device=device).triu(1)
    bias = torch.randn(1, 2, 20, 32, dtype=torch.float16, device=device)
    bias[:, :, 3] = -math.inf
    check_gradients(
        lambda *args: aten._scaled_dot_product_efficient_attention(*args, True, 0.0, True)[0],
        lambda _, q, k, v, bias: dense(q, k, v, lambda scores: (scores + bias).masked_fill(is_later, -math.inf)),
        *heads(device, 20, 32),
        bias,
    )


def test_both_passes_drop_the_same_weights(device):
    """With the identity for its values, attention gives its weights, and so shows what dropout has kept."""

    def reference(result, *qkv):
        assert (result == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
        return dense(*qkv, kept=(result != 0) / 0.75)

    q, k, v = heads(device, 40, 16)
    identity = torch.eye(16, device=device).to(v).repeat(1, 2, 1, 1)
    check_gradients(lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.25)[0], reference, q, k, identity)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_on_a_gpu_pytorch_keeps_what_the_kernels_do_not_take(kernel):
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    from tir.fusion.torch_backend.partition import Partition

    def reasons(dtype):
        op, more = getattr(aten, f"_scaled_dot_product_{kernel}_attention"), () if kernel == "flash" else (None, True)
        with FakeTensorMode():
            x = torch.empty(1, 2, 70, 80, dtype=dtype, device="cuda")
            traced = make_fx(lambda x: op(x, x, x, *more, 0.0, True, scale=0.5)[:8])(x)
        return list(Partition(traced.graph).fallbacks.values())

    assert (reasons(torch.bfloat16), reasons(torch.float32)) == ([], ["PyTorch's kernel is much faster"])


def test_flex_attention_inlines_its_functions(device, monkeypatch):
    from torch.nn.attention import flex_attention as flex

    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # PyTorch itself has no gradient on the CPU.
    documents, table = torch.arange(140, device=device) // 130, torch.randn(2, 300, device=device)

    offset = torch.tensor(70, device=device)

    def mask(b, h, i, j):
        return (i + offset >= j) & (documents[i + 70] == documents[j])

    def score(x, b, h, i, j):
        return 3 * torch.tanh(x / 3) + table[h, i - j]

    blocks = flex.create_block_mask(mask, None, None, 70, 140, device=device, BLOCK_SIZE=64)
    at = torch.meshgrid(*(torch.arange(size, device=device) for size in (1, 2, 70, 140)), indexing="ij")
    report = check_gradients(
        lambda *qkv: flex.flex_attention(*qkv, score, blocks, enable_gqa=True),
        lambda _, *qkv: dense(*qkv, lambda scores: score(scores, *at).masked_fill(~mask(*at), -math.inf)),
        *heads(device, 70, 140, key_heads=1),
        target="cuda-sim" if device == "cpu" else None,
    )
    assert schedulers(report).count("attention") == 2


def test_flex_attention_reports_a_bad_index_from_data():
    from torch.nn.attention.flex_attention import flex_attention

    from tir.fusion.errors import DataError

    def attend(q, k, v, table, kinds):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x + table[kinds[j] - 9])

    ours, report = compiled(attend, target="cuda-sim")
    given, table, kinds = heads("cpu", 20, 24), torch.randn(3), torch.arange(24) % 3 + 9
    expected = dense(*(each.float() for each in given), lambda scores: scores + table.repeat(8))
    torch.testing.assert_close(ours(*given, table, kinds).float(), expected, rtol=5e-3, atol=5e-3)
    assert "attention" in schedulers(report)
    with pytest.raises(DataError, match="index 3 is out of bounds"):
        ours(*given, table, kinds + 1)


def test_packed_sequences_take_a_window(device):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    starts, at = torch.tensor([0, 5, 5, 30], dtype=torch.int32, device=device), torch.arange(30, device=device)
    distance = at[:, None] - at
    is_hidden = ((at[:, None] < 5) != (at < 5)) | (distance < 0) | (distance > 7)

    def reference(_, *qkv):
        by_heads = (each.transpose(0, 1)[None] for each in qkv)
        return dense(*by_heads, lambda scores: scores.masked_fill(is_hidden, -math.inf))[0].transpose(0, 1)

    check_gradients(
        lambda *qkv: varlen.varlen_attn(*qkv, starts, starts, 25, 25, window_size=(7, 0)),
        reference,
        *(each[0].transpose(0, 1) for each in heads(device, 30, 30)),
    )


def test_decoding_reads_repeated_key_heads_in_place(device):
    def repeated(x):
        return x[:, :, None].expand(1, 2, 3, 300, 16).reshape(1, 6, 300, 16)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    # Every key has the lowest bias, which is not the same as being hidden.
    mask = torch.full((1, 1, 1, 300), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16, device=device)
    q, k, v = (torch.randn(1, *shape, 16, dtype=mask.dtype, device=device) for shape in ((6, 1), (2, 300), (2, 300)))
    ours, report = compiled(attend, target="cuda-sim" if device == "cpu" else None)
    expected = repeated(v).double().mean(2, keepdim=True)
    torch.testing.assert_close(ours(q, k, v, mask).double(), expected, rtol=0, atol=2e-3)
    assert schedulers(report) == ["attention"]
