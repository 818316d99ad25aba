"""Stopping and resuming `allocator train`, and training that diverges."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import eventually
from train_files import ROWS, X, Y, files

from allocator import training


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process a signal just before a method of the trainer runs at that step."""

    def arrange(step, number, method="step"):
        real, pending = getattr(training.Trainer, method), [number]

        def signalled(self, feeds):
            if self.steps == step and pending:
                signal.raise_signal(pending.pop())
            return real(self, feeds)

        monkeypatch.setattr(training.Trainer, method, signalled)

    return arrange


@pytest.mark.parametrize(
    ("step", "number", "method"),
    [(8, signal.SIGINT, "step"), (4, signal.SIGTERM, "step"), (10, signal.SIGINT, "evaluate")],
)
def test_a_stopped_run_resumes_bit_for_bit(train, signal_at, step, number, method):
    options = "--batch-size 8 --accumulate 2 --validate 0.2 --json"
    whole = train(f"{options} -o whole.onnx")
    signal_at(step, number, method)
    stopped = train(options, status=128 + number)
    assert (stopped["outcome"], stopped["steps"]) == ("stopped", step + (method == "step"))
    assert "m.trained.onnx" not in files()
    assert train(f"{options} --resume")["epochs"] == whole["epochs"]
    assert files()["m.trained.onnx"] == files()["whole.onnx"]
    assert stopped["checkpoint"] not in files()


def test_a_finished_run_goes_on_for_more_epochs(train, refusal):
    train("--lr 0.05 -o whole.onnx")
    with pytest.warns(UserWarning, match="there is no c, so training starts anew"):
        train("--lr 0.05 --checkpoint c --resume --epochs 1")
    assert "add --resume" in refusal("--checkpoint c")
    assert "after step 2" in train("--checkpoint c --resume")
    assert files()["m.trained.onnx"] == files()["whole.onnx"]
    assert "already past --epochs 2" in refusal("--checkpoint c --resume --epochs 2")
    train("--checkpoint c --resume --epochs 4 --lr 0")
    assert files()["m.trained.onnx"] == files()["whole.onnx"]


def test_resuming_refuses_another_run(train, refusal):
    train("--checkpoint c")
    resume = "--checkpoint c --resume"
    assert "c was made with --batch-size 32, not 16" in refusal(f"{resume} --batch-size 16")
    assert "--seed 0, not 1" in refusal(f"{resume} --seed 1")
    assert "--validate None, not 0.2" in refusal(f"{resume} --validate 20%")
    assert "AdamW, not SGD" in refusal(f"{resume} --optimizer sgd")
    np.savez("d.npz", x=X, y=Y[::-1])
    assert "c was made with other data" in refusal(resume)
    training.Trainer("m.onnx", loss="mse").save_checkpoint("c")
    assert "not written by `allocator train`" in refusal(resume)


def test_the_record_of_a_later_release_asks_for_an_upgrade(train, refusal):
    train("--checkpoint c")
    trainer = training.Trainer("m.onnx", loss="cross_entropy")
    trainer.save_checkpoint("c", trainer.load_checkpoint("c") | {"version": 2, "new": 0})
    assert "has version 2, and this release reads version 1" in refusal("--checkpoint c --resume")


@pytest.mark.full
def test_a_killed_process_resumes_from_its_last_checkpoint(train):
    options = "--batch-size 4 --checkpoint c --checkpoint-every 5"
    words = f"-m allocator train m.onnx d.npz --epochs 100000 {options}".split()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(Path("c").exists, seconds=120)
        finally:
            process.kill()
    epochs = len(training.Trainer("m.onnx", loss="mse").load_checkpoint("c")["epochs"]) + 2
    train(f"{options} --resume --epochs {epochs}")
    train(f"--batch-size 4 --epochs {epochs} -o whole.onnx")
    assert files()["m.trained.onnx"] == files()["whole.onnx"]


def test_a_loss_that_is_not_finite_saves_over_nothing(train):
    train("--checkpoint c --optimizer sgd")
    before = files()
    for steps in "--epochs 4", "--epochs 9":
        printed = train(f"--checkpoint c --resume --optimizer sgd --lr 1e30 {steps}", status=1)
        assert "try a lower --lr" in printed
        assert files() == before
    np.savez("d.npz", x=np.where(np.arange(ROWS)[:, None] == 17, np.nan, X), y=Y)
    assert "row 17 of d.npz holds nan for 'features'" in train(status=1)


def test_weights_that_the_last_step_ruins_are_not_saved(train):
    np.savez("d.npz", x=X * 1e4, y=Y)
    printed = train("--optimizer sgd --lr 1e38 --epochs 1 --batch-size 50", status=1)
    assert "is not finite after step 1" in printed
    assert "m.trained.onnx" not in files()
