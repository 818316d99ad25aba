import sys

import pytest
from support import ROOT, run


@pytest.mark.full
def test_a_wheel_built_from_the_sdist_works_in_a_clean_environment(tmp_path):
    build_sdist = "import sys, setuptools.build_meta as meta; meta.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", build_sdist, tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    run(programs / "pip", "install", *tmp_path.glob("*.tar.gz"))

    code = "import allocator, numpy; numpy.ones(1 << 20); print(allocator.get_cmake_dir())"
    result = run(programs / "allocator", "run", "--stats", "-c", code, cwd=tmp_path)
    assert "peak live 8 MiB" in result.stderr
    assert result.stdout.startswith(str(tmp_path))
    found = f"-Dallocator_DIR={result.stdout.strip()}"
    run("cmake", "-S", ROOT / "examples/c_program", "-B", tmp_path / "c", found)
    run("cmake", "--build", tmp_path / "c")
    assert run(tmp_path / "c/primes").stdout.startswith("664579 primes")

    digits = ROOT / "examples/train_digits.py"
    refusal = run(programs / "python", "-c", "import allocator.training", cwd=tmp_path, status=1)
    assert "install the 'train' extra" in refusal.stderr
    extras = "device-allocator[train,onednn]", "onnxruntime", "scikit-learn"
    run(programs / "pip", "install", *extras)
    run(programs / "python", digits, cwd=tmp_path)
    code = "from allocator.training._providers import resolve; resolve('dnnl')"
    run(programs / "python", "-c", code, cwd=tmp_path)
