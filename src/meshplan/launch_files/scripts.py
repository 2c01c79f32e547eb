"""Pieces of the shell code that exports are made of."""

import shlex

from meshplan.catalog.hardware import host_size
from meshplan.launch_files.options import Settings, text_of
from meshplan.spec.base import divisors
from meshplan.spec.job import Job

STEPS = '"${STEPS:-100}"'
SUPPLY_STEPS = {"STEPS": "optimizer steps to run (default: 100)"}
PORT = '"${MASTER_PORT:-29500}"'
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def nodes_of(job: Job) -> tuple[int, int]:
    """The number of nodes, and the processes on each. Launchers start the same number on every node."""
    each = max(size for size in divisors(job.cluster.chips) if size <= host_size(job.cluster))
    return job.cluster.chips // each, each


def flags(settings: Settings) -> list[str]:
    """One line of shell code for each flag that has a value."""
    return [
        name
        if value is True
        else shlex.join([name, *(value if isinstance(value, tuple) else [text_of(value)])])
        for name, value in settings.items()
        if value is not None and name.startswith("--")
    ]


def plain_words(settings: Settings) -> list[str]:
    return shlex.split(" ".join(flags(settings)))


def torchrun(job: Job) -> str:
    nodes, each = nodes_of(job)
    address = f'--rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR":{PORT}' if nodes > 1 else "--standalone"
    return f"torchrun --nnodes {nodes} --nproc_per_node {each} {address}"


def rendezvous(job: Job) -> tuple[dict[str, str], list[str]]:
    """For several nodes: the variable that the user must supply, and the shell code that checks it."""
    if nodes_of(job)[0] == 1:
        return {}, []
    return {"MASTER_ADDR": "the first node's address, on every node"}, [
        '[ -n "${MASTER_ADDR:-}" ] || echo "MASTER_ADDR is unset: taking this for the first node." >&2',
        'MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"',
    ]
