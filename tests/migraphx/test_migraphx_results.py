"""The provider against `cpu`: on the stand-in, and in `make test-migraphx` on the real library."""

import migraphx_models as models
import numpy as np
import pytest
import torch
from migraphx_models import assert_close, parse, placed_on

from allocator import training

EACH_MODEL = pytest.mark.parametrize("name", models.NAMES)


def pair(model, *providers, **options):
    options = {"debug": True, "force_training": False} | options
    return [
        training.Trainer(model, training.SGD(0.1), providers=each, **options)
        for each in ([*providers, "cpu"], ["cpu"])
    ]


def randn(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@EACH_MODEL
def test_a_whole_graph_is_evaluated_with_the_weights_beside_its_file(
    migraphx, name, tmp_path, monkeypatch
):
    path = models.save(name, tmp_path / "models")
    monkeypatch.chdir(models.save(name, tmp_path / "decoy", seed=1).parent)
    ours = training.Trainer(path, providers=[migraphx], frozen="*", debug=True)
    theirs = training.Trainer(models.make(name), providers=["cpu"])
    for size in 4, 1:
        feeds = {"x": models.batch(name, size)["x"]}
        assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))


@EACH_MODEL
def test_no_weight_goes_stale_in_training_with_a_frozen_trunk(migraphx, name, tmp_path):
    ours, theirs = pair(models.make(name), migraphx, loss="cross_entropy", frozen="trunk_*")
    feeds, other = models.batch(name), models.weights(name, seed=1)
    claimed, left = placed_on(ours, feeds, "step")
    assert len(claimed) >= 4
    assert {"Conv", "Gelu", "MatMul", "Softmax"}.isdisjoint(left)
    ours.save_checkpoint(tmp_path / "start")
    losses = []
    for change in (
        lambda trainer: None,
        lambda trainer: trainer.set_parameters({"trunk_w": other["trunk_w"]}),
        lambda trainer: trainer.load_checkpoint(tmp_path / "start"),
    ):
        change(ours), change(theirs)
        for _ in range(2):
            assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))
            losses.append(ours.step(feeds))
            assert losses[-1] == pytest.approx(theirs.step(feeds), rel=1e-4)
        assert_close(ours.parameters, theirs.parameters)
    assert losses[0] == losses[4] != losses[2]


def test_statistics_that_a_frozen_trunk_still_tracks_are_not_baked(migraphx):
    options = {"loss": "cross_entropy", "trainable": "head_*", "force_training": True}
    ours, theirs = pair(models.make("conv"), migraphx, **options)
    feeds = models.batch("conv")
    assert "allocator.BatchStatistics" in placed_on(ours, feeds, "step")[0]
    for _ in range(2):
        assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))
        assert ours.step(feeds) == pytest.approx(theirs.step(feeds), rel=1e-4)
    assert_close(ours.buffers, theirs.buffers)


@pytest.mark.parametrize("index", [11, -12, 1 << 32, -(1 << 63)])
def test_a_bad_index_is_refused_by_name_and_changes_nothing(migraphx, index):
    trainer, _ = pair(models.make("transformer"), migraphx, loss="cross_entropy", frozen="trunk_*")
    feeds, before = models.batch("transformer"), trainer.parameters
    assert "Gather" in placed_on(trainer, feeds, "step")[0]
    feeds["x"][1, 2] = index
    shown = index if abs(index) < 1 << 62 else r"-\d+"
    with pytest.raises(ValueError, match=f"'x'.*'embed', index {shown} is out .* -11 to 10"):
        trainer.step(feeds)
    np.testing.assert_equal(trainer.parameters, before)


def test_a_path_through_another_provider_parts_the_groups(migraphx):
    nodes = """
        a = Exp(x)
        axis = Constant<value_int = 1>()
        b = CumSum(a, axis)
        c = Sub(b, a)
        d = CumSum(c, axis)
        e = Sin(x)
        y = Mul(d, e)
    """
    ours, theirs = pair(parse("float[3, 4] x", "float[3, 4] y", nodes), migraphx)
    feeds = {"x": randn(3, 4)}
    assert placed_on(ours, feeds) == (["Exp", "Sin", "Sub", "Mul"], ["CumSum", "CumSum"])
    assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))


