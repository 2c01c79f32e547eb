"""What Slurm allocates and starts, from #SBATCH lines and the options of sbatch and srun."""

import re
from collections.abc import Mapping

_HEADER = re.compile(r"(?:[ \t]*+(?:#.*)?\n)*+(?:#.*)?")  # sbatch stops reading at the first command
_DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]{1,500})", re.MULTILINE)
_NUMBER = re.compile(r"(?:gpu:)?(?:[A-Za-z][\w.-]*:)?([1-9]\d{0,6})", re.ASCII)
MEANINGS = {
    **dict.fromkeys(("nodes", "N"), "nodes"),
    **dict.fromkeys(("gpus-per-node", "gres"), "each"),
    **dict.fromkeys(("gpus", "G"), "total"),
    **dict.fromkeys(("ntasks", "n"), "tasks"),
    **dict.fromkeys(("ntasks-per-node", "tasks-per-node"), "tasks_each"),
    "gpus-per-task": "task_gpus",
}


def directives(text: str) -> list[str]:
    header = _HEADER.match(text)
    return [
        word.strip("'\"") for line in _DIRECTIVE.findall(header[0] if header else "") for word in line.split()
    ]


def sizes_in(words: list[str], meanings: Mapping[str, str]) -> dict[str, str]:
    """A launcher's options under our names, which `meanings` gives. Of two with one name, the last wins."""
    sizes = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        joined = re.fullmatch(r"(-[NnG])([\d\0].*)", word)
        name, _, value = (joined[1], "", joined[2]) if joined else word.partition("=")
        key, value = name.lstrip("-").replace("_", "-"), value or following
        if key == "gres":  # a list of resources, of which only GPUs count
            value = next((each for each in value.split(",") if each.startswith(("gpu", "\0"))), "")
            value = "1" if value == "gpu" else value
        if name.startswith("-") and key in meanings and value:
            sizes[meanings[key]] = value
    return sizes


def number_in(text: str | None) -> int | None:
    """A range counts only if both its ends are equal, as in 4:4 or 4-4."""
    ends = re.split("[:-]", text or "")
    found = _NUMBER.fullmatch(ends[0] if len(set(ends)) == 1 else text or "")
    return int(found[1]) if found else None


def slurm_environment(words: list[str]) -> dict[str, str]:
    """The variables that Slurm would set for a job with these options."""
    sizes = {meaning: number_in(value) for meaning, value in sizes_in(words, MEANINGS).items()}
    nodes, tasks_each = sizes.get("nodes"), sizes.get("tasks_each")
    each = sizes.get("each") or (tasks_each or 0) * (sizes.get("task_gpus") or 0)
    tasks = sizes.get("tasks") or (nodes and nodes * (tasks_each or 1))
    values = {
        **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), nodes),
        **dict.fromkeys(("GPUS_ON_NODE", "GPUS_PER_NODE"), each),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        "NTASKS_PER_NODE": tasks_each,
        "GPUS_PER_TASK": sizes.get("task_gpus"),
        "GPUS": sizes.get("total"),
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value}
