"""Operators and providers that other packages add."""

import numpy as np
import pytest
from extension_models import FEEDS, assert_trains_alike, declare, operators_of, trainer_of
from support import MiB

from allocator.training import (
    Operator,
    Provider,
    ProviderUnavailableError,
    Subgraph,
    UnsupportedOperatorError,
    no_gradient,
)


def scale(tape, x, *, by=1.0):
    return tape.map("multiply", x, by)


def halves(tape, x):
    return x[:, :4], tape.map("negative", x[:, 4:])


def halves_gradient(graph, dy, y, x):
    left, right = (graph.zeros_like(b) if a is None else a for a, b in zip(dy, y, strict=True))
    return graph.add("Concat", left, graph.add("Neg", right), axis=1)


SCALE = Operator("mine.Scale", scale, lambda g, dy, y, x, by=1.0: g.add("mine.Scale", dy, by=by))
HALVES = Operator("mine.Halves", halves, halves_gradient)
BOTH = [SCALE, HALVES]
SCALED, DOUBLED = "a = mine.Scale <by = 2.0> (h)", "a = Add (h, h)"
FUNCTIONS = {"Tanh": np.tanh, "Sin": np.sin, "Cos": np.cos, "Add": np.add, "Mul": np.multiply}


def test_an_operator_with_a_gradient_rule_trains():
    assert_trains_alike(trainer_of(SCALED, operators=[SCALE]), trainer_of(DOUBLED))


def test_an_operator_written_in_others_needs_no_gradient_rule():
    twice = Operator("mine.Scale", expand=lambda graph, x, by: graph.add("Mul", x, by))
    assert_trains_alike(trainer_of(SCALED, operators=[twice]), trainer_of(DOUBLED))


def test_an_operator_without_a_gradient_rule_runs_wherever_none_is_needed():
    given = {"operators": [Operator("mine.Scale", scale)]}
    trainer = trainer_of(SCALED, **given)
    np.testing.assert_equal(trainer.evaluate(FEEDS), trainer_of(DOUBLED).evaluate(FEEDS))
    with pytest.raises(UnsupportedOperatorError, match=r"no gradient rule: mine\.Scale"):
        trainer.step(FEEDS)
    assert_trains_alike(trainer_of(SCALED, frozen="?1", **given), trainer_of(DOUBLED, frozen="?1"))


def test_no_gradient_stops_the_flow():
    trainer = trainer_of(SCALED, operators=[Operator("mine.Scale", scale, no_gradient)])
    gradients = trainer.gradients(FEEDS)
    assert gradients["w2"].any()
    assert not gradients["w1"].any()


@pytest.mark.parametrize("used", ["r, l", "r, r", "l, l"])
def test_an_operator_may_have_several_outputs_of_which_some_are_unused(used):
    joined = f"a = Concat <axis = 1> ({used})"
    spelled_out = f"l, s = Split <axis = 1, num_outputs = 2> (h) r = Neg (s) {joined}"
    trainer = trainer_of(f"l, r = mine.Halves (h) {joined}", operators=[HALVES])
    assert_trains_alike(trainer, trainer_of(spelled_out))


def test_a_kernel_may_call_any_function_on_arrays():
    def double(x, out):
        out[...] = x + x

    def kernel(tape, x, by):
        out = tape.empty_like(x)
        tape.call(double, x, out=out)
        return out

    trainer = trainer_of(SCALED, operators=[Operator("mine.Scale", kernel, SCALE.gradient)])
    assert_trains_alike(trainer, trainer_of(DOUBLED))


def test_an_operator_takes_the_place_of_a_built_in_one_on_any_provider_list():
    as_tanh = Operator("Relu", expand=lambda graph, x: graph.add("Tanh", x))
    assert_trains_alike(trainer_of(providers=None, operators=[as_tanh]), trainer_of("a = Tanh (h)"))


