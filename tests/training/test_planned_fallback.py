"""What cannot be planned runs in PyTorch, says so once, and hides no error."""

import random
import warnings

import pytest
import torch
from planned_modules import (
    FunctionModule,
    assert_alike,
    counts,
    layers,
    randn,
    step,
    twins,
    unexportable,
)
from support import TESTS, MiB, python
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from allocator import training


def seeded(action):
    def run(module):
        torch.manual_seed(1)
        random.seed(1)
        return action(module)

    return run


def in_autocast(module):
    with torch.autocast("cpu"):
        return step(module)


def hooked():
    module = layers()
    module[1].register_forward_hook(lambda _, args, y: y * 2)
    return module


def checkpointed(reentrant):
    return FunctionModule(lambda m, x: checkpoint(m.linear, m.linear(x), use_reentrant=reentrant))


OBSTACLES = {
    "custom function": (unexportable, step, "model", "custom autograd function Reversal"),
    "hook": (hooked, step, "model", "1 has the forward hook"),
    "autocast": (layers, in_autocast, "model", "autocast"),
    "checkpoint": (lambda: checkpointed(True), step, "model", "CheckpointFunction"),
    "bf16 weights": (
        lambda: FunctionModule(lambda m, x: m.linear(x.bfloat16())).bfloat16(),
        step,
        "model",
        "linear.weight is torch.bfloat16",
    ),
    "bf16 argument": (
        lambda: FunctionModule(lambda m, x: m.linear(x.float())),
        lambda m: step(m, randn(5, 4).bfloat16()),
        "data",
        "an argument is torch.bfloat16",
    ),
    "values": (
        lambda: FunctionModule(lambda m, x: m.linear(x) if x.sum() > 0 else -m.linear(x)),
        step,
        "model",
        "reads a tensor's values",
    ),
    "Python's random": (
        lambda: FunctionModule(lambda m, x: m.linear(x) * random.random()),
        step,
        "model",
        "random numbers",
    ),
    "operator": (
        lambda: FunctionModule(lambda m, x: m.linear(x).sort().values),
        step,
        "operator",
        "aten.sort",
    ),
    "object": (
        lambda: FunctionModule(lambda m, x, how: m.linear(x)),
        lambda m: m(randn(5, 4), object()),
        "data",
        "takes or returns an instance of object",
    ),
    "empty": (layers, lambda m: step(m, randn(0, 4)), "data", "empty"),
    "sparse": (layers, lambda m: m(randn(5, 4).to_sparse()), "data", "sparse"),
    "vmap": (layers, lambda m: torch.vmap(m)(randn(2, 5, 4)), "model", "torch.func"),
    "meta": (
        lambda: layers().to("meta"),
        lambda m: step(m, randn(5, 4).to("meta")),
        "device",
        "device meta",
    ),
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_an_obstacle_gives_pytorchs_results_one_warning_and_a_count(name):
    make, action, cause, text = OBSTACLES[name]
    pair = twins(make(), fallback=[cause])
    with pytest.warns(training.FallbackWarning, match=text) as caught:
        assert_alike(pair, seeded(lambda m: [action(m) for _ in range(3)]), rtol=0, atol=0)
    report = training.report(pair[0])
    (fallback,) = report.fallbacks
    assert (len(caught), fallback.cause, fallback.count, report.planned_steps) == (1, cause, 3, 0)
    assert text in fallback.reason
    assert text in fallback.text
    assert report.exports <= 1

    others = {"device", "data", "model", "operator"} - {cause}
    with pytest.raises(training.ExportError, match=text) as raised:
        action(training.PlannedModule(make(), fallback=others))
    assert f"the cause {cause!r} may not fall back" in raised.value.__notes__[0]


def test_checkpointing_that_is_not_reentrant_is_planned():
    assert_alike(twins(checkpointed(False)), step)


def failing_in_export(error):
    def function(module, x):
        if torch.compiler.is_exporting():
            raise error
        return module.norm(x)

    return FunctionModule(function, norm=nn.BatchNorm1d(4))


def test_with_fallback_off_the_original_error_is_raised_and_the_module_is_untouched():
    planned = training.PlannedModule(failing_in_export(error := KeyError("no")), fallback=False)
    with pytest.raises(KeyError) as raised:
        step(planned)
    assert raised.value is error
    assert planned.norm.num_batches_tracked == 0


def test_the_warning_points_at_the_call():
    with pytest.warns(training.FallbackWarning) as caught:
        training.PlannedModule(unexportable())(randn(5, 4))
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("variable", "argument", "falls_back"),
    [
        ("", None, True),
        ("none", None, False),
        ("0", True, True),
        ("ALL", False, False),
        ("data, model", None, True),
        ("device,operator", None, False),
    ],
)
def test_the_environment_decides_unless_the_argument_does(
    monkeypatch, variable, argument, falls_back
):
    monkeypatch.setenv("ALLOCATOR_FALLBACK", variable)
    planned = training.PlannedModule(hooked(), fallback=argument)
    expect = pytest.warns if falls_back else pytest.raises
    with expect(training.FallbackWarning if falls_back else training.ExportError):
        step(planned)


