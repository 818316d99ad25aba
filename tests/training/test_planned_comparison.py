"""The first step of each graph is compared with PyTorch's."""

import copy

import numpy as np
import pytest
import torch
from planned_modules import (
    FunctionModule,
    assert_alike,
    counts,
    layers,
    randn,
    state_of,
    step,
    twins,
)
from torch import nn
from torch.nn import functional as F

from allocator import training


class Scaling(training.Transformer):
    """Spoils the last result that is made by one kind of node."""

    def __init__(self, kind, factor, stage="forward"):
        self.kind, self.factor, self.stage, self.done = kind, factor, stage, set()

    def apply(self, graph):
        if graph in self.done:
            return 0
        self.done.add(graph)
        node = [node for node in graph if node.op_type == self.kind][-1]
        scaled = graph.add("Mul", node.inputs[0], np.float32(self.factor))
        node.replace_input_with(0, scaled)
        return 1


@pytest.mark.parametrize("middle", [nn.Identity(), nn.Dropout(), nn.ReLU()], ids=repr)
@pytest.mark.parametrize(
    ("kind", "factor", "stage", "text"),
    [
        ("Tanh", 1.1, "forward", "the output output is off"),
        ("Tanh", np.nan, "forward", "finite in only one"),
        ("ReduceSum", 0.5, "backward", "the gradient of 0.bias is off"),
    ],
)
def test_a_wrong_graph_is_caught_before_its_first_step(middle, kind, factor, stage, text):
    module = layers(middle, nn.Tanh())
    planned = training.PlannedModule(module, "cpu", transformers=Scaling(kind, factor, stage))
    torch.manual_seed(1)
    with pytest.warns(training.FallbackWarning, match=text):
        y = planned(randn(5, 4))
    torch.manual_seed(1)
    assert torch.equal(y, module(randn(5, 4)))
    assert counts(planned) == (1, 0, 1)


def test_one_wrong_row_of_a_large_gradient_is_caught():
    def function(module, ids):
        rows = module.table(ids)
        return torch.cat(
            [rows[:1].detach() if torch.compiler.is_exporting() else rows[:1], rows[1:]]
        )

    planned = training.PlannedModule(
        FunctionModule(function, table=nn.Embedding(5000, 16)), None, False
    )
    with pytest.raises(training.ExportError, match=r"the gradient of table\.weight is off"):
        planned(torch.arange(1, 5000, 100))


def when_traced(traced, eager):
    return traced if torch.compiler.is_exporting() else eager


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda m, x: F.dropout(m.linear(x), when_traced(0, 0.1)), r"rates \[0.1\], but .* \[\]"),
        (lambda m, x: F.dropout(m.linear(x), when_traced(0.2, 0.1)), r"the graph at \[0.2\]"),
        (lambda m, x: m.total.add_(when_traced(1, 2)) * 0, "the buffer total is off"),
        (lambda m, x: m.linear(x)[when_traced(1, 2) :], r"\[4, 4\] on cpu, not .*\[3, 4\]"),
        (lambda m, x: x.argmax(1) + when_traced(1, 0), "differs in 5 of 5 places"),
        (lambda m, x: when_traced([x], (x,)), "returns something else"),
        (lambda m, x: when_traced(m.linear(x).detach(), m.linear(x)), "has a gradient in PyTorch"),
    ],
)
def test_a_trace_that_misses_what_forward_does_is_caught(function, text):
    module = FunctionModule(function)
    module.register_buffer("total", torch.zeros(()))
    with pytest.raises(training.ExportError, match=text):
        training.PlannedModule(module, fallback=False)(randn(5, 4))
    assert module.total == 0


def test_it_happens_once_for_each_export_and_can_be_turned_off():
    calls = []

    def function(module, x):
        calls.append(when_traced("traced", "eager"))
        return module.linear(x)

    for compare, expected in (True, ["traced", "eager"]), (False, ["traced"]):
        calls.clear()
        planned = training.PlannedModule(FunctionModule(function), compare=compare)
        for size in 5, 6, 1, 5:
            step(planned, randn(size, 4))
        assert calls == expected


def test_it_leaves_buffers_gradients_and_random_state_alone():
    module, results = layers(nn.BatchNorm1d(6), nn.Dropout()), []
    for compare in True, False:
        planned = training.PlannedModule(copy.deepcopy(module), None, False, compare=compare)
        torch.manual_seed(1)
        x = randn(5, 4, requires_grad=True)
        results.append((planned(x), x.grad, state_of(planned), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.linear(x).softmax(1).sum(),
        lambda m, x: F.batch_norm(m.linear(x), None, None, training=True).sin().sum(),
        lambda m, x: m.linear(x).masked_fill(x > 0, -torch.inf),
        lambda m, x: m.linear(x).log(),
        lambda m, x: (F.dropout(x), m.linear(x))[1],
    ],
    ids=["no gradient at all", "a bias before a norm", "infinity", "NaN", "an unused dropout"],
)
def test_what_only_looks_wrong_is_let_through(function):
    planned = training.PlannedModule(FunctionModule(function), fallback=False)
    planned(randn(4000, 4))
    assert counts(planned) == (1, 1, 0)


def test_signs_that_rounding_flips_before_a_relu_are_let_through():
    def function(module, x):
        nearly_zero = torch.arange(len(x)).unsqueeze(1) < 2
        y = module.linear(x)
        return (y - y.detach() * nearly_zero + when_traced(1e-6, -1e-6)).relu()

    planned, eager = twins(FunctionModule(function))
    assert_alike((planned, eager), lambda module: module(randn(2000, 4)))
    for module in planned, eager:
        module(randn(2000, 4)).sum().backward()
    assert (planned.linear.bias.grad - eager.linear.bias.grad).tolist() == [2] * 4