def test_a_dozen_results_each_reach_their_place(migraphx):
    nodes = "y0 = Neg(x)" + "".join(f" y{i + 1} = Add(y{i}, x)" for i in range(11))
    outputs = ", ".join(f"float[2] y{i}" for i in range(12))
    ours, theirs = pair(parse("float[2] x", outputs, nodes), migraphx)
    assert_close(ours.evaluate({"x": randn(2)}), theirs.evaluate({"x": randn(2)}))


def test_scalars_masks_and_extreme_scores_agree(migraphx):
    nodes = """
        keep = Cast<to = 9>(mask)
        never = Constant<value = float {-inf}>()
        masked = Where(keep, x, never)
        shares = Softmax(masked)
        undefined = IsNaN(shares)
        zero = Constant<value_float = 0.0>()
        safe = Where(undefined, zero, shares)
        large = Mul(x, scale)
        logs = LogSoftmax(large)
        total = ReduceSum<keepdims = 0>(x)
        nonzero = Cast<to = 9>(x)
        ones = Cast<to = 1>(nonzero)
    """
    outputs = "float[2, 3] safe, float[2, 3] logs, float total, float[2, 3] ones"
    ours, theirs = pair(
        parse("float[2, 3] x, int64[2, 3] mask, float scale", outputs, nodes), migraphx
    )
    feeds = {"x": randn(2, 3), "mask": np.array([[0, 0, 0], [-1, 0, 2]]), "scale": np.float32(1e3)}
    assert placed_on(ours, feeds)[1] == []
    assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))


VIEWS = {
    "transposed": lambda x: x.transpose([2, 0, 1]),
    "offset": lambda x: x[1:],
    "stepped": lambda x: x[1::2, 1:, ::2],
    "reversed": lambda x: x[::-1, :, 3:0:-2].transpose([1, 2, 0]),
    "broadcast": lambda x: x[:, 2:3, -1:].broadcast_to((2, 4, 3, 2)),
    "element": lambda x: x[3, 1, 2],
}


class ViewProvider(training.Provider):
    """A provider that passes views on, as `rocm` does, on whichever device MIGraphX uses."""

    def __init__(self, device):
        self.device = device

    def kernel(self, node, operator):
        return operator.kernel if node.domain == "test" else None


def test_an_input_may_be_any_view(migraphx):
    nodes = "".join(f" {n} = test.{n}(x) minus_{n} = Neg({n})" for n in VIEWS)
    model = parse("float[4, 3, 5] x", ", ".join(f"float[] minus_{n}" for n in VIEWS), nodes)
    model.opset_import.add(domain="test", version=1)
    operators = [
        training.Operator(f"test.{n}", lambda tape, x, view=view: view(x))
        for n, view in VIEWS.items()
    ]
    ours, theirs = pair(model, migraphx, ViewProvider(migraphx.device), operators=operators)
    feeds = {"x": randn(4, 3, 5)}
    assert placed_on(ours, feeds)[0] == ["Neg"] * len(VIEWS)
    assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))


def test_a_planned_module_never_evaluates_with_stale_weights(migraphx):
    eager = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    planned = training.PlannedModule(eager, [migraphx, "cpu"], fallback=False)
    x = torch.from_numpy(randn(3, 4))
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(planned(x), eager(x))
            eager[0].weight.data.neg_().add_(0.1)  # which no version counter shows
    assert {op.provider for op in training.report(planned).explanation.ops} == {migraphx.name}


def test_an_operator_that_replaces_a_built_in_one_is_left_to_its_own_kernel(migraphx):
    model = parse("float[4] x", "float[4] y", "r = Relu(x)  y = Exp(r)")
    negative = training.Operator("Relu", lambda tape, x: tape.map("negative", x))
    trainer = training.Trainer(model, providers=[migraphx, "cpu"], operators=[negative])
    assert_close(trainer.evaluate({"x": randn(4)}), {"y": np.exp(-randn(4))})
    assert placed_on(trainer, {"x": randn(4)}) == (["Exp"], ["Relu"])