def test_a_misspelt_variable_is_named(monkeypatch):
    monkeypatch.setenv("ALLOCATOR_FALLBACK", "modle")
    with pytest.raises(ValueError, match="ALLOCATOR_FALLBACK names 'modle'"):
        training.PlannedModule(layers())


class Faulty(training.Provider):
    """A provider whose Tanh fails at run time for batches of seven."""

    def kernel(self, node, operator):
        def tanh(tape, x):
            y = operator.kernel(tape, x)
            tape.launch(lambda _: lambda: 1 / (x.shape[0] - 7), [x], [y])
            return y

        return tanh if node.op_type == "Tanh" else None


def test_a_kernel_that_fails_falls_back_for_its_shape_alone():
    module = layers(nn.BatchNorm1d(6), nn.Tanh())
    planned = training.PlannedModule(layers(nn.BatchNorm1d(6), nn.Tanh()), [Faulty(), "cpu"])
    with pytest.warns(training.FallbackWarning, match=r"\(operator\): ZeroDivisionError"):
        assert_alike((planned, module), lambda m: [step(m, randn(n, 4)) for n in (5, 7, 7, 6)])
    assert counts(planned) == (1, 2, 2)


# The caller's own errors


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize("bad", [randn(5, 3), randn(5, 4).double(), randn(1, 4), None], ids=repr)
def test_a_callers_error_is_pytorchs_own_and_is_not_held_against_later_calls(bad, fallback):
    planned, eager = twins(layers(nn.BatchNorm1d(6)), fallback)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        eager(bad)
    for _ in range(2):
        with pytest.raises(expected.type) as raised:
            planned(bad)
        assert (str(raised.value), raised.value.__context__) == (str(expected.value), None)
        step(planned)
    assert counts(planned)[1:] == (2, 0)


@pytest.mark.parametrize(("index", "label"), [(9, 0), (-1, 0), (0, 4), (0, -1)])
def test_an_index_or_label_out_of_range_is_raised_and_changes_no_buffer(index, label):
    def function(module, ids, labels):
        return F.cross_entropy(module.norm(module.table(ids)), labels)

    module = FunctionModule(function, table=nn.Embedding(9, 4), norm=nn.BatchNorm1d(4))
    planned, good = training.PlannedModule(module), torch.tensor([1, 2])
    bad = torch.tensor([1, index]), torch.tensor([1, label])
    with pytest.raises(IndexError):  # the first step is PyTorch's too
        training.PlannedModule(module, fallback=False)(*bad)
    planned(good, good.clone())
    with pytest.raises(ValueError, match="out of range"):
        planned(*bad)
    planned(good, good.clone()).backward()
    assert (counts(planned), module.norm.num_batches_tracked) == ((1, 2, 0), 2)


def test_a_transformer_that_raises_is_not_hidden():
    class Broken(training.Transformer):
        def apply(self, graph):
            raise KeyError("oops")

    with pytest.raises(training.TransformerError, match="oops"):
        step(training.PlannedModule(layers(), transformers=Broken))


# Trying again

