"""Each hazard is reported when it should be, and not otherwise, whatever the schedule."""

import ctypes
import threading

import numpy as np
import pytest
from raw_driver import INVALID_HANDLE, INVALID_VALUE, PAGE, driver_fixture, pageable

from allocator import testing

driver = driver_fixture(["lazy", "eager", 1, 2])


@pytest.fixture
def gpu(driver):
    return driver.gpu


@pytest.mark.parametrize("first", ["reads", "writes"])
@pytest.mark.parametrize("second", ["reads", "writes"])
def test_two_streams_conflict_unless_both_read(driver, gpu, first, second):
    block, one, other = driver.device(), gpu.stream(), gpu.stream()
    gpu.launch(None, one, **{first: [block]})
    gpu.launch(None, other, **{second: [block]})
    assert driver.kinds() == ([] if first == second == "reads" else ["unordered"])


def test_a_hazard_names_both_streams_and_the_allocation(driver, gpu):
    (address, _), one, other = driver.device(), gpu.stream(), gpu.stream()
    gpu.fill((address, 100), 1, one)
    gpu.fill((address + 100, 100), 2, other)
    assert gpu.hazards == []
    gpu.fill((address + 99, 1), 2, other)
    (hazard,) = gpu.hazards
    assert (hazard.kind, hazard.stream, hazard.address) == ("unordered", other.handle, address + 99)
    for word in (one.handle, other.handle, address):
        assert hex(word) in str(hazard)
    gpu.clear_hazards()


def test_a_write_must_follow_every_reader(driver, gpu):
    block, readers, writer = driver.device(), [gpu.stream(), gpu.stream()], gpu.stream()
    for reader in readers:
        gpu.launch(None, reader, reads=[block])
    writer.wait(readers[1])
    gpu.fill(block, 0, writer)
    assert driver.kinds() == ["unordered"]


@pytest.mark.parametrize("how", ["event", "third stream", "stream", "device", "host event", "poll"])
def test_each_way_of_ordering_is_enough(driver, gpu, how):
    block, one, other = driver.device(), gpu.stream(), gpu.stream()
    gpu.fill(block, 7, one)
    event = driver.event(one)
    if how == "event":
        driver.call("StreamWaitEvent", other, event, 0)
    elif how == "third stream":
        between = gpu.stream(1)
        between.wait(one)
        other.wait(between)
    elif how == "stream":
        driver.call("StreamSynchronize", one)
    elif how == "device":
        driver.call("Synchronize")
    elif how == "host event":
        driver.call("EventSynchronize", event)
    else:
        assert any(driver.status("EventQuery", event) == 0 for _ in range(10))
    gpu.expect(block, 7, other)
    other.synchronize()


def test_an_event_covers_only_what_came_before_its_record(driver, gpu):
    block, one, other = driver.device(), gpu.stream(), gpu.stream()
    event = driver.event(one)
    driver.call("StreamWaitEvent", other, event, 0)
    gpu.fill(block, 1, one)
    driver.call("EventRecord", event, one)
    gpu.fill(block, 2, other)
    assert driver.kinds() == ["unordered"]


@pytest.mark.parametrize("blocking", [True, False])
def test_the_legacy_stream_takes_turns_with_blocking_streams_alone(driver, gpu, blocking):
    block, stream = driver.device(), gpu.stream(blocking=blocking)
    for turn in (stream, None, stream, 1):
        gpu.fill(block, 1, turn)
    assert driver.kinds() == ([] if blocking else ["unordered"] * 3)


def test_each_thread_has_a_per_thread_stream_of_its_own(driver, gpu):
    block = driver.device()
    gpu.fill(block, 1, 2)
    gpu.fill(block, 1, 2)
    assert gpu.hazards == []
    thread = threading.Thread(target=gpu.fill, args=(block, 2, 2))
    thread.start()
    thread.join()
    assert driver.kinds() == ["unordered"]


def test_a_reused_stream_handle_is_another_stream(driver, gpu):
    block, old = driver.device(), gpu.stream()
    old_id = driver.ask("StreamGetId", old)
    gpu.fill(block, 1, old)
    old.destroy()
    assert driver.status("StreamQuery", old) == INVALID_HANDLE
    assert driver.kinds() == ["dead stream"]
    new = gpu.stream()
    assert new.handle == old.handle
    assert driver.ask("StreamGetId", new) != old_id
    gpu.fill(block, 2, new)
    assert driver.kinds() == ["unordered"]


def test_a_destroyed_event_is_refused(driver):
    event = driver.event()
    driver.call("EventDestroy", event)
    assert driver.status("EventQuery", event) == INVALID_HANDLE
    assert driver.kinds() == ["dead event"]


def test_the_host_must_wait_for_a_download(driver, gpu):
    block, host, stream = driver.device(), driver.pinned(), gpu.stream()
    gpu.fill(block, 7, stream)
    driver.copy(host, block, stream)
    gpu.host_read(host)
    gpu.host_write(host, b"\7")
    assert driver.kinds() == ["unfinished copy"] * 2
    stream.synchronize()
    assert gpu.host_read(host) == b"\7" * 256


def test_the_host_may_read_but_not_change_the_source_of_an_upload(driver, gpu):
    block, host, stream = driver.device(), driver.pinned(), gpu.stream()
    driver.copy(block, host, stream)
    gpu.host_read(host)
    assert gpu.hazards == []
    gpu.host_write(host, b"\1")
    stream.synchronize()
    assert driver.kinds() == ["pinned source changed"]
    gpu.host_write(host, b"\2")


