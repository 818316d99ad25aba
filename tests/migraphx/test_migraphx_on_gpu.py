"""How the provider uses a GPU and the library, seen from the stand-in."""

import gc
import tempfile

import migraphx_models as models
import migraphx_stand_in
import pytest
from migraphx_models import assert_close, placed_on
from support import TESTS

import allocator
from allocator import testing, training

FEEDS = models.batch("mlp")


def trainer_on(*providers, frozen="trunk_*", debug=True):
    options = {"loss": "cross_entropy", "frozen": frozen, "debug": debug}
    return training.Trainer(models.make("mlp"), providers=[*providers, "cpu"], **options)


@pytest.mark.parametrize("schedule", ["lazy", "eager", 1, 2])
@pytest.mark.parametrize("output_parameters", ["exact", "larger", "missing"])
def test_results_arrive_wherever_the_library_puts_them(start_stand_in, schedule, output_parameters):
    start_stand_in(schedule=schedule).output_parameters = output_parameters
    ours, theirs = trainer_on("migraphx:1"), trainer_on()
    for seed in range(3):
        feeds = models.batch("mlp", seed=seed)
        assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))
        assert ours.step(feeds) == pytest.approx(theirs.step(feeds), rel=1e-4)


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.parametrize("schedule", ["lazy", 3])
def test_beside_rocm_the_results_stay_on_the_gpu(start_stand_in, name, schedule, monkeypatch):
    monkeypatch.syspath_prepend(TESTS / "training")
    import strict_cupy

    feeds, other = models.batch(name), {"trunk_w": models.weights(name, seed=1)["trunk_w"]}
    options = {"optimizer": training.SGD(0.1), "loss": "cross_entropy", "frozen": "trunk_*"}
    with strict_cupy.installed(start_stand_in(schedule=schedule).gpu, "rocm"):
        ours, theirs = (
            training.Trainer(
                models.make(name), providers=providers, debug=True, force_training=False, **options
            )
            for providers in (["migraphx:1", "rocm:1", "cpu"], ["cpu"])
        )
        explanation = ours.explain(feeds)
        assert {op.provider for op in explanation.ops} == {"migraphx:1", "rocm:1"}
        downloads = [c for c in explanation.copies if c.destination.kind == "rocm_pinned"]
        assert {copy.name for copy in downloads} == {"results"}
        for _ in range(2):
            assert ours.step(feeds) == pytest.approx(theirs.step(feeds), rel=1e-4)
            assert_close(ours.evaluate(feeds), theirs.evaluate(feeds))
            ours.set_parameters(other), theirs.set_parameters(other)


def test_it_runs_on_its_own_device_and_leaves_the_current_one(stand_in):
    trainer_on("MIGraphXExecutionProvider:1").step(FEEDS)
    assert [program.device for program in stand_in.programs] == [1]
    assert (stand_in.gpu.current_device, stand_in.gpu.used_bytes(0)) == (0, 0)


def test_explain_compiles_and_allocates_nothing(stand_in):
    explanation = trainer_on("migraphx").explain(FEEDS)
    assert allocator.Device("rocm:0") in explanation.plans
    assert set(stand_in.calls) <= {"target_create", "target_destroy"}
    assert stand_in.gpu.used_bytes(0) == 0


def test_a_step_is_one_run_with_no_compile_and_no_copy_of_a_frozen_weight(stand_in):
    trainer = trainer_on("migraphx", debug=False)
    trainer.step(FEEDS)
    library, driver = stand_in.calls.copy(), stand_in.gpu.calls.copy()
    trainer.step(models.batch("mlp", seed=1))
    library, driver = stand_in.calls - library, stand_in.gpu.calls - driver
    assert (library["program_run_async"], library["program_compile"]) == (1, 0)
    assert sum(count for name, count in driver.items() if "Memcpy" in name) == 2
    assert driver["hipStreamSynchronize"] == 1


def test_frozen_weights_are_literals_and_trained_ones_inputs(stand_in):
    trainer_on("migraphx").evaluate(FEEDS)
    (program,) = stand_in.programs
    assert [list(tensor.dims) for tensor in program.external] == [[10, 6], [10], [10, 8]]
    assert [x.shape for x in program.inputs.values()] == [[4, 6], [8, 3], [3]]


