"""Public models with random weights, each as one step of inference, decoding or training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Compile = Callable[[Any], Any]
Step = Callable[[], list[torch.Tensor]]

MAX_STEPS = 256  # A KV cache has room for so many.

# Each takes the compiler and `size`, which picks between a full size and a tiny one, and gives the step.
WORKLOADS: dict[str, Callable[[Compile, Callable[[int, int], int]], Step]] = {}


def workload(function: Any) -> Any:
    WORKLOADS[function.__name__.replace("_", "-")] = function
    return function


def inference(model: nn.Module, run: Callable[[], torch.Tensor]) -> Step:
    model.eval()
    return torch.no_grad()(lambda: [run()])


def training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    """The forward and the backward pass, which give the gradients."""
    parameters = list(model.train().parameters())

    def step() -> list[torch.Tensor]:
        for each in parameters:
            each.grad = None
        loss().backward()
        return [each.grad for each in parameters]

    return step


def decoder(family: str, size: Any, **options: Any) -> Any:
    """Eight layers of a model of about a billion weights."""
    import transformers

    sizes = {
        "vocab_size": size(32000, 96), "hidden_size": size(2048, 64), "intermediate_size": size(5632, 96),
        "num_hidden_layers": size(8, 1), "num_attention_heads": size(16, 4), "num_key_value_heads": size(4, 2),
        "head_dim": size(128, 16),
    }  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **options))


def from_timm(name: str, **options: Any) -> Any:
    """In bfloat16, its truncated normal would make some weights 100 times too large, and the gradients chaotic."""
    import timm

    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    model = timm.create_model(name, **options).to(dtype)
    torch.set_default_dtype(dtype)
    return model


def tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape)


def prefill(model: Any, compiled: Compile, size: Any) -> Step:
    run, prompt = compiled(model), tokens(model, 2, size(2048, 16))
    return inference(model, lambda: run(prompt).logits)


def language_model_training(model: Any, compiled: Compile, *shape: int) -> Step:
    run, text = compiled(model), tokens(model, *shape)
    return training(model, lambda: run(text, labels=text, use_cache=False).loss)


@workload
def llama_prefill(compiled: Compile, size: Any) -> Step:
    return prefill(decoder("llama", size), compiled, size)


@workload
def gemma2_prefill(compiled: Compile, size: Any) -> Step:
    return prefill(decoder("gemma2", size), compiled, size)


@workload
def mixtral_prefill(compiled: Compile, size: Any) -> Step:
    return prefill(decoder("mixtral", size, num_local_experts=size(8, 4)), compiled, size)


@workload
def llama_decode(compiled: Compile, size: Any) -> Step:
    """One token, with a static cache."""
    import transformers

    model, length = decoder("llama", size).eval(), size(768, 8)
    run, cache = compiled(model), transformers.StaticCache(config=model.config, max_cache_len=length + MAX_STEPS)
    with torch.no_grad():
        model(tokens(model, 1, length), past_key_values=cache, cache_position=torch.arange(length))
    token, positions = tokens(model, 1, 1), iter([torch.tensor([length + each]) for each in range(MAX_STEPS)])

    def step() -> torch.Tensor:
        position = next(positions)
        return run(token, past_key_values=cache, cache_position=position, position_ids=position[None]).logits

    return inference(model, step)


@workload
def llama_training(compiled: Compile, size: Any) -> Step:
    return language_model_training(decoder("llama", size), compiled, 2, size(2048, 16))


@workload
def gpt2_training(compiled: Compile, size: Any) -> Step:
    """Without dropout, so that the backends' results can be compared."""
    import transformers

    sizes = {"vocab_size": size(50257, 97), "n_embd": size(768, 48), "n_layer": size(12, 1)}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))
    return language_model_training(model, compiled, size(8, 2), size(1024, 16))


@workload
def bert_padded(compiled: Compile, size: Any) -> Step:
    import transformers

    sizes = {"hidden_size": size(768, 48), "intermediate_size": size(3072, 96), "num_hidden_layers": size(12, 1)}
    model, batch, length = transformers.BertModel(transformers.BertConfig(**sizes)), size(64, 2), size(384, 16)
    run, text = compiled(model), tokens(model, batch, length)
    mask = (torch.arange(length) < torch.randint(length // 4, length, (batch, 1))).long()
    return inference(model, lambda: run(text, attention_mask=mask).last_hidden_state)


@workload
def vit_training(compiled: Compile, size: Any) -> Step:
    side, batch = size(224, 32), size(64, 2)
    model = from_timm("vit_base_patch16_224", img_size=side, embed_dim=size(768, 48), depth=size(12, 1))
    run, images, labels = compiled(model), torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))
    return training(model, lambda: nn.functional.cross_entropy(run(images), labels))


def convolutional(model: nn.Module, compiled: Compile, size: Any) -> Step:
    images = torch.randn(size(128, 2), 3, *[size(224, 32)] * 2).contiguous(memory_format=torch.channels_last)
    run = compiled(model.to(memory_format=torch.channels_last))
    return inference(model, lambda: run(images))


@workload
def resnet50(compiled: Compile, size: Any) -> Step:
    from torchvision.models.resnet import Bottleneck, ResNet

    return convolutional(ResNet(Bottleneck, [size(blocks, 1) for blocks in (3, 4, 6, 3)]), compiled, size)


@workload
def convnext(compiled: Compile, size: Any) -> Step:
    depths, widths = [size(each, 1) for each in (3, 3, 9, 3)], [size(each, 16) for each in (96, 192, 384, 768)]
    return convolutional(from_timm("convnext_tiny", depths=depths, dims=widths), compiled, size)


class DiffusionBlock(nn.Module):
    """A block of a diffusion transformer: the timestep's embedding shifts, scales and gates each half (adaLN)."""

    def __init__(self, width: int, heads: int) -> None:
        from timm.layers import Attention, Mlp

        super().__init__()
        self.halves = nn.ModuleList([Attention(width, heads, qkv_bias=True), Mlp(width, 4 * width)])
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        factors = self.modulation(nn.functional.silu(timestep))[:, None].chunk(2, -1)
        for half, own in zip(self.halves, factors, strict=True):
            shift, scale, gate = own.chunk(3, -1)
            x = x + gate * half(nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift)
        return x


@workload
def diffusion_block(compiled: Compile, size: Any) -> Step:
    batch, width = size(16, 2), size(1152, 64)
    run = compiled(model := DiffusionBlock(width, size(16, 2)))
    x, timestep = torch.randn(batch, size(1024, 16), width), torch.randn(batch, width)
    return inference(model, lambda: run(x, timestep))
