"""How many chips a launch takes.

Launchers nest, as in `sbatch`, then `srun torchrun train.py`. The innermost decides, and what it leaves open
is taken from those around it.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from meshplan.errors import InputError
from meshplan.launch_files import slurm
from meshplan.launch_files.options import ask_for
from meshplan.launch_files.programs import TORCHTITAN_SCRIPTS, base_names, program_at
from meshplan.launch_files.shell.unknown import is_unknown, known_part, unknown_parts
from meshplan.launch_files.slurm import number_in, sizes_in

Sizes = dict[str, str]  # a launcher's options as written, under our names for them: see _MEANINGS

_KINDS = {
    **dict.fromkeys(("srun", "sbatch", "salloc"), "slurm"),
    **dict.fromkeys(("mpirun", "mpiexec", "horovodrun"), "mpi"),
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch", "tune"), "torchrun"),
    **dict.fromkeys(("accelerate", "accelerate.commands.launch"), "accelerate"),
    "deepspeed": "deepspeed",
}
_PATH_OPTION = re.compile(r"--[\w-]*(dir|path|name|project|output|config)")  # as in --output_dir runs/tune
# For each launcher, our name for each of its options. "each" is the GPUs on each node.
_MEANINGS = {
    "slurm": slurm.MEANINGS,
    "mpi": dict.fromkeys(("np", "n", "c"), "tasks")
    | dict.fromkeys(("N", "npernode", "ppn"), "tasks_each")
    | dict.fromkeys(("hostfile", "machinefile"), "hostfile")
    | {"map-by": "map", "H": "hosts", "host": "hosts"},
    "torchrun": dict.fromkeys(("nnodes", "nnode"), "nodes")
    | dict.fromkeys(("nproc-per-node", "nproc"), "each"),
    "accelerate": {"num-processes": "total", "num-machines": "nodes", "config-file": "config"},
    "deepspeed": dict.fromkeys(("num-gpus", "num-accelerators"), "each")
    | dict.fromkeys(("hostfile", "H"), "hostfile")
    | dict.fromkeys(("include", "i"), "include")
    | dict.fromkeys(("exclude", "e"), "exclude")
    | {"num-nodes": "nodes"},
}


@dataclass(frozen=True)
class Size:
    """The nodes, the chips on each, and the chips in all. None means unknown."""

    nodes: int | None = None
    each: int | None = None
    stated_total: int | None = None

    @property
    def total(self) -> int | None:
        return self.stated_total or (self.nodes * self.each if self.nodes and self.each else None)


def _launchers(words: list[str]) -> list[tuple[str, Sizes]]:
    """The launchers in one command, outermost first, each with its own options."""
    end = program_at(words) or len(words)
    starts = [
        (at, _KINDS[name])
        for at, (before, name) in enumerate(pairwise(["", *base_names(words[:end])]))
        if name in _KINDS and not _PATH_OPTION.fullmatch(before)
    ]
    found = []
    for (at, kind), stop in zip(starts, [*(at for at, _ in starts[1:]), end], strict=False):
        own = words[at:stop]
        # An unknown word that follows no option's name may hold options.
        hidden = [w for before, w in pairwise(own) if not known_part(w) and before[:1] != "-"]
        found.append((kind, sizes_in(own, _MEANINGS[kind]) | ({"hidden": "".join(hidden)} if hidden else {})))
    return found


def _of_slurm(sizes: Sizes) -> Size:
    known = {meaning: number_in(value) for meaning, value in sizes.items()}
    nodes, tasks, tasks_each = known.get("nodes"), known.get("tasks"), known.get("tasks_each")
    if "nodes" not in sizes:
        nodes = -(-tasks // tasks_each) if tasks and tasks_each else None if "tasks" in sizes else 1
    tasks = tasks or (nodes and tasks_each and nodes * tasks_each)
    if tasks and tasks > (nodes or 1):  # a process for each GPU; one for each node uses all that it has
        chips = tasks * (known.get("task_gpus") or 1)
        return Size(nodes, chips // nodes if nodes else known.get("each"), chips)
    total = known.get("total")
    each = (
        known.get("each")
        or known.get("task_gpus")
        or (total // nodes if total and "nodes" in sizes and nodes else None)
    )
    return Size(nodes, each, total)


def _slots(sizes: Sizes, text_of: Callable[[str], str | None]) -> list[int]:
    """The number of GPUs on each host that the options or a host file list. Empty if they do not say."""
    if "include" in sizes:  # worker-0:0,1@worker-1:0,1
        hosts = [host.partition(":")[2] for host in sizes["include"].split("@")]
        return [host.count(",") + 1 for host in hosts] if all(hosts) and not unknown_parts(*hosts) else []
    if "hosts" in sizes:  # a:8,b:8
        counts = [number_in(host.partition(":")[2]) for host in sizes["hosts"].split(",")]
        return [count for count in counts if count] if all(counts) else []
    text = text_of(sizes["hostfile"]) if "hostfile" in sizes and "exclude" not in sizes else None
    slots = re.findall(r"^[^#\s]+[ \t]+slots=([1-9]\d{0,3})", text or "", re.MULTILINE)
    return [] if is_unknown(text or "") else list(map(int, slots))


def _within(kind: str, sizes: Sizes, outer: Size, slots: list[int], visible: int | None) -> Size:
    """The size of a launcher that runs within `outer`. `visible` is from CUDA_VISIBLE_DEVICES."""
    known = {meaning: number_in(value) for meaning, value in sizes.items()}
    if kind == "accelerate":
        total, nodes = known.get("total"), known.get("nodes")
        if "config" in sizes and "total" not in sizes:  # the trainer's reader finds it in that file
            return Size()
        if total is None:
            return Size(1, visible) if visible and not (outer.total or sizes) else outer
        return Size(nodes, total // nodes if nodes else None, total)
    if kind == "mpi":
        mapped = re.match(r"ppr:([1-9]\d{0,2}):node", sizes.get("map", ""))
        each = known.get("tasks_each") or (int(mapped[1]) if mapped else None)
        if each == 1 and outer.total:
            return outer
        total = known.get("tasks") or (None if each or "tasks" in sizes else sum(slots) or outer.total)
        nodes = total // each if total and each else len(slots) or outer.nodes
        return Size(nodes, each, total)
    one_node = not sizes.keys() & {"nodes", "hostfile", "include", "hidden"}
    nodes = known.get("nodes") or (1 if one_node else len(slots) or outer.nodes)
    if slots and not sizes.keys() & {"nodes", "each"}:
        return Size(nodes, slots[0], sum(slots))
    takes_all = sizes.get("each") in ("gpu", "auto") or (kind == "deepspeed" and "each" not in sizes)
    whole_node = (visible if takes_all else None) or (slots[0] if slots else outer.each)
    return Size(nodes, known.get("each") or (None if "exclude" in sizes else whole_node))


def visible_chips(variables: Mapping[str, str | None]) -> int | None:
    devices = variables.get("CUDA_VISIBLE_DEVICES") or ""
    return len(devices.split(",")) if re.fullmatch(r"\d+(,\d+)*", devices[:200]) else None


def _from_environment(kind: str, variables: Mapping[str, str]) -> Sizes:
    """torchrun takes the default of each option from a variable."""
    names = {"PET_NNODES": "nodes", "PET_NPROC_PER_NODE": "each"} if kind == "torchrun" else {}
    return {meaning: value for name, meaning in names.items() if (value := variables.get(name))}


def launch_size(
    commands: list[list[str]],
    variables: Mapping[str, str],
    text_of: Callable[[str], str | None],
    notes: list[str],
) -> tuple[int | InputError, int | None]:
    """The chips in all (or the error that says why they are unknown), and the chips on each node.

    `commands` are those around the training command, outermost first, and then that command. `text_of` opens
    a host file.
    """
    layers = [layer for words in commands for layer in _launchers(words)]
    if any(word.endswith(TORCHTITAN_SCRIPTS) for word in commands[-1]):
        layers.append(("torchrun", {"each": variables.get("NGPU", "8")}))
    layers = [(kind, _from_environment(kind, variables) | sizes) for kind, sizes in layers]
    visible = visible_chips(variables)
    asked = {meaning: value for kind, sizes in layers if kind == "slurm" for meaning, value in sizes.items()}
    steps = [sizes for kind, sizes in layers if kind == "slurm"]
    if len(steps) > 1 and "tasks" not in steps[-1] and steps[-1].keys() & {"nodes", "tasks_each"}:
        asked.pop("tasks", None)
    size = allocated = _of_slurm(asked) if asked.keys() - {"hidden"} else Size()
    for kind, sizes in layers:
        if kind != "slurm":
            size = _within(kind, sizes, size, _slots(sizes, text_of), visible)
    if size.total and allocated.total and size.total != allocated.total:
        notes.append(
            f"Slurm allocates {allocated.total} chips, but the launcher starts a job of {size.total}."
        )
    if size.total or (visible == 1 and not layers):
        return size.total or 1, size.each
    if missing := unknown_parts(
        *(value for _, sizes in layers for key, value in sizes.items() if key != "config")
    ):
        return ask_for("the number of chips", missing, "--chips N"), size.each
    reason = InputError("it does not say how many chips it runs on. Pass --chips N.", field="cluster.chips")
    return reason, size.each
