"""MaxText's mesh: each axis has a size within a slice (ici) and one across slices (dcn)."""

import re
from math import gcd, prod

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.trainers.maxtext.rules import devices_per_chip

_AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor")  # in the order in which they cross slices
_PRICED_AS = {"fsdp_transpose": "fsdp", "tensor_sequence": "tensor", "sequence": "context"}
_TOPOLOGY = re.compile(r"(v4|v5p|tpu7x|v5e|v6e)-([0-9]{1,6})")


def _key(network: str, axis: str) -> str:
    return f"{network}_{axis}_parallelism"


_UNIT = {_key(network, axis): 1 for network in ("ici", "dcn") for axis in (*_AXES, *_PRICED_AS)}
MESH_DEFAULTS: Settings = _UNIT | {_key("ici", "fsdp"): -1, _key("dcn", "data"): -1}  # -1 takes what is left


def mesh_settings(job: Job) -> Settings:
    layout, slices, cores = job.layout, job.cluster.slices or 1, devices_per_chip(chip_of(job.cluster))
    shard, settings = layout.shard if layout.zero else 1, dict(_UNIT)
    sizes = (layout.dp // shard, layout.pp, shard * cores // layout.ep, layout.ep, layout.cp, layout.tp)
    for axis, size in zip(_AXES, sizes, strict=True):
        across = gcd(size, slices)
        settings |= {_key("ici", axis): size // across, _key("dcn", axis): across}
        slices //= across
    return settings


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


def read_mesh(options: Options, call: Invocation) -> tuple[dict[str, int], int, int]:
    """The size of each axis, the chips and the slices."""
    cores = devices_per_chip(call.chip)
    counted = max(options.whole(key, least=-1) or 0 for key in ("num_slices", "compile_topology_num_slices"))
    slices = call.slices or max(counted, 0) or _stated(options, "dcn")[1]
    sizes, fixed = _stated(options, "ici")
    slice_chips = fixed // cores if min(sizes.values()) > 0 else 0
    if topology := _TOPOLOGY.fullmatch(options.peek("compile_topology") or ""):
        slice_chips = int(topology[2]) // (1 if topology[1].endswith("e") else 2)  # the others count cores
    chips = call.chip_count(slice_chips * slices or None)
    across, within = _filled(options, "dcn", slices), _filled(options, "ici", max(chips * cores // slices, 1))
    return {axis: within[axis] * across[axis] for axis in _AXES}, chips, slices
