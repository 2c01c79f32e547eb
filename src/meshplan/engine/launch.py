"""Running one task on every rank: in processes of our own, or in the world that torchrun has made."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from meshplan.engine import gloo
from meshplan.errors import InputError, NoAnswerError

Answer = TypeVar("Answer")
Report = Callable[[Any], None]
Task = Callable[[torch.device, Report], Answer]

MAX_CPU_RANKS = 64


class RankFailedError(NoAnswerError):
    """One rank stopped, and so the others were stopped."""


@dataclass(frozen=True)
class World:
    ranks: int
    device_type: str
    joined: bool = False  # torchrun started the ranks, and this process is one of them
    nodes: int = 1

    @property
    def backend(self) -> str:
        return "nccl" if self.device_type == "cuda" else "gloo"

    @property
    def leads(self) -> bool:
        """Whether this process is the one that speaks to the user."""
        return not self.joined or os.environ["RANK"] == "0"

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        if self.joined:
            return f"torchrun's {ranks} on {self.nodes} node{'s' * (self.nodes > 1)}, with {self.backend}"
        return (
            f"{ranks} on GPUs, with NCCL"
            if self.backend == "nccl"
            else f"{ranks} on the CPU, with gloo on loopback"
        )


def world_for(ranks: int | None, *, cpu_if_few_gpus: bool = False) -> World:
    """Where `ranks` ranks would run. None takes as many as torchrun started, or every GPU, or two."""
    gpus = torch.cuda.device_count()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        size = int(os.environ["WORLD_SIZE"])
        here = int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if ranks not in (None, size):
            raise InputError(
                f"torchrun started {size} ranks, but {ranks} are needed. Change --nproc-per-node."
            )
        if 0 < gpus < here:
            raise InputError(
                f"torchrun started {here} ranks on a node with {gpus} GPUs. Lower --nproc-per-node."
            )
        return World(size, "cuda" if gpus else "cpu", joined=True, nodes=size // here)
    ranks = ranks or gpus or 2
    if gpus >= ranks:
        return World(ranks, "cuda")
    if (gpus and not cpu_if_few_gpus) or ranks > MAX_CPU_RANKS:
        has = f"has {gpus} GPUs" if gpus else f"has no GPU, and runs at most {MAX_CPU_RANKS} ranks on its CPU"
        raise InputError(
            f"{ranks} ranks are needed, but this machine {has}. Pass --shrink to `meshplan run`, "
            "use `meshplan rehearse`, or start more nodes with torchrun."
        )
    return World(ranks, "cpu")


def launch(task: Task[Answer], world: World, report: Report = lambda _: None) -> Answer:
    """What the task returns and reports on rank 0; under torchrun, on this rank."""
    if world.joined:
        return _as_torchrun_rank(task, world, report)
    context = multiprocessing.get_context("forkserver")  # torch is imported once, not by every rank
    context.set_forkserver_preload(["meshplan.engine.run", "torch._dynamo"])
    _start_ignoring_ctrl_c(forkserver.ensure_running)
    ranks: dict[Connection, BaseProcess] = {}
    with TemporaryDirectory(prefix="meshplan-") as folder:
        try:
            for rank in range(world.ranks):
                ours, theirs = context.Pipe(duplex=False)
                arguments = task, world, rank, Path(folder, "rendezvous").as_uri(), theirs
                process = context.Process(
                    target=_as_own_rank, args=arguments, name=f"Rank {rank}", daemon=True
                )
                process.start()
                ranks[ours] = process
                theirs.close()
            result: Answer = _supervise(ranks, report)
            return result
        finally:
            for each in ranks.values():
                each.kill()
            for pipe, each in ranks.items():
                each.join()
                pipe.close()


def _start_ignoring_ctrl_c(start: Callable[[], None]) -> None:
    """The new process ignores Ctrl-C, so that only this one acts on it, and stops the ranks in order."""
    if threading.current_thread() is not threading.main_thread():
        return start()
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        start()
    finally:
        signal.signal(signal.SIGINT, handler)


def _supervise(ranks: dict[Connection, BaseProcess], report: Report) -> Any:
    results: dict[Connection, Any] = {}
    while running := [pipe for pipe in ranks if pipe not in results]:
        ready = wait(running)
        for pipe in [each for each in running if each in ready]:
            try:
                kind, value = pipe.recv()
            except EOFError:
                raise _failure(ranks, pipe, None) from None
            if kind == "error":
                raise value if isinstance(value, Exception) else _failure(ranks, pipe, value)
            if kind == "result":
                results[pipe] = value
            else:
                report(value)
    return results[next(iter(ranks))]


def _failure(ranks: dict[Connection, BaseProcess], pipe: Connection, error: str | None) -> RankFailedError:
    """A rank that fails has often only lost a peer, so look first for one that has died."""
    wait([each.sentinel for each in ranks.values()], timeout=1)
    dead = next((each for each in ranks.values() if each.exitcode is not None), None)
    cause = f"{ranks[pipe].name} failed: {error}"
    if dead and dead.exitcode is not None:
        how = f"was killed by {signal.Signals(-dead.exitcode).name}" if dead.exitcode < 0 else "exited early"
        cause = f"{dead.name} {how}."
    return RankFailedError(f"{cause} All ranks have been stopped.")


def _join(world: World, local_rank: int, **rendezvous: Any) -> torch.device:
    # A rank on the CPU is one core, however many ranks there are, so that it is always the same chip.
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    # On any error, every rank would print its whole schedule.
    logging.getLogger("torch.distributed.pipelining.schedules").disabled = True
    device = torch.device("cpu")
    if world.device_type == "cuda":
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    else:
        gloo.use_one_worker()
    dist.init_process_group(world.backend, **rendezvous)
    return device


def _summary(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.')}."


def _as_own_rank(task: Task[Any], world: World, rank: int, rendezvous: str, pipe: Connection) -> None:
    def exit_with_parent() -> None:
        wait([parent.sentinel] if (parent := multiprocessing.parent_process()) else [])
        os._exit(1)

    watcher = threading.Thread(target=exit_with_parent)
    watcher.start()
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    try:
        device = _join(world, rank, init_method=rendezvous, rank=rank, world_size=world.ranks)
        message = "result", task(device, lambda event: None if rank else pipe.send(("report", event)))
    except BaseException as error:  # torch's checkpoint errors are not Exceptions
        message = "error", error if isinstance(error, InputError | NoAnswerError) else _summary(error)
    with suppress(BrokenPipeError):
        pipe.send(message)
    watcher.join()  # leaving now would cut off peers that still need what we sent


def _as_torchrun_rank(task: Task[Answer], world: World, report: Report) -> Answer:
    try:
        result = task(_join(world, int(os.environ.get("LOCAL_RANK", 0))), report)
        dist.barrier()
    except (RuntimeError, CheckpointException) as error:
        raise RankFailedError(
            f"Rank {os.environ['RANK']} is stopping. If it lost a connection, another rank stopped first. "
            f"{_summary(error)}"
        ) from None
    dist.destroy_process_group()
    return result