@pytest.mark.parametrize("name", ["Relu", "Softmax"])
def test_a_kernel_takes_the_place_of_a_built_in_one(name):
    mine = Operator(name, lambda tape, x, **_: scale(tape, x, by=2))
    found = trainer_of(f"a = {name} (h)", operators=[mine]).evaluate(FEEDS)
    np.testing.assert_equal(found, trainer_of(DOUBLED).evaluate(FEEDS))


def test_a_gradient_of_the_wrong_shape_names_its_operator():
    wrong = Operator("mine.Scale", scale, lambda g, dy, y, x, by: g.add("Transpose", dy))
    with pytest.raises(ValueError, match=r"gradient rule of mine\.Scale gave FLOAT\[8,6\]"):
        trainer_of(SCALED, operators=[wrong]).step(FEEDS)


@pytest.mark.parametrize("target", ["SCALE", "BOTH"])
def test_operators_come_from_an_entry_point(tmp_path, monkeypatch, target):
    declare(tmp_path, "operators", mine=f"{__name__}:{target}")
    monkeypatch.syspath_prepend(tmp_path)
    assert_trains_alike(trainer_of(SCALED), trainer_of(DOUBLED))
    with pytest.raises(UnsupportedOperatorError, match=r"mine\.Scale"):
        trainer_of(SCALED, plugins=False)


def test_an_entry_point_that_is_no_operator_is_named(tmp_path, monkeypatch):
    declare(tmp_path, "operators", mine=f"{__name__}:scale")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TypeError, match=r"entry point 'mine'.* is not a training\.Operator"):
        trainer_of()


