"""MaxText's mesh: each axis has a size within a slice (ici) and one across slices (dcn)."""

import re
from math import gcd, prod

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.tpu_slices import devices_per_chip, lies_on_torus, slice_count
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options, Settings
from meshplan.launch_files.shell.unknown import is_unknown
from meshplan.spec.job import Job

_AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor")  # in the order in which they cross slices
_MESH_ORDER = ("data", "pipeline", "fsdp", "context", "tensor", "expert")  # as in `mesh_axes`
_PRICED_AS = {
    "fsdp_transpose": "fsdp",
    "tensor_sequence": "tensor",
    "tensor_transpose": "tensor",
    "sequence": "context",
    "context_usp_ulysses": "context",
}
SPLIT_AXES = "allow_split_physical_axes"
_TOPOLOGY = re.compile(r"(v4|v5p|tpu7x|v5e|v5litepod|v6e)-([0-9]{1,6}(?:x[0-9]{1,3}){0,2})")
_GPU_NODE = re.compile(r"[a-z][0-9]{1,3}(?:-[a-z0-9]+)*-([1-8])")  # xpk's names, such as h100-80gb-8
_DEVICE_FLAGS = ("--tpu-type", "--device-type", "--accelerator-type")
_COUNTS_CORES = ("v4", "v5p", "tpu7x")


def _key(network: str, axis: str) -> str:
    return f"{network}_{axis}_parallelism"


_UNIT = {_key(network, axis): 1 for network in ("ici", "dcn") for axis in (*_AXES, *_PRICED_AS)}
_OPEN = {_key("ici", "fsdp"): -1, _key("dcn", "data"): -1}  # -1 takes what is left
MESH_DEFAULTS: Settings = _UNIT | _OPEN | {SPLIT_AXES: False}


def mesh_settings(job: Job) -> Settings:
    """The fsdp axis takes both devices of a chip that has two."""
    layout, chip, slices = job.layout, chip_of(job.cluster), slice_count(job.cluster)
    cores = devices_per_chip(chip)
    shard, settings = layout.shard if layout.zero == 3 else 1, dict(_UNIT)
    sizes = (layout.dp // shard, layout.pp, shard * cores // layout.ep, layout.ep, layout.cp, layout.tp)
    for axis, size in zip(_AXES, sizes, strict=True):
        across = gcd(size, slices)
        settings |= {_key("ici", axis): size // across, _key("dcn", axis): across}
        slices //= across
    within = [settings[_key("ici", axis)] for axis in _MESH_ORDER]
    if chip.fabric == "torus" and not lies_on_torus(chip, within):
        return settings | {SPLIT_AXES: True}
    return settings


def slice_named(name: str) -> tuple[str, int] | None:
    """The hardware and chips of a slice such as v5p-128 or tpu7x-4x4x4."""
    found = _TOPOLOGY.fullmatch(name)
    if found is None:
        return None
    generation, size = found[1], prod(map(int, found[2].split("x")))
    chips = size // 2 if generation in _COUNTS_CORES and "x" not in found[2] else size
    return "tpu-" + {"tpu7x": "v7", "v5litepod": "v5e"}.get(generation, generation), chips


def _stated(options: Options, network: str) -> tuple[dict[str, int], int]:
    """Each axis as written, and the product of those that are not left open."""
    sizes = {axis: options.count(_key(network, axis), least=-1) for axis in (*_AXES, *_PRICED_AS)}
    return sizes, prod(size for size in sizes.values() if size > 0)


def _filled(options: Options, network: str, total: int) -> dict[str, int]:
    sizes, fixed = _stated(options, network)
    free = [axis for axis, size in sizes.items() if size < 1]
    if len(free) > 1 or total % fixed or (not free and fixed != total):
        raise InputError(
            f"its {_key(network, '*')} keys multiply to {fixed}, with {len(free)} at -1, which cannot "
            f"make {total}. Correct them, or --chips and --slices."
        )
    for axis in free:
        sizes[axis] = total // fixed
        options.set_defaults({_key(network, axis): sizes[axis]})
    for axis, like in _PRICED_AS.items():
        sizes[like] *= sizes.pop(axis)
    return sizes


def _rented(call: Invocation) -> Options:
    """The options of xpk, or of MaxText's multihost scripts, which ask for the machines."""
    options = Options()
    for words in call.outer:
        options.add_flags([re.sub(r"^--\w+", lambda flag: flag[0].lower(), word) for word in words])
    return options


def _slices_stated(options: Options, rented: Options, call: Invocation) -> int:
    """0 if nothing gives their number. On GPUs, MaxText counts each node as a slice."""
    counts = [options.whole(key, least=-1) or 0 for key in ("num_slices", "compile_topology_num_slices")]
    for flag in filter(rented.has, ("--num-slices", "--num-nodes")):
        if not (is_unknown(rented.peek(flag) or "") and (call.slices or isinstance(call.chips, int))):
            counts.append(rented.count(flag, flag="--slices N"))
    return next((count for count in counts if count > 0), 0)


def _slice_chips(options: Options, rented: Options, call: Invocation, notes: list[str]) -> int:
    """The chips of one slice, or 0 if nothing gives them."""
    device = next(filter(None, map(rented.peek, _DEVICE_FLAGS)), "")
    if named := slice_named(options.peek("compile_topology") or device):
        hardware, chips = named
        if hardware != call.chip.name:
            notes.append(f"It asks for a slice of {hardware}; it is priced on {call.chip.name}, as asked.")
        return chips
    if gpus := _GPU_NODE.fullmatch(device):
        return int(gpus[1])
    sizes, product = _stated(options, "ici")
    return product // devices_per_chip(call.chip) if min(sizes.values()) > 0 else 0


def _slices_implied(options: Options, call: Invocation, slice_chips: int, notes: list[str]) -> int:
    """The product of the dcn axes. If one of them is -1, as many slices as the chips fill."""
    sizes, product = _stated(options, "dcn")
    if slice_chips and isinstance(call.chips, int) and min(sizes.values()) < 0:
        slices, spare = divmod(call.chips, slice_chips)
        if slices > product and not spare:
            notes.append(f"One slice has {slice_chips} chips, so {slices} slices are assumed. See --slices.")
            return slices
    return product


def read_mesh(options: Options, call: Invocation, notes: list[str]) -> tuple[dict[str, int], int, int]:
    """The size of each axis, the chips and the slices."""
    options.accept(SPLIT_AXES, "compile_topology")
    rented, cores = _rented(call), devices_per_chip(call.chip)
    slice_chips, stated = _slice_chips(options, rented, call, notes), _slices_stated(options, rented, call)
    slices = call.slices or stated or _slices_implied(options, call, slice_chips, notes)
    chips = call.chip_count(slice_chips * slices or None)
    if call.chip.fabric == "torus" and chips > slices * call.chip.scale_up_domain and not call.slices:
        slices = -(-chips // call.chip.scale_up_domain)
    across, within = _filled(options, "dcn", slices), _filled(options, "ici", max(chips * cores // slices, 1))
    return {axis: within[axis] * across[axis] for axis in _AXES}, chips, slices
