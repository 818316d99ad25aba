import gc
import queue

import numpy as np
import onnxruntime as ort
import pytest
from support import MiB, drawn_by, onnx_sum_model

import allocator

FEEDS = {"shape": np.array([MiB])}


def bytes_drawn_by_a_run(session, run_options=None):
    before = drawn_by("onnxruntime")
    assert session.run(None, FEEDS, run_options) == [MiB]
    return drawn_by("onnxruntime") - before


@pytest.mark.parametrize(
    "make",
    [
        lambda model: ort.InferenceSession(model),
        lambda model: ort.InferenceSession(model, None, ["CPUExecutionProvider"]),
        lambda model: ort.InferenceSession(model, ort.SessionOptions()),
        lambda model: ort.InferenceSession(path_or_bytes=model, sess_options=ort.SessionOptions()),
        lambda model: type("Subclass", (ort.InferenceSession,), {})(model),
    ],
)
def test_sessions_draw_on_the_arena_however_they_are_made(installed, make):
    session = make(onnx_sum_model())
    assert bytes_drawn_by_a_run(session) >= 8 * MiB
    session.set_providers(["CPUExecutionProvider"])
    assert bytes_drawn_by_a_run(session) >= 8 * MiB


def test_one_set_of_options_serves_two_sessions_quietly(installed, capfd):
    options = ort.SessionOptions()
    for _ in range(2):
        assert bytes_drawn_by_a_run(ort.InferenceSession(onnx_sum_model(), options)) >= 8 * MiB
    assert capfd.readouterr().err == ""


def test_a_session_may_opt_out(installed):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "0")
    assert bytes_drawn_by_a_run(ort.InferenceSession(onnx_sum_model(), options)) == 0


def test_a_run_that_asks_to_shrink_the_arena_still_works(installed):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert bytes_drawn_by_a_run(ort.InferenceSession(onnx_sum_model()), options) >= 8 * MiB


def run_asynchronously(session, options):
    ended = queue.Queue()
    session.run_async(None, FEEDS, lambda sums, _, error: ended.put(error or sums), None, options)
    return ended.get(timeout=60)


def run_bound(session, options):
    binding = session.io_binding()
    binding.bind_cpu_input("shape", FEEDS["shape"])
    binding.bind_output("sum")
    session.run_with_iobinding(binding, run_options=options)
    return binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(
    "run",
    [lambda session, options: session.run(None, FEEDS, options), run_bound, run_asynchronously],
)
def test_so_does_one_whose_options_are_older_than_the_hook(installed, run):
    allocator.uninstall()
    options, threads = ort.RunOptions(), ort.SessionOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    threads.intra_op_num_threads = 2
    allocator.install()
    before = drawn_by("onnxruntime")
    assert run(ort.InferenceSession(onnx_sum_model(), threads), options) == [MiB]
    assert drawn_by("onnxruntime") >= before + 8 * MiB


def test_a_run_that_asks_to_shrink_a_missing_arena_still_fails(installed):
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0;gpu:7")
    with pytest.raises(Exception, match="gpu:7"):
        ort.InferenceSession(onnx_sum_model()).run(None, FEEDS, options)


def test_a_session_returns_everything_when_it_ends(arena):
    with allocator.using(arena, "onnxruntime"):
        session = ort.InferenceSession(onnx_sum_model())
        binding = session.io_binding()
        binding.bind_cpu_input("shape", FEEDS["shape"])
        binding.bind_output("sum")
        session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == [MiB]
    assert arena.stats().live_bytes > 0
    del session, binding
    gc.collect()
    assert arena.stats().live_bytes == 0