class ScratchRelu(Provider):
    """Computes ReLU by way of a megabyte of scratch memory."""

    name = "scratch_relu"

    def __init__(self):
        self.addresses = []

    def kernel(self, node, operator):
        return self._relu if operator.name == "Relu" else None

    def _relu(self, tape, x):
        def run(x, out):
            y, scratch = out
            self.addresses.append(scratch.ctypes.data)
            scratch[:] = 0
            np.maximum(x, scratch[: x.size].reshape(x.shape), out=y)

        y = tape.empty_like(x)
        tape.call(run, x, out=(y, tape.empty([MiB // 4], "f4")))
        return y


class Missing(Provider):
    def __init__(self):
        raise OSError("libmissing.so was not found")


class Grouping(Provider):
    """Claims groups of element-wise nodes, by their operators, and runs each as one call."""

    name = "grouping"

    def __init__(self, *groups):
        self.groups, self.runs = groups, 0

    def subgraphs(self, graph, nodes):
        forward = [node for node in nodes if not node.name.endswith("/gradient")]
        for group in self.groups:
            if members := [node for node in forward if node.op_type in group.split()]:
                yield Subgraph(members[::-1], self._kernel_of(members))

    def _kernel_of(self, nodes):
        def kernel(tape, inputs, wanted):
            def run(*arrays, out):
                self.runs += 1
                known = dict(zip(inputs, arrays, strict=True))
                for node in nodes:
                    known[node.outputs[0]] = FUNCTIONS[node.op_type](*map(known.get, node.inputs))
                for value, array in zip(wanted, out, strict=True):
                    array[...] = known[value]

            outputs = tuple(tape.empty(value.shape, "f4") for value in wanted)
            tape.call(run, *inputs.values(), out=outputs)
            return outputs

        return kernel


def placed(trainer, provider):
    return sorted(op.operator for op in trainer.explain(FEEDS).ops if op.provider == provider)


def test_scratch_memory_is_in_the_plan(arena):
    scratch_relu = ScratchRelu()
    trainer = trainer_of(providers=[scratch_relu, "cpu"], arena=arena)
    assert (
        trainer_of().explain(FEEDS).slab_bytes < MiB < trainer.explain(FEEDS).slab_bytes < 2 * MiB
    )
    assert_trains_alike(trainer, trainer_of())
    allocations = arena.stats().allocations
    trainer.step(FEEDS)
    assert arena.stats().live_bytes > MiB
    assert arena.stats().allocations == allocations
    assert scratch_relu.addresses[-1] == scratch_relu.addresses[-2]


def test_the_scratch_memory_of_two_nodes_is_shared():
    trainer = trainer_of("r = Relu (h) s = Sin (r) a = Relu (s)", providers=[ScratchRelu(), "cpu"])
    assert MiB < trainer.explain(FEEDS).slab_bytes < 2 * MiB


def test_a_node_goes_to_the_first_provider_that_claims_it():
    assert placed(trainer_of(providers=[ScratchRelu(), "cpu"]), "scratch_relu") == ["Relu"]
    assert placed(trainer_of(providers=["cpu", ScratchRelu()]), "scratch_relu") == []
    with pytest.raises(
        UnsupportedOperatorError, match=r"\['scratch_relu'\] do not run .*Gemm.*add 'cpu'"
    ):
        trainer_of(providers=[ScratchRelu()]).step(FEEDS)


def test_a_provider_comes_from_an_entry_point_only_when_asked_for(tmp_path, monkeypatch):
    declare(
        tmp_path, "providers", scratch_relu=f"{__name__}:ScratchRelu", missing=f"{__name__}:Missing"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert placed(trainer_of(providers=["scratch_relu", "cpu"]), "scratch_relu") == ["Relu"]
    assert placed(trainer_of(providers=None), "scratch_relu") == []
    with pytest.raises(ProviderUnavailableError, match=r"'missing' is unavailable: .*libmissing"):
        trainer_of(providers=["missing", "cpu"])


def test_a_kernel_of_the_wrong_shape_names_its_provider():
    class WrongShape(ScratchRelu):
        def _relu(self, tape, x):
            return x.T

    with pytest.raises(ValueError, match=r"provider 'scratch_relu' gave .*\(8, 6\).* for Relu"):
        trainer_of(providers=[WrongShape(), "cpu"]).step(FEEDS)


@pytest.mark.parametrize(
    "middle",
    [
        "t = Tanh (h) s = Sin (t) a = Add (s, h)",
        "t = Tanh (h) r = Relu (h) s = Sin (r) a = Add (s, t)",  # Add needs a later node.
        # Sub needs Relu, an earlier node that itself needs the group's Tanh.
        "t = Tanh (h) r = Relu (t) s = Sin (h) u = Add (s, t) a = Sub (u, r)",
    ],
)
def test_a_subgraph_runs_as_one_and_gives_what_the_backward_pass_reads(middle):
    grouping = Grouping("Tanh Sin Add")
    trainer = trainer_of(middle, providers=[grouping, "cpu"])
    assert placed(trainer, "grouping")[-2:] == ["Sin", "Tanh"]
    trainer.evaluate(FEEDS)
    assert grouping.runs == 1
    assert_trains_alike(trainer, trainer_of(middle))


def test_a_subgraph_that_a_path_leaves_and_enters_again_is_refused():
    innocent = Grouping("Cos Mul")
    innocent.name = "innocent"
    middle = "c = Cos (h) t = Tanh (h) r = Relu (t) s = Sin (r) a = Mul (s, c)"
    trainer = trainer_of(middle, providers=[innocent, Grouping("Tanh Sin"), "cpu"])
    with pytest.raises(ValueError, match="'grouping' claimed a subgraph that a path leaves"):
        trainer.step(FEEDS)


def test_subgraphs_that_need_each_other_are_refused():
    middle = "t = Tanh (h) c = Cos (h) m = Mul (t, t) s = Sin (c) a = Sub (m, s)"
    trainer = trainer_of(middle, providers=[Grouping("Tanh Sin", "Cos Mul"), "cpu"])
    with pytest.raises(ValueError, match="'grouping' claimed a subgraph that a path leaves"):
        trainer.step(FEEDS)


def test_a_node_cannot_be_claimed_twice():
    trainer = trainer_of("a = Tanh (h)", providers=[Grouping("Tanh", "Tanh"), "cpu"])
    with pytest.raises(ValueError, match="'grouping' claimed nodes that were not on offer"):
        operators_of(trainer)