def test_a_source_changed_behind_the_simulators_back_is_noticed(driver, gpu):
    block, host, stream = driver.device(), driver.pinned(), gpu.stream()
    stream.stall()
    driver.copy(block, host, stream)
    ctypes.memset(host[0] + 255, 9, 1)
    stream.synchronize()
    assert driver.kinds() == ["pinned source changed"]
    assert gpu.peek(block)[-1] == 9


def test_a_staging_buffer_may_be_refilled_in_stream_order(driver, gpu):
    source, staging, target, stream = (
        driver.device(),
        driver.pinned(),
        driver.device(),
        gpu.stream(),
    )
    for byte in (1, 2, 3):
        gpu.fill(source, byte, stream)
        driver.copy(staging, source, stream)
        driver.copy(target, staging, stream)
        gpu.expect(target, byte, stream)
    stream.synchronize()


def test_a_pageable_source_is_captured_at_the_call(driver, gpu):
    block, array, stream = driver.device(), np.full(256, 7, np.uint8), gpu.stream()
    driver.copy(block, pageable(array), stream)
    gpu.host_write(pageable(array), bytes(256))
    gpu.expect(block, 7, stream)
    stream.synchronize()


def test_only_hip_waits_for_a_download_to_pageable_memory(driver, gpu):
    block, array, stream = driver.device(), np.zeros(256, np.uint8), gpu.stream()
    driver.copy(pageable(array), block, stream)
    gpu.host_read(pageable(array))
    assert driver.kinds() == (["unfinished copy"] if driver.is_cuda else [])
    stream.synchronize()


@pytest.mark.parametrize("kind", ["pageable", "pinned"])
def test_a_plain_upload_has_landed_only_if_its_source_is_pinned(driver, gpu, kind):
    block, array = driver.device(), np.zeros(256, np.uint8)
    source = driver.pinned() if kind == "pinned" else pageable(array)
    driver.call("MemcpyHtoD", block[0], *source)
    gpu.launch(None, gpu.stream(), reads=[block])
    assert driver.kinds() == ([] if kind == "pinned" else ["unordered"])


@pytest.mark.parametrize(("make", "free"), [("device", "MemFree"), ("pinned", "MemFreeHost")])
def test_freeing_waits_for_queued_work_on_hip_alone(driver, gpu, make, free):
    block = getattr(driver, make)()
    gpu.fill(block, 1, gpu.stream())
    driver.call(free, block[0])
    assert driver.kinds() == (["use after free"] if driver.is_cuda else [])
    with pytest.raises(testing.SimulatorError, match="freed"):
        gpu.fill(block, 1)
    assert driver.status(free, block[0]) == INVALID_VALUE
    assert driver.kinds() == ["use after free"] * 2


@pytest.mark.parametrize("wait", [True, False])
def test_unmapping_needs_the_work_to_be_over(driver, gpu, wait):
    address = driver.reserve(PAGE)
    driver.map(address, driver.create())
    gpu.fill((address, 8), 1)
    if wait:
        gpu.synchronize()
    driver.call("MemUnmap", address, PAGE)
    assert driver.kinds() == ([] if wait else ["use after free"])


def test_two_mappings_of_one_page_conflict(driver, gpu):
    address, handle = driver.reserve(2 * PAGE), driver.create()
    for view in (address, address + PAGE):
        driver.map(view, handle)
        gpu.fill((view, 8), 1, gpu.stream())
    assert driver.kinds() == ["unordered"]


def test_a_kernel_stays_on_its_device_and_a_copy_need_not(driver, gpu):
    near = driver.device()
    gpu.current_device = 1
    far, stream = driver.device(), gpu.stream(1)
    driver.copy(far, near, stream)
    with pytest.raises(testing.SimulatorError, match="not given access"):
        gpu.fill(near, 1, stream)
    assert driver.status("EventRecord", driver.event(), gpu.stream(0)) == INVALID_HANDLE
    assert driver.kinds() == ["wrong device"] * 2


def test_a_mapping_serves_only_those_granted_access(driver, gpu):
    page = driver.reserve(PAGE), PAGE
    driver.call("MemMap", *page, 0, driver.create(), 0)
    with pytest.raises(testing.SimulatorError):
        gpu.expect(page, 0)
    driver.grant(*page, device=1, flags=1)
    gpu.expect(page, 0, device=1)
    with pytest.raises(testing.SimulatorError):
        gpu.fill(page, 0, device=1)
    assert driver.kinds() == ["bad address", "wrong device"]


def test_addresses_out_of_reach_are_refused(driver, gpu):
    block, array = driver.device(), np.zeros(8, np.uint8)
    for mistake in (
        lambda: gpu.fill((block[0] + 1, 256), 0),
        lambda: gpu.fill(pageable(array), 0),
        lambda: gpu.host_read(block),
    ):
        with pytest.raises(testing.SimulatorError):
            mistake()
        assert driver.kinds() == ["bad address"]


def test_expect_reports_the_first_wrong_byte(driver, gpu):
    block = driver.device()
    gpu.fill(block, 1)
    gpu.fill((block[0] + 200, 9), 2)
    gpu.expect(block, 1)
    gpu.synchronize()
    assert gpu.hazards[0].address == block[0] + 200
    assert driver.kinds() == ["wrong bytes"]
