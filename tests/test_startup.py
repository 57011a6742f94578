"""What replaces slow imports gives the same results, and the imports stay avoided."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from ehrsatz.identifiers import lexicon_cache
from ehrsatz.training.checkpoints import get_weights, load_weights
from ehrsatz.training.optimizers import AdamW


def test_adamw_equals_pytorch_across_a_checkpoint():
    gradients = torch.randn(6, 2, 5, generator=torch.Generator().manual_seed(0))
    results = []
    for optimizer_type in (AdamW, partial(torch.optim.AdamW, fused=True)):
        parameters, state = [torch.nn.Parameter(torch.ones(5)) for _ in range(3)], {}
        for step_gradients in gradients:
            groups = [{"params": parameters[:1], "eps": 0.2}, {"params": parameters[1:], "weight_decay": 0.0}]
            optimizer = optimizer_type(groups, lr=0.1, betas=(0.9, 0.98), weight_decay=0.5)
            load_weights(optimizer, state)
            parameters[0].grad, parameters[2].grad = step_gradients
            optimizer.step()
            state = get_weights(optimizer)
        results.append((torch.stack(parameters).tolist(), {name: array.tolist() for name, array in state.items()}))
    assert results[0] == results[1]


def test_training_step_imports_neither_the_compiler_nor_sympy():
    script = """
import sys, torch
from ehrsatz.training import gradients, optimizers, soap
weight = torch.ones(2, 2, requires_grad=True)
(weight.grad,) = gradients.backpropagate([3 * weight], [weight], [torch.eye(2)])
assert weight.grad.tolist() == [[3, 0], [0, 3]]
for optimizer_type in (optimizers.AdamW, soap.Soap):
    optimizer_type([{"params": [weight]}], 0.1, (0.9, 0.9), 0.1).step()
assert not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("fault", [None, "truncated", "stale", "unwritable"])
def test_lexicon_cache_is_used_only_if_valid(monkeypatch, tmp_path, fault):
    cache_path = tmp_path / "cache" / "lexicon.json"
    monkeypatch.setattr(lexicon_cache, "_CACHE_PATH", cache_path)
    first, second = {"towns": frozenset({"são paulo", "東京"})}, {"towns": frozenset({"oslo"})}
    if fault == "unwritable":
        cache_path.parent.touch()
    assert lexicon_cache.load_word_sets(lambda: first) == first
    if fault == "truncated":
        cache_path.write_bytes(cache_path.read_bytes()[:-5])
    elif fault == "stale":
        monkeypatch.setattr(lexicon_cache, "version", lambda name: "0")
    assert lexicon_cache.load_word_sets(lambda: second) == (second if fault else first)
