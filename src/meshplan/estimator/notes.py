"""What a reader of an estimate should know besides its numbers."""

from collections.abc import Iterator
from math import inf

from meshplan.catalog.hardware import LARGEST_HOST, chip_of, host_size, variant_of
from meshplan.catalog.models import is_stored_in_4_bits
from meshplan.catalog.tpu_slices import no_such_slice
from meshplan.estimator.result import Memory
from meshplan.evidence.interval import shipped_evidence
from meshplan.formatting import GIB
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile


def _keys_without_effect(job: Job) -> Iterator[str]:
    """Notes on keys that the job sets, but that have no effect on it."""
    layout = job.layout
    if layout.pp == 1 and layout.schedule != "1f1b":
        yield f"The {layout.schedule} schedule has no effect without a pipeline."
    if layout.zero == 0 and layout.shard < layout.dp:
        yield "shard has no effect: zero 0 shards nothing."
    if job.recipe.cp_exchange and layout.cp == 1:
        yield "cp_exchange has no effect without context parallelism."
    if job.recipe.ep_overlap and (layout.ep == 1 or job.microbatches == 1):
        yield "ep_overlap has no effect without expert parallelism and a second microbatch."
    if job.recipe.reduce_each_microbatch and (layout.zero < 2 or layout.pp > 1):
        yield "reduce_each_microbatch has no effect below zero 2, or in a pipeline."
    if job.workload.document_len and chip_of(job.cluster).fabric == "torus":
        yield "document_len saves no time on a TPU, whose attention kernel cannot skip masked documents."
    if layout.pp > job.model.layers + 2:
        yield f"pp is {layout.pp}, but the model has {job.model.layers} layers, so some stages stand empty."


def _rack_notes(job: Job) -> Iterator[str]:
    """Where NVLink spans a rack, the price assumes a placement that the user must ask the scheduler for."""
    chip, chips, group = chip_of(job.cluster), job.cluster.chips, job.layout.ep * job.layout.etp
    rack = chip.scale_up_domain
    if chip.fabric == "torus" or not LARGEST_HOST < rack < chips:
        return
    if group > rack:
        yield (
            f"Each group of experts spans {group} chips, more than the {rack} of an NVLink rack. "
            "No published run does that, so its traffic is less sure."
        )
    elif rack % (group := max(group, job.layout.tp * job.layout.cp)) and group <= rack:
        used = rack // group * group
        yield (
            f"Each group of {group} chips is taken to lie within one NVLink rack. That uses "
            f"{used} of a rack's {rack} chips, so the job needs {-(-chips // used):,} racks."
        )


def notes_on(job: Job, memory: Memory, profile: Profile | None) -> tuple[str, ...]:
    notes = list(job.model.approximations)
    hardware = job.cluster.hardware_name
    if variant := variant_of(job.cluster):
        notes.append(variant["note"])
    if (
        job.cluster.chips_per_node
        and (domain := chip_of(job.cluster).scale_up_domain) > job.cluster.chips_per_node
    ):
        notes.append(
            f"chips_per_node has no effect: the fast links of {hardware} join up to {domain:,} chips across "
            "hosts. To change that, override scale_up_domain."
        )
    notes += filter(None, [no_such_slice(job.cluster)])
    notes += _rack_notes(job)
    notes += _keys_without_effect(job)
    if is_stored_in_4_bits(job.model.name) and not (job.recipe.lora and job.recipe.lora.base == "4bit"):
        notes.append(
            f"{job.model.name} loads only as a frozen 4-bit base, so this is the price of its "
            "16-bit original. "
            "To price it as it is stored, set lora, and lora_base 4bit."
        )
    if job.model.moe and job.recipe.routing is None and job.layout.ep > 1:
        notes.append(
            "Routing is taken to be learned, so all ranks wait for the one whose experts get the "
            "most tokens. "
            "Vendors' benchmarks force an even load (routing balanced), which is faster."
        )
    host_chips = min(host_size(job.cluster), job.cluster.chips)
    if (room := (chip_of(job.cluster).host_bytes or inf) * host_chips / GIB) < memory.host_gib:
        notes.append(
            f"It offloads {memory.host_gib:,.0f} GiB to each host, and a usual {hardware} host "
            f"has {room:,.0f}."
        )
    if profile and not profile.covers(hardware):
        notes.append(f"The profile was measured on {profile.hardware}, so it is not applied to {hardware}.")
    if hardware not in shipped_evidence().hardware and not (profile and profile.covers(hardware)):
        notes.append(f"No published run used {hardware}: the estimate rests on its figures alone.")
    return tuple(notes)