def test_nothing_that_a_trained_weight_leads_to_is_claimed(stand_in):
    trainer = trainer_on("migraphx", frozen=["trunk_v", "head_*"])
    assert placed_on(trainer, FEEDS, "step")[0] == []
    assert placed_on(trainer, FEEDS)[0][:5] == ["Gemm", "Gelu", "Gemm", "Tanh", "Gemm"]


def test_a_view_goes_with_the_nodes_that_read_it(stand_in):
    nodes = """
        flipped = Transpose(w)
        turned = Transpose(x)
        axis = Constant<value_int = 0>()
        sums = CumSum(turned, axis)
        y = Mul(sums, flipped)
    """
    weights = {"w": models.weights("mlp")["trunk_w"][:4]}
    model = models.parse("float[4, 6] x", "float[6, 4] y", nodes, weights)
    trainer = training.Trainer(model, providers=["migraphx", "cpu"], frozen="w")
    assert placed_on(trainer, {"x": FEEDS["x"]}) == (["Transpose", "Mul"], ["Transpose", "CumSum"])
    trainer.evaluate({"x": FEEDS["x"]})
    assert [len(program.external) for program in stand_in.programs] == [1]


@pytest.mark.parametrize("data_path", [True, False])
def test_the_data_path_is_passed_where_it_can_be_and_no_file_is_left(
    start_stand_in, data_path, tmp_path, monkeypatch
):
    stand_in = start_stand_in(data_path=data_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trainer_on("migraphx").evaluate(FEEDS)
    assert stand_in.calls["onnx_options_set_external_data_path"] == data_path
    assert stand_in.programs[0].folder.parent == tmp_path
    assert list(tmp_path.iterdir()) == []


def test_every_object_of_the_library_is_destroyed(stand_in):
    trainer = trainer_on("migraphx")
    trainer.step(FEEDS)
    assert stand_in.owned
    del trainer
    gc.collect()
    assert stand_in.owned == set()


@pytest.mark.parametrize("function", ["parse_onnx_buffer", "program_compile"])
def test_a_failed_compile_gives_the_reason_and_may_be_tried_again(stand_in, function):
    trainer, stand_in.failures = trainer_on("migraphx:1"), {function: "no kernel fits"}
    expected = f"could not compile the 4 node.* on rocm:1: migraphx_{function}.*: no kernel fits"
    with pytest.raises(allocator.DeviceError, match=expected):
        trainer.step(FEEDS)
    assert (trainer.steps, stand_in.gpu.current_device) == (0, 0)
    stand_in.failures.clear()
    assert trainer.step(FEEDS) == pytest.approx(trainer_on().step(FEEDS), rel=1e-4)


def test_a_failed_run_is_an_error(stand_in):
    stand_in.failures["program_run_async"] = "the launch failed"
    with pytest.raises(allocator.DeviceError, match=r"could not run .*'unknown error'"):
        trainer_on("migraphx").step(FEEDS)


def test_a_target_that_does_not_load_is_unavailable(stand_in):
    stand_in.failures["target_create"] = "libmigraphx_gpu.so: cannot open shared object file"
    with pytest.raises(
        training.ProviderUnavailableError, match=r"libmigraphx_gpu\.so: cannot open"
    ):
        trainer_on("migraphx")


def test_a_device_that_is_not_there_is_unavailable(stand_in):
    with pytest.raises(training.ProviderUnavailableError, match="'migraphx:2' is unavailable"):
        trainer_on("migraphx:2")


def test_a_missing_or_ancient_library_is_unavailable(tmp_path, monkeypatch):
    ancient = migraphx_stand_in.build(tmp_path / "ancient.so", without=["program_run_async"])
    reasons = {
        tmp_path / "none.so": "No such file",
        ancient: "no migraphx_program_run_async.*ROCm 6",
    }
    with testing.simulate("rocm"):
        for path, reason in reasons.items():
            monkeypatch.setenv("ALLOCATOR_MIGRAPHX_LIBRARY", str(path))
            with pytest.raises(training.ProviderUnavailableError, match=reason):
                trainer_on("migraphx")
