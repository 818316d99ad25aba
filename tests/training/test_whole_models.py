"""Whole models against PyTorch: losses, gradients, and curves of training."""

import copy

import numpy as np
import pytest
import torch
import torch_models
from markers import full

from allocator import training

PROVIDERS = pytest.mark.parametrize("providers", [["cpu"], ["dnnl", "cpu"]], ids="+".join)


def smooth(name):
    """Makes the model without ReLU, where a rounding error that flips a sign changes a gradient."""
    return torch_models.make(name, **({"hidden_act": "gelu"} if name == "resnet" else {}))


@PROVIDERS
@pytest.mark.parametrize("name", torch_models.cases(quick=("mlp", "gpt2")))
def test_gradients_agree_with_pytorch(name, providers):
    module = smooth(name)
    trainer = training.Trainer(copy.deepcopy(module), providers=providers, debug=True)
    for size, length in (3, 7), (2, 12):
        batch = torch_models.batch(name, size, length)
        module.zero_grad()
        torch_models.loss_of(module(**batch)).backward()
        found = trainer.gradients(batch)
        assert list(found) == [key for key, _ in module.named_parameters()]
        largest = max(float(p.grad.abs().max()) for p in module.parameters())
        for key, parameter in module.named_parameters():
            expected = parameter.grad.numpy()
            scale = max(abs(expected).max(), 1e-2 * largest)
            np.testing.assert_allclose(found[key], expected, rtol=0, atol=1e-4 * scale, err_msg=key)


@PROVIDERS
@pytest.mark.parametrize(
    "name",
    ["mlp", *(pytest.param(n, marks=pytest.mark.full) for n in ("resnet", "distilbert", "gpt2"))],
)
def test_fifty_steps_follow_pytorch(name, providers):
    module = smooth(name)
    ours = copy.deepcopy(module)
    # Epsilon is raised, because Adam would magnify the noise in gradients that should be zero.
    optimizer = torch.optim.AdamW(module.parameters(), 1e-3, eps=1e-6)
    trainer = training.Trainer(
        ours, training.AdamW(1e-3, eps=1e-6), providers=providers, debug=True
    )
    losses = []
    for step in range(50):
        batch = torch_models.batch(name, 4, 6 + step % 2, seed=step % 5)
        optimizer.zero_grad()
        (loss := torch_models.loss_of(module(**batch))).backward()
        optimizer.step()
        losses.append((trainer.step(batch), loss.item()))
    np.testing.assert_allclose(*np.transpose(losses), rtol=1e-4, atol=1e-4)
    assert losses[-5][0] < losses[0][0]
    torch.testing.assert_close(ours.state_dict(), module.state_dict(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("providers", [full(["cpu"]), ["dnnl", "cpu"]], ids="+".join)
@pytest.mark.parametrize("name", torch_models.cases(quick=("mlp", "resnet")))
def test_planned_memory_gives_the_bits_that_unshared_memory_gives(name, providers):
    batch, trained, slabs = torch_models.batch(name), [], []
    for share in True, False:
        module = torch_models.make(name, dropout=0.2)
        trainer = training.Trainer(module, providers=providers, share_memory=share, debug=True)
        trained.append(
            [trainer.step(batch) for _ in range(3)] + [trainer.parameters, trainer.buffers]
        )
        slabs.append(trainer.explain(batch).slab_bytes)
    np.testing.assert_equal(*trained)
    assert slabs[0] < slabs[1]
