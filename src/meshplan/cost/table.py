"""Jobs as a table of columns: the one input of the cost model."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names, rated_power_w, with_figures
from meshplan.cost.anatomy import Anatomy, aligned, anatomy_of
from meshplan.cost.tree import Column, stack
from meshplan.errors import InputError
from meshplan.spec.cluster import Cluster
from meshplan.spec.columns import Array, Layouts
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job, Stack, Workload
from meshplan.spec.model import Model
from meshplan.trainers.behaviour import Behaviour, behaviour_of

Constants = Mapping[str, Column]
Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Machine:
    """A cluster at a precision."""

    chips: Column
    peak_flops: Column  # at the job's precision
    wide_flops: Column  # at the precision of attention and the head, which fp8 leaves in 16 bits
    efficiency: Column
    wide_efficiency: Column
    fp8: Column
    element_bytes: Column
    power_share: Column  # of the chip's rated power
    density: Column  # rated FLOPs per joule, against an H100's
    cores: Column
    year: Column
    amd: Column
    hbm_bytes: Column
    hbm_bandwidth: Column
    domain: Column  # chips on one fast fabric: a node, an NVLink domain or a slice
    up_bandwidth: Column
    out_bandwidth: Column
    mesh: Column
    pcie: Column
    torus: Column
    axes: Column
    wraps: Column


def peak_of(chip: Hardware, precision: str) -> float:
    peak = chip.peak_flops(precision)
    if not peak:
        offered = [each for each in ("bf16", "fp16", "fp8", "fp32") if chip.peak_flops(each)]
        raise InputError(f"workload.precision is {precision}, which {chip.name} lacks. Use {offered[0]}.")
    return peak


def _density(chip: Hardware) -> float:
    """A catalogue chip keeps its rated figures here, so that overriding its speed does not throttle it."""
    rated, h100 = hardware_named(chip.name) if chip.name in hardware_names() else chip, hardware_named("h100")
    if chip.vendor == "other" and not rated.tdp_w:
        return 1e-3  # nothing says that an unknown kind of chip throttles
    if not (peak := rated.peak_flops("fp16")) or not (rated.tdp_w and h100.tdp_w):
        return 1.0
    return peak / peak_of(h100, "fp16") * h100.tdp_w / rated.tdp_w


def machine_of(cluster: Cluster, chip: Hardware, precision: str) -> Machine:
    peak, fp8, torus = peak_of(chip, precision), precision == "fp8", chip.fabric == "torus"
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
        wide_flops=(chip.peak_flops("bf16") or peak / 2) if fp8 else peak,
        efficiency=(fp8 and chip.matmul_fp8_efficiency) or chip.matmul_efficiency,
        wide_efficiency=chip.matmul_efficiency,
        fp8=fp8,
        element_bytes=4.0 if precision == "fp32" else 2.0,
        power_share=min(chip.tdp_w / rated_power_w(chip), 1.0) if chip.tdp_w else 1.0,
        density=_density(chip),
        cores=float(chip.cores),
        year=float(chip.year),
        amd=chip.vendor == "amd",
        hbm_bytes=chip.hbm_bytes,
        hbm_bandwidth=chip.hbm_bandwidth,
        domain=domain,
        up_bandwidth=chip.scale_up_bandwidth,
        out_bandwidth=chip.scale_out_bandwidth,
        mesh=chip.fabric == "mesh",
        pcie=chip.fabric == "pcie",
        torus=torus,
        axes=float(axes),
        wraps=torus and domain >= (chip.torus_wraps_at or 1) ** axes,
    )


def _distinct(jobs: Sequence[Job], key: Callable[[Job], Key]) -> tuple[list[Key], Array]:
    seen: dict[Key, int] = {}
    index = np.array([seen.setdefault(key(job), len(seen)) for job in jobs])
    return list(seen), index


@dataclass(frozen=True)
class Jobs:
    model: Anatomy
    machine: Machine
    trainer: Behaviour
    seq_len: Column
    global_batch: Column
    layout: Layouts

    @classmethod
    def of(cls, jobs: Sequence[Job], figures: Mapping[str, float] | None = None) -> Self:
        """`figures` are measured figures of the chip, which replace the catalogue's."""
        models, model_index = _distinct(jobs, lambda job: (job.model, job.workload.seq_len))
        setups, setup_index = _distinct(
            jobs, lambda job: (job.cluster, job.stack, job.workload.precision, bool(job.model.moe))
        )
        rows = [_setup(*setup, figures) for setup in setups]
        return cls(
            stack(aligned([anatomy_of(*key) for key in models]), model_index),
            *stack(rows, setup_index),
            np.array([job.workload.seq_len for job in jobs], dtype=float),
            np.array([job.workload.global_batch for job in jobs], dtype=float),
            Layouts.of(jobs),
        )

    @classmethod
    def over(
        cls,
        layouts: Layouts,
        model: Model,
        cluster: Cluster,
        workload: Workload,
        software: Stack,
        figures: Mapping[str, float] | None = None,
    ) -> Self:
        """Many layouts of one job."""
        return cls(
            anatomy_of(model, workload.seq_len),
            *_setup(cluster, software, workload.precision, bool(model.moe), figures),
            float(workload.seq_len),
            float(workload.global_batch),
            layouts,
        )

    @property
    def tokens(self) -> Column:
        """Tokens of a microbatch that a chip's attention and split matmuls work on."""
        return self.layout.micro_batch * self.seq_len / self.layout.cp

    @property
    def stream_tokens(self) -> Column:
        """Those whose residual stream it holds."""
        return self.tokens / np.where(self.layout.sp, self.layout.tp, 1)

    @property
    def routed_tokens(self) -> Column:
        """Those that its experts receive, each counted once however many experts it visits."""
        return self.tokens * self.layout.etp / self.layout.tp

    @property
    def microbatches(self) -> Column:
        return self.global_batch / (self.layout.dp * self.layout.micro_batch)


def _setup(
    cluster: Cluster, software: Stack, precision: str, moe: bool, figures: Mapping[str, float] | None
) -> tuple[Machine, Behaviour]:
    chip = with_figures(chip_of(cluster), dict(figures or {}), at="figures")
    return machine_of(cluster, chip, precision), behaviour_of(software, chip, precision, moe=moe)
