"""Outside graph transformers: where they come from, their order, and their faults."""

import sys

import numpy as np
import onnx_ir as ir
import pytest
from extension_models import FEEDS, assert_trains_alike, declare, operators_of, trainer_of
from support import TESTS, python

from allocator.training import Rule, Transformer, TransformerError

#: A transformer that changes the graph once, so that `explain()` tells when it ran.
SOURCE = """
from allocator.training import Transformer

class {name}(Transformer):
    def apply(self, graph):
        is_first, self.graph = graph is not vars(self).get("graph"), graph
        return is_first

TRANSFORMERS = [{name}]
"""


class ReluAsMax(Rule):
    op_types = ("Relu",)

    def action(self, graph, node):
        return graph.add("Max", node.inputs[0], 0)


def transformer(apply, name="Mine", **attributes):
    return type(name, (Transformer,), {"apply": lambda _, graph: apply(graph), **attributes})()


def first(graph, operator):
    return next(node for node in graph if graph.name_of(node) == operator)


def written(path, name):
    path.parent.mkdir(exist_ok=True)
    path.write_text(SOURCE.format(name=name))
    return path


def outside_changes(**options):
    changes = trainer_of(**options).explain(FEEDS).transformers
    built_in = trainer_of(plugins=False).explain(FEEDS).transformers
    return [name for name in changes if name not in built_in]


@pytest.mark.parametrize("given", [[ReluAsMax()], ReluAsMax(), [ReluAsMax], ReluAsMax])
def test_a_rule_rewrites_the_graph_and_not_its_results(given):
    trainer = trainer_of(transformers=given)
    assert trainer.explain(FEEDS).transformers["ReluAsMax"] == 1
    assert "Relu" not in operators_of(trainer) + operators_of(trainer, "evaluate")
    assert_trains_alike(trainer, trainer_of())


def test_a_rule_acts_only_on_its_operators_where_its_condition_holds():
    class Narrow(ReluAsMax):
        def condition(self, graph, node):
            assert node.op_type == "Relu"
            return graph.made_by(node.inputs[0], "Tanh") is not None

    trainer = trainer_of("r = Relu (h) t = Tanh (r) a = Relu (t)", transformers=Narrow)
    assert operators_of(trainer, "evaluate")[1:4] == ["Relu", "Tanh", "Max"]


def test_a_rule_that_tries_nodes_and_declines_has_changed_nothing():
    class ReportsNoChange(ReluAsMax):
        def action(self, graph, node):
            super().action(graph, node)

    assert (
        "ReportsNoChange"
        not in trainer_of(transformers=ReportsNoChange).explain(FEEDS).transformers
    )


def test_the_backward_stage_sees_and_rewrites_the_gradients():
    class Masking(Rule):
        op_types = ("allocator.ReluGrad",)

        def action(self, graph, node):
            dy, y = node.inputs
            return graph.add("Mul", dy, graph.add("CastLike", graph.add("Greater", y, 0), dy))

    assert "allocator.ReluGrad" in operators_of(trainer_of(transformers=Masking))
    Masking.stage = "backward"
    trainer = trainer_of(transformers=Masking)
    assert "allocator.ReluGrad" not in operators_of(trainer)
    assert_trains_alike(trainer, trainer_of())


def test_the_order_is_by_stage_then_level_then_as_given():
    order = []
    given = [
        transformer(lambda _, name=name: order.append(name), name, stage=stage, level=level)
        for name, stage, level in [
            ("last", "backward", 0),
            ("late", "forward", 5),
            ("zebra", "forward", 2),
            ("ant", "forward", 2),
            ("early", "forward", -1),
        ]
    ]
    trainer_of(transformers=given).explain(FEEDS)
    assert order == ["early", "zebra", "ant", "late", "last"]


@pytest.mark.parametrize(("level", "seen"), [(0, "MatMul"), (2, "Gemm")])
def test_the_level_puts_a_transformer_before_or_after_the_built_in_fusions(level, seen):
    kinds = []
    spy = transformer(lambda graph: kinds.extend(x.op_type for x in graph), level=level)
    trainer_of("t = Transpose (h) s = MatMul (t, h) a = Gemm (h, s)", transformers=spy).explain(
        FEEDS
    )
    assert [kind for kind in kinds if kind in ("MatMul", "Gemm")][1] == seen


