"""Times two pretrained models on the CPU, loaded by name as users load them: torch.compile with tir beside eager."""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tir
from tir.fusion.torch_backend import backend

TEXT = "The history of tensor compilers begins with a simple idea"


def compare(what: str, ours: Callable[[], Any], eager: Callable[[], Any], options: argparse.Namespace) -> None:
    """Trials are interleaved. With one thread they are in CPU time, which other processes do not add to."""
    clock = time.process_time if options.threads == 1 else time.perf_counter

    def trial(run: Callable[[], Any]) -> float:
        start = clock()
        run()
        return clock() - start

    first = trial(ours)
    torch.testing.assert_close(ours(), eager(), rtol=1e-4, atol=1e-4)
    best = [min(each) for each in zip(*([trial(ours), trial(eager)] for _ in range(options.rounds)), strict=True)]
    print(f"{what:<32}{first * 1e3:>12.1f}{best[0] * 1e3:>12.1f}{best[1] * 1e3:>12.1f}", flush=True)


def generation(options: argparse.Namespace) -> None:
    name = "distilbert/distilgpt2"
    model, prompt = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)([TEXT])
    plain, compiled = model.forward, torch.compile(model.forward, backend=backend)

    def generate(forward: Any) -> Any:
        model.forward = forward
        tokens = torch.tensor(prompt.input_ids)
        return model.generate(tokens, max_new_tokens=20, do_sample=False, pad_token_id=model.config.eos_token_id)

    compare("distilgpt2, 20 tokens", lambda: generate(compiled), lambda: generate(plain), options)


def embeddings(options: argparse.Namespace) -> None:
    name, dice = "sentence-transformers/all-MiniLM-L6-v2", random.Random(0)
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    compiled = torch.compile(model, backend=backend)
    for count, longest in ((8, 10), (6, 14), (2, 5), (8, 20), (16, 40), (4, 150)):
        lengths = [longest, *(dice.randrange(1, longest) for _ in range(count - 1))]
        sentences = [" ".join(dice.choices(TEXT.split(), k=length)) for length in lengths]
        batch = tokenizer(sentences, padding=True, return_tensors="pt")
        what = f"MiniLM, {count} x {batch.input_ids.shape[1]} tokens"
        compare(what, lambda x=batch: compiled(**x)[0], lambda x=batch: model(**x)[0], options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tir.set_num_threads(options.threads)
    print(f"{'ms':<32}{'first call':>12}{'tir':>12}{'eager':>12}")
    with torch.no_grad():
        generation(options)
        embeddings(options)


if __name__ == "__main__":
    main()
