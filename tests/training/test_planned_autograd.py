"""A PlannedModule within autograd, and the memory that its steps hold."""

import gc
import threading

import pytest
import torch
from planned_modules import FunctionModule, assert_alike, counts, layers, randn, step, twins
from support import MiB
from torch import nn
from torch.utils.checkpoint import checkpoint

import allocator
from allocator import training


def with_loss_and_features():
    def function(module, x):
        module.count += 1
        features = module.norm(module.linear(x)).tanh() * module.count
        return {"loss": module.head(features).square().mean(), "features": features}

    module = FunctionModule(function, norm=nn.BatchNorm1d(4), head=nn.Linear(4, 1))
    module.register_buffer("count", torch.zeros(()))
    return module


def test_inputs_get_gradients_even_through_a_frozen_module_or_when_passed_twice():
    def action(module):
        x = randn(5, 4, requires_grad=True)
        module(x, x).sum().backward()
        return x.grad

    module = FunctionModule(lambda m, a, b: m.linear(a) * b).requires_grad_(False)
    assert_alike(twins(module), action)


def test_several_forwards_share_one_backward_and_their_results_stay_valid():
    def action(module):
        ys = [module(randn(size, 4, seed=seed)) for seed, size in enumerate((5, 5, 9, 2, 5, 7))]
        gradients = torch.autograd.grad(ys.pop(1).sin().sum(), module[0].weight)
        sum(y.sin().sum() for y in ys).backward()
        module(randn(5, 4, seed=9))
        return ys, gradients

    assert_alike(twins(layers(nn.BatchNorm1d(6), nn.Tanh())), action, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("used", [["loss"], ["features"], ["loss", "features"]])
def test_any_outputs_may_have_gradients_and_buffers_change_once(used):
    def action(module):
        result = module(randn(5, 4))
        sum(result[name].sin().sum() for name in used).backward()
        return result

    pair = twins(with_loss_and_features())
    for _ in range(2):
        assert_alike(pair, action)


def test_outputs_that_were_used_are_expected_again():
    class Counting(training.Provider):
        forwards = 0

        def kernel(self, node, operator):
            def tanh(tape, x):
                tape.launch(lambda _: self.count, [x], [y := operator.kernel(tape, x)])
                return y

            return tanh if node.op_type == "Tanh" else None

        def count(self):
            self.forwards += 1

    providers, runs = [Counting(), "cpu"], []
    planned = training.PlannedModule(with_loss_and_features(), providers, False, recompute=False)
    for _ in range(3):
        planned(randn(5, 4))["features"].sum().backward()
        runs.append(providers[0].forwards)
    assert (runs[1] - runs[0], runs[2] - runs[1]) == (1, 1)


def test_a_retained_graph_gives_the_same_gradients_again_with_the_same_masks():
    planned = training.PlannedModule(layers(nn.BatchNorm1d(6), nn.Dropout()), None, False)
    loss, weight = planned(randn(50, 4)).square().sum(), planned[0].weight
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    step(planned)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], first)
    assert planned[1].num_batches_tracked == 2
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda module, x: x.add_(1), "modified by an inplace operation"),
        (lambda module, x: nn.init.zeros_(module[2].weight), "modified by an inplace operation"),
        (lambda module, x: module.half(), "changed its shape, type or device"),
    ],
)
def test_a_change_between_forward_and_backward_raises(change, text):
    planned, x = training.PlannedModule(layers()), randn(5, 4)
    loss = planned(x).sum()
    change(planned, x)
    with pytest.raises(RuntimeError, match=text):
        loss.backward()


def test_an_output_may_be_changed_in_place():
    assert_alike(twins(layers()), lambda m: m(randn(5, 4)).mul_(2).sin().sum().backward())


def gradient_penalty(module):
    x = randn(5, 4, requires_grad=True)
    (gradient,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    gradient.square().sum().backward()
    return x.grad


def test_create_graph_falls_back_by_name_or_is_refused():
    with pytest.warns(training.FallbackWarning, match="create_graph"):
        assert_alike(twins(layers(), fallback=True), gradient_penalty)
    with pytest.raises(training.ExportError, match="create_graph"):
        gradient_penalty(training.PlannedModule(layers(), fallback=False))
    with pytest.raises(RuntimeError, match="cannot repeat its dropout masks"):
        gradient_penalty(training.PlannedModule(layers(nn.Dropout())))


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_may_be_checkpointed_as_a_whole(reentrant):
    planned, gradients = training.PlannedModule(layers(nn.Dropout()), None, False), []
    for call in lambda x: checkpoint(planned, x, use_reentrant=reentrant), planned:
        torch.manual_seed(1)
        call(x := randn(5, 4, requires_grad=True)).square().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)


def test_threads_may_share_it():
    (planned, eager), found = twins(layers()), {}

    def gradient(module, seed):
        loss = module(randn(3 + seed % 3, 4, seed=seed)).square().sum()
        return torch.autograd.grad(loss, module[0].weight)

    def work(first):
        found.update({seed: gradient(planned, seed) for seed in range(first, 60, 3)})

    step(planned)
    threads = [threading.Thread(target=work, args=[first]) for first in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.testing.assert_close(found, {seed: gradient(eager, seed) for seed in range(60)})
    assert counts(planned) == (1, 61, 0)


# Memory


@pytest.fixture
def no_collector():
    """Memory must come back when its last user goes, not at some later collection."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_a_slab_is_leased_until_backward_or_the_graphs_end_and_spare_ones_go():
    arena, x = allocator.default_arena(), randn(20_000, 4)
    before = arena.stats().live_bytes
    planned = training.PlannedModule(layers(), fallback=False)
    kept = [step(planned, x) for _ in range(3)]
    size = training.report(planned).explanation.slab_bytes

    def slabs():
        return round((arena.stats().live_bytes - before) / size)

    assert slabs() == 1
    for _ in range(3):
        planned(x)
    assert slabs() == 1
    kept = [planned(x) for _ in range(7)]
    assert slabs() == 7
    kept.clear()
    assert slabs() == 4
    for _ in range(6):
        step(planned, x)
    assert slabs() == 1
    del planned
    gc.collect()
    assert slabs() == 0


@pytest.mark.usefixtures("no_collector")
def test_gradients_are_held_once_from_backward_on_in_the_first_step_too(installed):
    module = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
    planned, x = training.PlannedModule(module, fallback=False), randn(2, 512)
    before = installed.stats().live_bytes
    for _ in range(2):
        installed.reset_peaks()
        loss = planned(x).sum()
        assert installed.stats().live_bytes - before < 2 * MiB
        loss.backward()
        assert 8 * MiB <= installed.stats().peak_live_bytes - before < 11 * MiB
        planned.zero_grad()


def test_running_out_of_memory_is_raised_and_is_no_fallback():
    planned, arena = training.PlannedModule(layers()), allocator.default_arena()
    step(planned)
    limit, arena.limit = arena.limit, arena.stats().reserved_bytes + MiB
    try:
        with pytest.raises(allocator.OutOfMemoryError):
            planned(torch.empty(arena.limit // 8, 4))
    finally:
        arena.limit = limit
    step(planned)
    assert counts(planned) == (1, 2, 0)
