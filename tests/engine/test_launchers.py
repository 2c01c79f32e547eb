"""The command as a process of its own: under torchrun, and when it is interrupted."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from engine import reference
from engine.jobs import case
from engine.tasks import SEED

pytestmark = pytest.mark.engine

ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def descendants(pid):
    with suppress(FileNotFoundError):
        listed = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        children = [int(child) for text in listed for child in text.split()]
        return children + [each for child in children for each in descendants(child)]
    return []


def alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def all_gone(pids):
    deadline = time.monotonic() + 30
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(alive, pids))


@contextmanager
def started(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=ON_LOOPBACK, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            for pid in [*descendants(process.pid), process.pid] if process.poll() is None else []:
                os.kill(pid, signal.SIGKILL)


@contextmanager
def two_launchers(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = "--nnodes=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                started("torch.distributed.run", *where, f"--node-rank={node}", "-m", "meshplan", *arguments)
            )
            for node in range(2)
        ]


def wait_for_training(process):
    assert any("step " in line and "loss" in line for line in process.stderr)


def test_two_launchers_make_one_world(job_file):
    job = case("dense dp=2 micro_batch=4")
    with two_launchers("run", job_file(job), "--steps", 2, "--seed", SEED, "--json") as launchers:
        (out, err), (silent, _) = (each.communicate(timeout=200) for each in launchers)
    assert [each.returncode for each in launchers] == [0, 0], err
    assert "torchrun's 2 ranks on 2 nodes" in err
    assert json.loads(out)["losses"] == pytest.approx(reference.two_steps(job)[0], rel=1e-5)
    assert silent == ""


def test_a_rank_killed_under_another_launcher_stops_this_one(job_file):
    with two_launchers("run", job_file(case("dense dp=2")), "--steps", 190) as (ours, theirs):
        wait_for_training(ours)
        ranks = descendants(ours.pid) + descendants(theirs.pid)
        os.kill(ranks[-1], signal.SIGKILL)
        assert all_gone([*ranks, ours.pid, theirs.pid])
        assert "meshplan: Rank 0 is stopping" in ours.stderr.read()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_rank_outlives_the_command(job_file, stop, status):
    with started("meshplan", "run", job_file(case("dense dp=2")), "--steps", 190) as process:
        wait_for_training(process)
        ranks = descendants(process.pid)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        assert process.wait(30) == status
        assert len(ranks) >= 2
        assert all_gone(ranks)
        assert "Traceback" not in process.stderr.read()
