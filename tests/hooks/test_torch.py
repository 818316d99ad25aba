import io
from pathlib import Path

import pytest
import torch
from markers import full
from support import ROOT, TESTS, MiB, drawn_by, in_fresh_process, run

import allocator


def test_our_declared_layout_is_that_of_the_installed_headers(tmp_path):
    home = Path(torch.__file__).parent
    includes = f"-I{ROOT / 'src'}", f"-isystem{home / 'include'}"
    linking = f"-L{home / 'lib'}", "-lc10", f"-Wl,-rpath,{home / 'lib'}"
    program = tmp_path / "layout"
    dialect = "-std=c++20", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    run("g++", *dialect, *includes, TESTS / "hooks/c10_layout.cpp", *linking, "-o", program)
    run(program)


def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(7200, 4)
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(16, 3, 32, 32)).square().mean().backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters())


def test_training_gives_the_same_bits_and_raises_no_alarm():
    arena = allocator.Arena(debug=True)
    with allocator.using(arena):
        ours = train()
    assert torch.equal(ours, train())
    assert drawn_by("torch", arena) > MiB
    arena.check()


def test_the_profiler_sees_memory(installed):
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(MiB, dtype=torch.uint8)
    changes = [event.self_cpu_memory_usage for event in profile.events()]
    assert (max(changes), min(changes)) == (MiB, -MiB)


@pytest.mark.parametrize("method", ["fork", full("spawn")])
def test_data_loader_workers(installed, method):
    data = torch.arange(64_000.0).reshape(64, 1000)
    loader = torch.utils.data.DataLoader(
        data, batch_size=8, num_workers=2, multiprocessing_context=method
    )
    assert torch.equal(torch.cat(list(loader)), data)


def test_shared_memory_leaves_the_arena(arena):
    with allocator.using(arena):
        tensor = torch.full((1000,), 3.0)
        assert arena.stats().live_bytes == 4000
        tensor.share_memory_()
    assert (tensor.is_shared(), tensor.sum(), arena.stats().live_bytes) == (True, 3000, 0)


def test_save_load_resize_and_clone(installed):
    tensor, file = torch.arange(100_000), io.BytesIO()
    torch.save({"tensor": tensor, "empty": torch.empty(0, 3)}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["empty"].shape == (0, 3)
    assert torch.equal(loaded["tensor"], tensor)
    assert torch.equal(tensor.clone().resize_(900_000)[:100_000], tensor)
    lazy = torch._lazy_clone(tensor)
    assert torch.equal(lazy.add_(1), tensor + 1)


@in_fresh_process
def test_mkldnn_tensors_cross_install_and_uninstall():
    import torch

    import allocator

    dense = torch.randn(64, 64)
    older = dense.to_mkldnn()
    allocator.install()
    newer = dense.to_mkldnn()
    assert torch.equal((older + newer).to_dense(), 2 * dense)
    del older
    allocator.uninstall()
    assert torch.equal(newer.to_dense(), dense)
    del newer
    stats = allocator.default_arena().stats()
    assert (stats.allocations > 0, stats.live_bytes, stats.faults) == (True, 0, 0)