quietly = pytest.mark.filterwarnings("ignore::allocator.training.FallbackWarning")


@quietly
def test_a_hook_or_a_type_falls_back_for_just_as_long_as_it_is_there():
    planned = training.PlannedModule(FunctionModule(lambda m, x: m.linear(x.to(m.linear.weight))))
    step(planned)
    for register in (
        planned.linear.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda *_: None):
            step(planned), step(planned)
        step(planned)
    step(planned.bfloat16())
    step(planned.float())
    assert counts(planned) == (1, 4, 5)


@quietly
def test_a_module_that_sets_itself_up_in_its_first_call_is_planned_from_then_on():
    def function(module, x):
        if not module.is_ready:
            module.is_ready = True
            x = x * 2
        return module.linear(x)

    pair = twins(FunctionModule(function, is_ready=False), fallback=True)
    assert_alike(pair, lambda module: [step(module) for _ in range(3)])
    assert counts(pair[0]) == (2, 2, 1)


@quietly
@pytest.mark.parametrize(("retry", "expected"), [(False, (1, 0, 20)), (True, (3, 15, 5))])
def test_retry_gets_past_a_failure_that_passes(retry, expected):
    failures = iter([True] * 4)  # an export tries symbolic sizes, then plain ones

    def function(module, x):
        if torch.compiler.is_exporting() and next(failures, False):
            raise OSError("not now")
        return module.linear(x)

    planned = training.PlannedModule(FunctionModule(function), retry=retry)
    for _ in range(20):
        step(planned)
    assert counts(planned) == expected


@quietly
def test_a_forward_that_counts_its_calls_is_exported_once():
    def function(module, x):
        module.calls += 1
        return module.linear(x)

    planned = training.PlannedModule(FunctionModule(function, calls=0))
    for size in range(1, 50):
        step(planned, randn(size, 4))
    assert (counts(planned), planned.calls) == ((1, 0, 49), 49)


def test_an_argument_that_changes_at_every_call_does_not_export_at_every_call():
    pair = twins(FunctionModule(lambda m, x, scale: m.linear(x) * scale), True, compare=False)
    with pytest.warns(training.FallbackWarning, match="pass numbers that change as tensors"):
        assert_alike(pair, lambda module: [module(randn(2, 4), n / 300) for n in range(300)])
    assert counts(pair[0])[0] < 32


def test_ever_new_reasons_give_a_bounded_number_of_warnings():
    planned = training.PlannedModule(FunctionModule(lambda m, how: None))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number in range(100):
            planned(type(f"Kind{number}", (), {})())
    assert (len(caught), counts(planned)) == (9, (0, 0, 100))


FLOOD = """
    import logging, sys, warnings
    sys.path[:0] = sys.argv[1:]
    import torch
    from planned_modules import FunctionModule, Reversal, randn
    from support import rss
    from allocator import training

    logging.basicConfig(level=logging.INFO)
    warnings.simplefilter("always")

    def function(module, x):
        if torch.compiler.is_exporting():
            print("graph " * 100_000)
            logging.error("graph " * 100_000)
            raise RuntimeError("node " * 200_000)
        return Reversal.apply(module.linear.bias)

    for retry in False, True:
        planned, x = training.PlannedModule(FunctionModule(function), retry=retry), randn(2, 4)
        for number in range(40_000):
            planned(x).backward(x[0])
            if number == 4000:
                early = rss()
        report = training.report(planned)
        (fallback,) = report.fallbacks
        print(report.exports, fallback.count, len(fallback.text), rss() - early)
"""


@pytest.mark.full
def test_forty_thousand_steps_with_a_huge_error_say_little_and_keep_nothing():
    result = python(FLOOD, TESTS, TESTS / "training")
    assert len(result.stdout + result.stderr) < 2000
    assert result.stderr.count("FallbackWarning: allocator: FunctionModule falls back") == 2
    rows = [map(int, line.split()) for line in result.stdout.splitlines()]
    for (exports, count, text, growth), most in zip(rows, (1, 16), strict=True):
        assert (exports <= most, count, text > 10**6, growth < 16 * MiB) == (
            True,
            40_000,
            True,
            True,
        )
