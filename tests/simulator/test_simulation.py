"""Schedules, kernels, counters and failures: what a test can ask of a simulation."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import pytest
import raw_driver as raw
from raw_driver import NOT_READY, Driver
from support import MiB, python, rss, run

from allocator import testing

driver = raw.driver_fixture(["lazy", "eager", 1])


def order_of_work(schedule):
    order = []
    with testing.simulate(schedule=schedule) as gpu:
        streams = [gpu.stream() for _ in range(3)]
        for i in range(30):
            gpu.launch(lambda i=i: order.append(i), streams[i % 3])
        gpu.synchronize()
    for first in range(3):
        assert [i for i in order if i % 3 == first] == list(range(first, 30, 3))
    return order


def test_a_seed_gives_its_own_order_every_time():
    assert order_of_work("eager") == list(range(30))
    assert order_of_work("lazy")[0] == 2
    assert order_of_work(1) == order_of_work(1) != order_of_work(2)


def test_a_lazy_gpu_runs_only_what_is_waited_for():
    ran = []
    with testing.simulate() as gpu:
        needed, waiting, idle = gpu.stream(), gpu.stream(), gpu.stream()
        gpu.launch(lambda: ran.append("needed"), needed)
        waiting.wait(needed)
        gpu.launch(lambda: ran.append("later"), needed)
        gpu.launch(lambda: ran.append("idle"), idle)
        assert Driver(gpu).status("StreamQuery", waiting) == NOT_READY
        assert ran == []
        waiting.synchronize()
    assert ran == ["needed"]


def test_an_event_on_an_idle_stream_is_complete(driver):
    driver.call("EventQuery", driver.event())
    driver.call("EventQuery", driver.event(driver.gpu.stream()))


def test_polling_ends_even_with_a_new_event_each_time(driver):
    stream = driver.gpu.stream()
    driver.gpu.launch(None, stream)
    assert any(driver.status("EventQuery", driver.event(stream)) == 0 for _ in range(10))


def test_a_stalled_stream_holds_up_its_work_and_those_who_wait_for_it(driver):
    gpu, ran = driver.gpu, []
    stalled, waiting = gpu.stream(), gpu.stream()
    stalled.stall()
    waiting.wait(stalled)
    gpu.launch(lambda: ran.append(1), waiting)
    assert {driver.status("StreamQuery", s) for s in (stalled, waiting) * 50} == {NOT_READY}
    assert ran == []
    stalled.release()
    assert any(driver.status("StreamQuery", waiting) == 0 for _ in range(10))
    assert ran == [1]


def test_a_blocking_wait_overrides_a_stall(driver):
    stream, ran = driver.gpu.stream(), []
    stream.stall()
    driver.gpu.launch(lambda: ran.append(1), stream)
    stream.destroy()
    driver.call("Synchronize")
    assert ran == [1]


def test_a_kernel_sees_its_reads_then_its_writes_and_keeps_no_buffer(driver):
    class Buffer:
        def __init__(self):
            self.ptr, self.nbytes = driver.device(4)

    def add_one(source, target):
        assert not source.flags.writeable
        assert not gc.isenabled()
        target[:] = source + 1

    gpu, source, target = driver.gpu, Buffer(), Buffer()
    gpu.fill(source, 4)
    gpu.launch(add_one, reads=[source], writes=[target])
    source = weakref.ref(source)
    assert source() is None
    gpu.synchronize()
    assert gpu.peek(target) == b"\5" * 4
    assert gc.isenabled()


def test_a_kernels_exception_is_raised_by_the_next_wait(driver):
    driver.gpu.launch(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        driver.gpu.synchronize()
    driver.gpu.launch(driver.gpu.synchronize)
    with pytest.raises(testing.SimulatorError, match="cannot wait"):
        driver.gpu.synchronize()


def test_only_driver_calls_are_counted_or_failed(driver):
    gpu, block = driver.gpu, driver.device()
    gpu.fail_call(2)
    gpu.fill(block, 0, gpu.stream())
    gpu.synchronize()
    driver.pinned(100)
    assert gpu.failed_call is None
    assert driver.status("MemFree", block[0]) == raw.UNKNOWN
    assert (gpu.failed_call, gpu.used_bytes()) == (driver.name("MemFree"), 256)
    driver.call("MemFree", block[0])
    names = "MemAlloc", "MemHostAlloc", "MemFree"
    assert gpu.calls == dict(zip(map(driver.name, names), (1, 1, 2), strict=True))
    gpu.fail_call(1)
    gpu.fail_call(None)
    driver.device()


def test_memory_can_be_refused(driver):
    gpu, word, (host, _) = driver.gpu, c_size_t(), driver.pinned(100)
    gpu.refuse_memory = True
    assert driver.status("MemAlloc", byref(word), 1) == raw.OUT_OF_MEMORY
    assert driver.status("MemHostAlloc", byref(word), 1, 0) == raw.OUT_OF_MEMORY
    driver.call("MemFreeHost", host)
    gpu.refuse_memory = False
    driver.pinned(30)
    assert (gpu.pinned_bytes, gpu.peak_pinned_bytes) == (30, 100)


def test_threads_may_run_each_others_kernels(driver):
    gpu, shared = driver.gpu, driver.gpu.stream()
    counter = driver.device(1)

    def work(byte):
        gpu.current_device = 0
        for _ in range(50):
            block, own = driver.device(), gpu.stream()
            gpu.launch(lambda view: view.fill(byte), own, writes=[block])
            shared.wait(own)
            gpu.expect(block, byte, shared)
            gpu.launch(lambda view: view.fill(view[0] + 1), shared, writes=[counter])
            shared.synchronize()
            own.destroy()
            driver.call("MemFree", block[0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert gpu.peek(counter) == bytes([200])


@pytest.mark.parametrize("count", [30_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_memory_stays_flat_in_a_program_that_never_waits(count):
    with testing.simulate("rocm") as gpu:
        address, size = Driver(gpu).device(1 << 16)
        streams, before = [gpu.stream(), gpu.stream()], rss()
        for i in range(count):
            streams[i % 2].wait(streams[1 - i % 2])
            gpu.fill((address + i * 7919 % (size - 64), 64), 1, streams[i % 2])
        assert rss() - before < 4 * MiB
        assert gpu.hazards == []


@pytest.mark.parametrize(
    "settings", [{"vendor": "hip"}, {"devices": 0}, {"memory": "50%"}, {"schedule": "late"}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=r"vendor|devices|percentage|schedule"):
        testing.simulate(**settings).__enter__()


def test_a_vendor_has_one_simulation_at_a_time():
    with testing.simulate() as first:
        with pytest.raises(testing.SimulatorError, match="open already"):
            testing.simulate().__enter__()
        stream = first.stream()
    with testing.simulate(), pytest.raises(testing.SimulatorError, match="has ended"):
        stream.synchronize()
    assert first.hazards == []


def test_the_package_needs_no_pytest_and_loads_the_simulator_only_on_request():
    python("""
        import pathlib, sys, allocator.testing
        assert "pytest" not in sys.modules
        assert "simulator" not in pathlib.Path("/proc/self/maps").read_text()
    """)


def test_the_fixture_fails_a_test_that_leaves_hazards(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('simulated_gpu', ['rocm', {'devices': 2}], indirect=True)\n"
        "def test(simulated_gpu):\n"
        "    if simulated_gpu.vendor == 'rocm':\n"
        "        pytest.raises(RuntimeError, simulated_gpu.launch, stream=4096)\n"
    )
    output = run(sys.executable, "-m", "pytest", cwd=tmp_path, status=1).stdout
    assert "dead stream: launch is given stream 0x1000" in output
    assert "2 passed, 1 error" in output
