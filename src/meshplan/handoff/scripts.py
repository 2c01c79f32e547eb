"""The text of launch.sh and of the Slurm script."""

import re
import shlex
from collections.abc import Iterable

from meshplan.catalog.hardware import chip_of
from meshplan.handoff.dialect import Draft
from meshplan.handoff.note import Note, note_line
from meshplan.handoff.options import Settings, text_of
from meshplan.spec.base import divisors
from meshplan.spec.job import Job
from meshplan.trainers.base import Trainer

STEPS = '"${STEPS:-100}"'
SUPPLY_STEPS = {"STEPS": "optimizer steps to run (default: 100)"}
PORT = '"${MASTER_PORT:-29500}"'
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
_RACK_HOST = 4  # chips on a host of a rack-scale NVLink domain or a TPU pod


def host_size(job: Job) -> int:
    domain = chip_of(job.cluster).scale_up_domain
    return job.cluster.chips_per_node or (domain if domain <= 16 else _RACK_HOST)


def nodes_of(job: Job) -> tuple[int, int]:
    """Nodes, and processes on each. Launchers start as many on every node."""
    each = max(size for size in divisors(job.cluster.chips) if size <= host_size(job))
    return job.cluster.chips // each, each


def flags(settings: Settings) -> list[str]:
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
    meeting = f'--rdzv_backend c10d --rdzv_endpoint "$MASTER_ADDR":{PORT}' if nodes > 1 else "--standalone"
    return f"torchrun --nnodes {nodes} --nproc_per_node {each} {meeting}"


def meeting_place(job: Job) -> tuple[dict[str, str], list[str]]:
    """What a launch on several nodes must be supplied with, and the lines that ask for it."""
    if nodes_of(job)[0] == 1:
        return {}, []
    return {"MASTER_ADDR": "the first node's address, on every node"}, [
        '[ -n "${MASTER_ADDR:-}" ] || echo "MASTER_ADDR is unset: taking this for the first node." >&2',
        'MASTER_ADDR="${MASTER_ADDR:-$(hostname)}"',
    ]


def _text(*paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, paragraphs))) + "\n"


def launch_script(job: Job, trainer: Trainer, draft: Draft, note: Note) -> str:
    nodes = nodes_of(job)[0]
    where = "every host" if trainer.for_tpus else f"each of {nodes} nodes" if nodes > 1 else "one node"
    header = [
        "#!/usr/bin/env bash",
        f"# For {trainer.title} {trainer.version}. Run it on {where}; its arguments go to the trainer.",
        "#",
        "# Supply these as environment variables:",
        *(f"#   {name}: {meaning}" for name, meaning in draft.supply.items()),
        "#",
        *(f"# {line}" for line in draft.notes),
        "#",
        "# The next line tells `meshplan check` what the options cannot.",
        note_line(note),
        "set -eo pipefail",
    ]
    here = ['HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"'] if draft.files else []
    environment = [
        f"unset {name}" if value is None else f"export {name}={shlex.quote(text_of(value))}"
        for name, value in draft.environment.items()
    ]
    return _text(header, here + environment, draft.prelude, [" \\\n  ".join(draft.command)])


def slurm_script(job: Job) -> str:
    nodes, each = nodes_of(job)
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", str(job.model.name if job.id is None else job.id))[:60]
    header = [
        "#!/usr/bin/env bash",
        f"#SBATCH --job-name={name.strip('-') or 'train'}",
        f"#SBATCH --nodes={nodes}",
        "#SBATCH --ntasks-per-node=1",
        *([f"#SBATCH --gpus-per-node={each}"] if chip_of(job.cluster).fabric != "torus" else []),
        "#SBATCH --exclusive",
        "# Submit it from this folder, with your site's --partition, --account and --time.",
        "set -eo pipefail",
    ]
    start = [
        'MASTER_ADDR="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)"',
        "export MASTER_ADDR",
        'srun --kill-on-bad-exit=1 bash launch.sh "$@"',
    ]
    return _text(header, start)
