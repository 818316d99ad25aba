"""Running `allocator train` in this process, in a folder with m.onnx and d.npz."""

import json
import warnings

import numpy as np
import pytest
from train_files import X, Y, files, write_model

from allocator.cli import main


@pytest.fixture
def train_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    write_model()
    np.savez("d.npz", x=X, y=Y)


@pytest.fixture
def train(train_folder, capsys):
    def call(options="", status=0):
        words = ["train", "m.onnx", "d.npz", "--epochs", "3", *options.split()]
        found, printed = main(words), capsys.readouterr()
        assert found == status, printed.err
        return json.loads(printed.out) if "--json" in options else printed.out + printed.err

    return call


@pytest.fixture
def refusal(train):
    def call(options=""):
        before, last = files(), train(options, status=2).splitlines()[-1]
        assert last.startswith("allocator train: ")
        assert files() == before
        return last

    return call
