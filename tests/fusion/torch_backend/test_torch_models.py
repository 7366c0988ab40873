"""Whole models under torch.compile, against eager."""

import pytest

from tests.fusion.torch_backend.support import assert_same, check, check_training, compiled, schedulers, torch

nn, F = torch.nn, torch.nn.functional


class Block(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        parts = self.qkv(self.first(x)).chunk(3, dim=-1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


def test_an_mlp_trains_wholly_in_tir(device):
    model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 7)).to(device)
    x, labels = torch.randn(6, 12, device=device), torch.tensor([0, 6, -100, 3, 3, 1], device=device)
    report = check_training(model, x, labels, run=lambda x, labels: F.cross_entropy(model(x), labels))
    assert report.share == 1


def test_a_transformer_block_has_eager_gradients(device):
    report = check_training(Block().to(device), torch.randn(2, 8, 32, device=device, requires_grad=True))
    assert all("attention" in each.op and device == "cuda" for each in report.fallbacks)  # A GPU keeps float32.


def test_a_block_in_bfloat16_is_one_fusion(device):
    model = Block(128).to(device, torch.bfloat16)
    report = check(model, torch.randn(2, 64, 128, device=device, dtype=torch.bfloat16), tolerance=4e-2)
    assert (report.share, len(report.fusions)) == (1, 1)


def test_a_batch_of_rows_keeps_the_epilogue_in_the_product(device):
    layer = nn.Linear(64, 64).to(device, torch.bfloat16)
    x = torch.randn(2, 32, 64, device=device, dtype=torch.bfloat16)
    options = {"target": "cuda-sim"} if device == "cpu" else {}
    report = check(lambda x: x + F.gelu(layer(x)), x, tolerance=2e-2, **options)
    assert schedulers(report) == ["matmul"]
    assert "mma" in report.fusions[0].last_cuda_code()


def test_gpt2_has_eager_loss_and_gradients(device):
    transformers = pytest.importorskip("transformers")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=2, n_head=2, **rates)
    model = transformers.GPT2LMHeadModel(config).to(device)

    def loss(tokens):
        logits = model(tokens, use_cache=False).logits
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    assert check_training(model, torch.randint(50, (2, 8), device=device), run=loss).share > 0.9


def test_one_graph_serves_every_size(device):
    layer = nn.Linear(8, 8).to(device)

    def function(x):
        hidden = layer(x).softmax(-1) * x.shape[1] + torch.arange(x.shape[1], device=x.device)[:, None]
        return hidden.flatten(0, 1)[1:], hidden.mean(1, keepdim=True).expand(-1, x.shape[1], -1) / x.shape[0] ** 0.5

    ours, report = compiled(function, dynamic=True)
    for shape in ((3, 5, 8), (6, 7, 8)):
        x = torch.randn(shape, device=device, requires_grad=True)
        results = ours(x), function(x)
        assert_same(*results)
        gradients = [torch.autograd.grad(a.square().sum() + b.square().sum(), [x, layer.bias]) for a, b in results]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert len(report.graphs) == 2
    # PyTorch makes CPU scalars of the size and its root. Beside a GPU's tensors, those stay with it.
    left = {each.op.split(".")[1] for each in report.fallbacks}
    assert left <= ({"scalar_tensor", "convert_element_type", "pow"} if device == "cuda" else set())