def test_a_level_goes_round_until_nothing_changes():
    class MaxAsWhere(Rule):
        op_types = ("Max",)

        def action(self, graph, node):
            return graph.add("Where", graph.add("Greater", *node.inputs), *node.inputs)

    trainer = trainer_of(transformers=[MaxAsWhere, ReluAsMax])
    assert not {"Relu", "Max"} & set(operators_of(trainer))
    assert trainer.explain(FEEDS).capped == ()
    assert_trains_alike(trainer, trainer_of())


def test_rules_that_undo_each_other_are_stopped_and_reported():
    class MaxAsRelu(Rule):
        op_types = ("Max",)

        def action(self, graph, node):
            return graph.add("Relu", node.inputs[0])

    trainer = trainer_of(transformers=[ReluAsMax, MaxAsRelu, transformer(lambda _: 0)])
    with pytest.warns(RuntimeWarning, match="ReluAsMax, MaxAsRelu still changed .* 10 rounds"):
        explanation = trainer.explain(FEEDS)
    assert explanation.capped == ("ReluAsMax", "MaxAsRelu")
    assert explanation.transformers["ReluAsMax"] == 10
    assert "stopped while still changing the graph: ReluAsMax" in str(explanation)


def test_a_file_is_read_afresh_for_each_trainer(tmp_path):
    for name in "One", "Two":
        assert outside_changes(transformers=str(written(tmp_path / "mine.py", name))) == [name]


def test_a_folder_gives_its_public_files_by_name(tmp_path):
    for file, name in {"b.py": "B", "a.py": "A", "_c.py": "C", ".d.py": "D", "e.txt": "E"}.items():
        written(tmp_path / file, name)
    assert outside_changes(transformers=[ReluAsMax, tmp_path]) == ["ReluAsMax", "A", "B"]


def test_entry_points_run_once_each_unless_turned_off(tmp_path, monkeypatch):
    written(tmp_path / "installed_module.py", "Listed")
    declare(tmp_path, "transformers", b=f"{__name__}:ReluAsMax", a="installed_module")
    monkeypatch.syspath_prepend(tmp_path)
    assert outside_changes() == ["Listed", "ReluAsMax"]
    assert outside_changes(transformers=ReluAsMax) == ["ReluAsMax", "Listed"]
    assert outside_changes(plugins=False) == []
    del sys.modules["installed_module"]


def test_the_order_does_not_depend_on_hashes(tmp_path):
    for name in "PQRS":
        written(tmp_path / f"module_{name}.py", name)
        written(tmp_path / "folder" / f"{name}.py", name * 2)
    declare(tmp_path, "transformers", **{name: f"module_{name}:{name}" for name in "RPSQ"})
    code = """
        from extension_models import *
        explanation = trainer_of(transformers="folder").explain(FEEDS)
        print(*explanation.transformers, "|", explanation.ops, explanation.slab_bytes)
    """
    path = {"PYTHONPATH": str(TESTS / "training")}
    one, two = (python(code, cwd=tmp_path, env=path | {"PYTHONHASHSEED": n}).stdout for n in "12")
    assert "PP QQ RR SS P Q R S |" in one
    assert one == two


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def (", "raised SyntaxError"),
        ("import missing_package", "raised ModuleNotFoundError"),
        ("", "must list its transformers in TRANSFORMERS"),
        ("TRANSFORMERS = [len]", "is not a Transformer"),
        ("from allocator.training import Rule; TRANSFORMERS = [Rule]", r"Rule\(\) raised"),
        ("TRANSFORMERS = {1}", "a set has no fixed order"),
    ],
)
def test_a_bad_file_is_named(tmp_path, source, message):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(TransformerError, match=rf"bad\.py.*{message}"):
        trainer_of(transformers=tmp_path)


def test_a_path_that_gives_nothing_is_an_error(tmp_path):
    for path in tmp_path, tmp_path / "missing.py":
        with pytest.raises(TransformerError, match="neither a Python file nor a folder"):
            trainer_of(transformers=path)


def test_a_broken_entry_point_is_named(tmp_path, monkeypatch):
    declare(tmp_path, "transformers", broken="missing_package:Fusion")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(TransformerError, match=r"entry point 'broken'.*plugins=False"):
        trainer_of()


@pytest.mark.parametrize("wrong", [{"stage": "after"}, {"level": "2"}, {"op_types": "Relu"}])
def test_a_bad_declaration_is_named(wrong):
    with pytest.raises(TransformerError, match=f"'Odd': its {next(iter(wrong))}"):
        trainer_of(transformers=type("Odd", (ReluAsMax,), wrong))


