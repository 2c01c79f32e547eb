"""The text of launch.sh and of the Slurm script."""

import re
import shlex
from collections.abc import Iterable

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.handoff.comment import Comment, comment_line
from meshplan.launch_files.config_format import Draft
from meshplan.launch_files.options import text_of
from meshplan.launch_files.scripts import nodes_of
from meshplan.spec.job import Job
from meshplan.trainers.base import Trainer


def _text(*paragraphs: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, paragraphs))) + "\n"


def launch_script(job: Job, trainer: Trainer, draft: Draft, comment: Comment) -> str:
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
        comment_line(comment),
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


def resized_slurm_script(old: str, job: Job, name: str) -> str:
    """An exported Slurm script with this job's name and size. Lines that the user added stay."""
    sized = re.compile(r"^#SBATCH --(job-name|nodes|gpus-per-node)=.*", re.MULTILINE)
    lines = {found[1]: found[0] for found in sized.finditer(slurm_script(job))}
    if "bash launch.sh" not in old or set(sized.findall(old)) != lines.keys():
        raise InputError(f"{name} may not suit the new launch.sh. Move it away, or choose another folder.")
    return sized.sub(lambda found: lines[found[1]], old)
