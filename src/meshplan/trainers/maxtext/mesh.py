"""MaxText's mesh: each axis has a size within a slice (ici) and one across slices (dcn)."""

import re
from math import gcd, prod

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.tpu_slices import devices_per_chip, lies_on_torus, slice_count
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options, Settings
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


def read_mesh(options: Options, call: Invocation, notes: list[str]) -> tuple[dict[str, int], int, int]:
    """The size of each axis, the chips and the slices."""
    options.accept(SPLIT_AXES, "compile_topology")
    cores = devices_per_chip(call.chip)
    counted = max(options.whole(key, least=-1) or 0 for key in ("num_slices", "compile_topology_num_slices"))
    slices = call.slices or max(counted, 0) or _stated(options, "dcn")[1]
    sizes, fixed = _stated(options, "ici")
    slice_chips = fixed // cores if min(sizes.values()) > 0 else 0
    if named := slice_named(options.peek("compile_topology") or ""):
        hardware, slice_chips = named
        if hardware != call.chip.name:
            notes.append(f"It asks for a slice of {hardware}; it is priced on {call.chip.name}, as asked.")
    chips = call.chip_count(slice_chips * slices or None)
    if call.chip.fabric == "torus" and chips > slices * call.chip.scale_up_domain and not call.slices:
        slices = -(-chips // call.chip.scale_up_domain)
    across, within = _filled(options, "dcn", slices), _filled(options, "ici", max(chips * cores // slices, 1))
    return {axis: within[axis] * across[axis] for axis in _AXES}, chips, slices
