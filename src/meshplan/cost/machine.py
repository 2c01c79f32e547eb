"""A cluster at a precision, as the figures that the cost model reads."""

from dataclasses import dataclass
from math import inf

from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names, host_size, rated_power_w
from meshplan.catalog.tpu_slices import devices_per_chip
from meshplan.cost.arrays import Column
from meshplan.errors import InputError
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.spec.precision import NUMBER_FORMATS

_PCIE_4 = 32e9


@dataclass(frozen=True)
class Machine:
    chips: Column
    peak_flops: Column  # at the job's precision
    bf16_flops: Column  # for attention and the head, which a low precision leaves alone
    efficiency: Column
    bf16_efficiency: Column
    quantised: Column  # the weights' matmuls run in fewer than 16 bits
    operand_bytes: Column  # of an element of those matmuls
    four_bit: Column
    scales_in_software: Column  # block scales that the tensor cores cannot apply
    keeps_transpose: Column  # the backward pass needs its own quantised copy of a weight
    element_bytes: Column  # of an element of any other activation or working weight
    power_share: Column  # of the chip's rated power
    density: Column  # peak FLOPs per joule, relative to an H100. A higher one throttles more
    cores: Column
    devices: Column  # that software sees in a TPU chip, each of which gathers weights for itself
    amd: Column
    hbm_bytes: Column
    hbm_bandwidth: Column
    domain: Column  # chips on one fast fabric: a node, an NVLink domain or a slice
    up_bandwidth: Column  # scale-up: within a domain
    out_bandwidth: Column  # scale-out: the network between domains
    host_bandwidth: Column
    host_bytes: Column  # for each chip; infinite where it is not known
    host_chips: Column
    mesh: Column  # these three say which kind of fast links it has; see `Hardware.fabric`
    pcie: Column
    torus: Column  # true for TPUs
    axes: Column  # of the torus
    wraps: Column  # the torus's axes close into rings


def peak_of(chip: Hardware, precision: str) -> float:
    peak = chip.peak_flops(precision)
    if not peak:
        offered = " or ".join(each for each in NUMBER_FORMATS if chip.peak_flops(each))
        raise InputError(
            f"workload.precision is {precision}, which {chip.name} lacks. Use {offered}.",
            field="workload.precision",
        )
    return peak


def _density(chip: Hardware) -> float:
    """Peak FLOPs per joule, relative to an H100.

    A known chip uses the catalogue's figures, so that a user who overrides its speed does not also throttle
    it.
    """
    rated = hardware_named(chip.name) if chip.name in hardware_names() else chip
    h100 = hardware_named("h100")
    if chip.vendor == "other" and not rated.tdp_w:
        return 1e-3  # nothing says that an unknown kind of chip throttles
    if not (peak := rated.peak_flops("fp16")) or not (rated.tdp_w and h100.tdp_w):
        return 1.0
    return peak / peak_of(h100, "fp16") * h100.tdp_w / rated.tdp_w


def machine_of(cluster: Cluster, chip: Hardware, precision: str) -> Machine:
    peak, number_format, torus = peak_of(chip, precision), NUMBER_FORMATS[precision], chip.fabric == "torus"
    quantised, has_blocks = number_format.quantised, number_format.block is not None
    domain = float(chip.scale_up_domain)
    if torus or cluster.slices:
        slices = cluster.slices or -(-cluster.chips // chip.scale_up_domain)
        if torus and cluster.chips / slices > chip.scale_up_domain:
            raise InputError(
                f"cluster.slices is {slices}, but a slice of {chip.name} holds at most "
                f"{chip.scale_up_domain} chips. Use {-(-cluster.chips // chip.scale_up_domain)} or more."
            )
        domain = min(domain, cluster.chips / slices)
    axes = chip.torus_axes or 1
    return Machine(
        chips=float(cluster.chips),
        peak_flops=peak,
        bf16_flops=(chip.peak_flops("bf16") or peak / 2) if quantised else peak,
        efficiency=(quantised and chip.matmul_fp8_efficiency) or chip.matmul_efficiency,
        bf16_efficiency=chip.matmul_efficiency,
        quantised=quantised,
        operand_bytes=number_format.bytes,
        four_bit=number_format.bits == 4,
        scales_in_software=has_blocks and not number_format.needs_fp4_cores,
        keeps_transpose=quantised and (has_blocks or not chip.fp4_flops),
        element_bytes=4.0 if precision == "fp32" else 2.0,
        power_share=min(chip.tdp_w / rated_power_w(chip), 1.0) if chip.tdp_w else 1.0,
        density=_density(chip),
        cores=float(chip.cores),
        devices=float(devices_per_chip(chip)),
        amd=chip.vendor == "amd",
        hbm_bytes=chip.hbm_bytes,
        hbm_bandwidth=chip.hbm_bandwidth,
        domain=domain,
        up_bandwidth=chip.scale_up_bandwidth,
        out_bandwidth=chip.scale_out_bandwidth,
        host_bandwidth=chip.host_link_bandwidth or _PCIE_4,
        host_bytes=chip.host_bytes or inf,
        host_chips=float(min(host_size(cluster), cluster.chips)),
        mesh=chip.fabric == "mesh",
        pcie=chip.fabric == "pcie",
        torus=torus,
        axes=float(axes),
        wraps=torus and domain >= (chip.torus_wraps_at or 1) ** axes,
    )


def least_step_seconds(model: Model, cluster: Cluster, workload: Workload, *, is_lora: bool) -> float:
    """The step's FLOPs at the chips' peak speed, which no layout can beat."""
    flops = model.flops_per_token(workload.document_len or workload.seq_len) * workload.tokens
    if is_lora:
        flops *= 2 / 3  # frozen weights need no gradient
    return flops / (cluster.chips * peak_of(chip_of(cluster), workload.precision))