def renamed(graph, relu):
    relu.op_type = "Max"
    relu.resize_inputs(2)
    relu.replace_input_with(1, ir.Value(const_value=ir.tensor(np.float32(0))))


def appended_without_types(graph, relu):
    size = ir.node("Abs", relu.inputs)
    total = ir.node("Add", [relu.inputs[0], size.outputs[0]])
    two = ir.node("Constant", [], {"value_float": 2.0})
    half = ir.node("Div", [total.outputs[0], two.outputs[0]])
    graph.onnx.extend([half, two, total, size])
    relu.outputs[0].replace_all_uses_with(half.outputs[0])


def moved_to_the_end(graph, relu):
    graph.onnx.append(relu)
    graph.replace(relu, graph.add("Max", relu.inputs[0], 0))


@pytest.mark.parametrize("edit", [renamed, appended_without_types, moved_to_the_end])
def test_sound_edits_through_onnx_ir_are_noticed_and_completed(edit):
    def apply(graph):
        for relu in (node for node in graph if node.op_type == "Relu"):
            edit(graph, relu)

    trainer = trainer_of(transformers=transformer(apply))
    assert trainer.explain(FEEDS).transformers["Mine"] == 1
    assert "Relu" not in operators_of(trainer)
    assert_trains_alike(trainer, trainer_of())


def test_nodes_left_out_of_order_are_sorted():
    pending = [True]
    move = transformer(lambda g: pending and pending.pop() and g.onnx.append(first(g, "Relu")))
    assert trainer_of(transformers=move).step(FEEDS) == trainer_of().step(FEEDS)


FAULTS = {
    "raises": (lambda g, relu: 1 / 0, "raised ZeroDivisionError"),
    "unknown operator": (lambda g, relu: g.add("Swoosh", *relu.inputs), "Swoosh is unknown"),
    "wrong shape": (
        lambda g, relu: g.replace(relu, g.add("Transpose", *relu.inputs)),
        r"Relu gives FLOAT\[6,8\], but its replacement FLOAT\[8,6\]",
    ),
    "wrong type": (
        lambda g, relu: g.replace(relu, g.add("Greater", *relu.inputs, 0)),
        "its replacement BOOL",
    ),
    "cycle": (lambda g, relu: g.replace(relu, g.add("Abs", *relu.outputs)), "cycle"),
    "raw cycle": (lambda g, relu: relu.replace_input_with(0, relu.outputs[0]), "cycle"),
    "raw dangling value": (
        lambda g, relu: relu.replace_input_with(0, ir.Value(name="ghost")),
        "'ghost' is read, but nothing gives it",
    ),
    "raw removed node": (lambda g, relu: g.onnx.remove(relu), "'a' is read, but nothing gives it"),
    "raw missing input": (lambda g, relu: relu.replace_input_with(0, None), "at Relu"),
    "raw unknown operator": (lambda g, relu: setattr(relu, "op_type", "Swoosh"), "is unknown"),
    "raw wrong shape": (lambda g, relu: setattr(relu, "op_type", "Transpose"), r"FLOAT\[8,6\]"),
    "raw false shape": (
        lambda g, relu: setattr(relu.outputs[0], "shape", ir.Shape([1])),
        r"Relu gives FLOAT\[1\]",
    ),
    "raw unknown attribute": (
        lambda g, relu: relu.attributes.add(ir.AttrInt64("slope", 1)),
        "slope",
    ),
    "raw removed output": (lambda g, relu: g.onnx.outputs.pop(), "outputs were changed"),
    "raw removed input": (lambda g, relu: g.onnx.inputs.pop(), "inputs were changed"),
}


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_transformer_at_fault_is_named_and_no_weight_changes(fault, stage):
    edit, message = FAULTS[fault]
    culprit = transformer(lambda graph: edit(graph, first(graph, "Relu")) and 0, "Bad", stage=stage)
    bystander = transformer(lambda _: 0, "Good", stage=stage)
    trainer = trainer_of(transformers=[bystander, culprit, bystander])
    before = trainer.parameters
    with pytest.raises(TransformerError, match=f"^transformer 'Bad' .*{message}"):
        trainer.step(FEEDS)
    np.testing.assert_equal(trainer.parameters, before)
