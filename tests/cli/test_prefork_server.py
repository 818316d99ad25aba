import http.client
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import eventually, proc_bytes

WORKERS = 4


def ask(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request("GET", "/")
    return tuple(connection.getresponse().read().decode().split())


def serve(*runner, check):
    """Has every worker answer some requests, then calls `check(answers, total_pss)`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = (
            f"--preload --workers {WORKERS} --no-control-socket --bind fd://{listener.fileno()}"
        )
        server = subprocess.Popen(
            [sys.executable, *runner, "-m", "gunicorn", *options.split(), "prefork_app"],
            cwd=Path(__file__).parent,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            pass_fds=[listener.fileno()],
        )
        try:
            answers = set()
            with ThreadPoolExecutor(2 * WORKERS) as pool:
                while len(answers) < WORKERS:
                    answers.update(pool.map(ask, [listener.getsockname()[1]] * 32))
            processes = [server.pid, *(answer[0] for answer in answers)]
            return check(
                {answer[1:] for answer in answers},
                lambda: sum(proc_bytes("Pss_Anon", "smaps_rollup", pid) for pid in processes),
            )
        finally:
            server.terminate()
            server.wait()


@pytest.mark.full
def test_workers_take_no_more_memory_than_under_glibc():
    [(_, result)], under_glibc = serve(check=lambda answers, pss: (answers, pss()))

    def check(answers, pss):
        assert answers == {("True", result)}
        print("PSS", under_glibc, pss())
        eventually(lambda: pss() <= under_glibc)

    serve("-m", "allocator", "run", check=check)
