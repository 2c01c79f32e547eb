"""How many chips a launch takes, from Slurm's directives and the launcher's options."""

import re
from collections.abc import Mapping

from meshplan.errors import InputError
from meshplan.launch_files.options import ask_for, key_of
from meshplan.launch_files.shell.unknown import doubts

_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH[ \t]+([^#\n]{1,500})", re.MULTILINE)
_LAUNCHER = re.compile(r"(srun|sbatch|mpirun|mpiexec|torchrun|deepspeed|accelerate|torch\.distributed\.\w+)")
_NUMBER = re.compile(r"(?:gpu:)?(?:[A-Za-z][\w.-]*:)?([1-9]\d{0,6})", re.ASCII)
_MEANINGS = {
    "nodes": ("nnodes", "nnode", "num-nodes", "num-machines", "nodes", "N"),
    "each": ("nproc-per-node", "num-gpus", "gpus-per-node", "gres"),
    "tasks_each": ("ntasks-per-node", "npernode"),
    "total": ("num-processes", "gpus", "G"),
    "tasks": ("ntasks", "n", "np"),
}
_MEANING_OF = {name: meaning for meaning, names in _MEANINGS.items() for name in names}


def _sizes(words: list[str]) -> dict[str, str]:
    sizes = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        joined = re.fullmatch(r"(-[Nn])(\d+)", word)
        name, _, value = (joined[1], "", joined[2]) if joined else word.partition("=")
        if name.startswith("-") and key_of(name) in _MEANING_OF:
            sizes[_MEANING_OF[key_of(name)]] = value or following
    return sizes


def _number(text: str | None) -> int | None:
    low, _, high = (text or "").partition(":")
    found = _NUMBER.fullmatch(low if low == high else text or "")  # torchrun writes a range as 4:4
    return int(found[1]) if found else None


def _directives(text: str) -> dict[str, str]:
    return _sizes(" ".join(_DIRECTIVE.findall(text)).split())


def slurm_environment(text: str) -> dict[str, str]:
    """The variables that Slurm would set for a script with these directives."""
    sizes = {meaning: _number(value) for meaning, value in _directives(text).items()}
    nodes, each, tasks_each = sizes.get("nodes"), sizes.get("each"), sizes.get("tasks_each")
    values = {
        "NNODES": nodes,
        "JOB_NUM_NODES": nodes,
        "GPUS_ON_NODE": each,
        "GPUS_PER_NODE": each,
        "NTASKS_PER_NODE": tasks_each,
        "NTASKS": sizes.get("tasks") or (nodes and nodes * (tasks_each or 1)),
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value}


def launch_size(
    text: str, commands: list[list[str]], variables: Mapping[str, str]
) -> tuple[int | InputError, int | None]:
    """Chips in all, or the reason that they are unknown, and chips on each node."""
    layers = [_directives(text)]
    for words in commands:
        at = next((at for at, word in enumerate(words) if _LAUNCHER.fullmatch(word.rpartition("/")[2])), None)
        if at is not None:
            end = next((end for end, word in enumerate(words) if word.endswith(".py")), len(words))
            layers.append(_sizes(words[at:end]))
        elif any(word.endswith("run_train.sh") for word in words):  # torchtitan's, for one node
            layers.append({"each": variables.get("NGPU", "8")})
    stated = {meaning: value for layer in layers for meaning, value in layer.items()}
    known = {meaning: number for layer in layers for meaning in layer if (number := _number(layer[meaning]))}
    each = known.get("each") or (known.get("tasks_each") if known.get("tasks_each") != 1 else None)
    nodes = known.get("nodes") or (None if "nodes" in stated else 1)
    total = known.get("total") or (nodes and each and nodes * each)
    if total or ("tasks" in known and "nodes" not in stated and "each" not in stated):
        return total or known["tasks"], each
    if missing := doubts(*stated.values()):
        return ask_for("the number of chips", missing, "--chips N"), each
    return InputError("it does not say how many chips it runs on. Pass --chips N."), each
