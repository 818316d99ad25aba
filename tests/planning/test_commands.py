import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from problems import endless
from support import cli

from allocator import Device, planning

PROBLEM = "id,lower,upper,size,note\na,0,4,6000000,x\nb,2,6,4000000,y\nc,4,8,6000000,z\n"


@pytest.fixture(autouse=True)
def problem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(PROBLEM)
    return tmp_path / "t.csv"


def test_a_plan_may_replace_its_input_and_be_planned_again(problem):
    assert (
        cli("plan", "t.csv", "-o", "t.csv").stdout
        == "3 buffers in 10,000,000 bytes (9.5 MiB): optimal\n"
    )
    first = problem.read_text()
    assert first.startswith("id,lower,upper,size,offset,fixed,note\n")
    cli("plan", "t.csv", "-o", "t.csv", "--plot", "t.svg")
    assert (problem.read_text(), problem.with_suffix(".svg").read_text().count("<svg")) == (
        first,
        1,
    )
    assert json.loads(cli("check", "t.csv", "--json").stdout) == {
        "valid": True,
        "buffers": 3,
        "size": 10**7,
    }
    assert "ends past 9000000" in cli("check", "t.csv", "--capacity", "9MB", status=1).stdout


def test_a_capacity_that_cannot_be_met_is_a_negative_answer_with_a_plan():
    report = json.loads(
        cli("plan", "t.csv", "--capacity=9MB", "-o", "p.csv", "--json", status=1).stdout
    )
    assert (report["fits"], report["size"], report["overflow"]["instant"]) == (False, 10**7, 2)
    assert "proved to need 10,000,000" in cli("plan", "t.csv", "--capacity=9MB", status=1).stdout
    cli("check", "p.csv")


def test_check_names_the_two_that_collide(problem):
    problem.write_text("id,lower,upper,size,offset\na,0,4,8,0\nb,2,6,8,7\n")
    assert cli("check", "t.csv", status=1).stdout == (
        "Not valid: t.csv: buffers 'b' on line 3 (8 bytes at 7) and 'a' on line 2 (8 bytes at 0) "
        "overlap at time 2\n"
    )


def test_replay_answers_whether_it_fits():
    assert cli("replay", "t.csv", "--limit", "16MiB").stdout.startswith("It fits in 16 MiB")
    report = json.loads(cli("replay", "t.csv", "--limit", "8MiB", "--json", status=1).stdout)
    assert (report["fits"], report["refused"]["id"], report["refused"]["time"]) == (False, "b", 2)


@pytest.mark.parametrize(
    "device",
    [
        "migraphx:1",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("cuda", "cuda_pinned")),
    ],
)
def test_replay_on_a_simulated_gpu(device):
    words = "replay", "t.csv", "--simulate", "--device", device, "--limit"
    assert cli(*words, "16MiB").stdout.startswith("It fits")
    assert f"{Device(device)} cannot allocate" in cli(*words, "8MiB", status=1).stdout


def test_report_writes_its_page(problem):
    assert (
        json.loads(cli("report", "t.csv", "-o", "r.html", "--json").stdout)["planned_bytes"]
        == 10**7
    )
    assert problem.with_name("r.html").read_text().startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("plan missing.csv", "missing.csv: No such file"),
        ("plan t.csv -o nowhere/p.csv", "nowhere/p.csv: No such file"),
        ("plan t.csv -o t.csv --plot t.pdf", ".svg or .png"),
        ("plan t.csv -o t.csv --time-limit=-1", "time limit"),
        ("plan t.csv --capacity big", "not a size"),
        ("check t.csv", "needs the column offset"),
        ("replay t.csv --device tpu", "unknown device"),
        ("report t.csv -o t.csv", "would replace"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(problem, words, cause):
    [line] = cli(*words.split(), status=2).stderr.splitlines()
    assert cause in line
    assert [path.read_text() for path in problem.parent.iterdir()] == [PROBLEM]


def test_a_terminal_shows_progress_and_ctrl_c_keeps_the_best_plan():
    planning.write_csv("t.csv", endless())
    terminal, its_end = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "allocator",
        "plan",
        "t.csv",
        "-o",
        "p.csv",
        "--time-limit=500",
    ]
    with subprocess.Popen(command, stderr=its_end, stdout=subprocess.DEVNULL) as child:
        os.close(its_end)
        while b"above the optimum" not in os.read(terminal, 1000):
            pass
        child.send_signal(signal.SIGINT)
    os.close(terminal)
    assert child.returncode == 130
    planning.check(*planning.read_plan("p.csv"))
