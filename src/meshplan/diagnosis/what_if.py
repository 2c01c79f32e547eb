"""Which single change to the job gives the measured time, and whether the layout is at fault."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import log

import numpy as np

from meshplan.diagnosis.advice import faster_plan, how_to_reach, runs
from meshplan.diagnosis.baseline import Baseline, Edit
from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.result import Suspect
from meshplan.estimator.result import BREAKDOWN_LABELS
from meshplan.formatting import seconds
from meshplan.search.describe import layout_text
from meshplan.search.request import Plan

BETTER_LAYOUT = 1.4  # times faster: with less to gain, a layout is no fault
_BETTER_SWITCH = 1.25
_WORTH_A_NOTE = 1.05
_PORT_GBIT = (1, 10, 25, 40, 50, 100, 200, 400)
_PCIE_BYTES_PER_S = 25e9  # what 16 lanes of PCIe 4 carry
# Some network speed fits any slow run, so it must fit better than a switch to rank above it.
_COMMON_SPEED_HANDICAP, _ANY_SPEED_HANDICAP = 0.01, 0.06
_SWITCHED_OFF: tuple[tuple[str, str, Edit], ...] = (
    ("attention-kernel", "a fused attention kernel", {"stack": {"attention": None}}),
    ("expert-kernels", "grouped matmuls for the experts", {"recipe": {"expert_kernels": "grouped"}}),
    ("overlap", "data-parallel traffic overlapped", {"stack": {"dp_overlap": True}}),
)


@dataclass(frozen=True)
class _Guess:
    cause: str
    wording: str  # completes "With …, a step would take"
    plan: Plan
    handicap: float = 0.0

    def miss(self, measured_s: float) -> float:
        return abs(log(self.plan.estimate.step_time_s / measured_s))


def _edits(baseline: Baseline) -> Iterator[tuple[str, str, Edit]]:
    job, chip = baseline.job, baseline.chip
    if baseline.uses_network:
        for gbit in _PORT_GBIT:
            for share, chips in (
                ("chip", 1),
                ("node", min(chip.scale_up_domain, job.cluster.chips_per_node or 8)),
            ):
                if gbit / chips * 1e9 / 8 < chip.scale_out_bandwidth:
                    edit = {"cluster": {"scale_out_gbit_per_chip": gbit / chips}}
                    yield "network", f"a network of {gbit} Gbit/s a {share}", edit
    if chip.fabric in ("switch", "mesh"):
        overrides = {"scale_up_bandwidth": _PCIE_BYTES_PER_S}
        yield "node-links", "a node's GPUs talking over PCIe", {"cluster": {"overrides": overrides}}
    yield "overlap", "data-parallel traffic not overlapped", {"stack": {"dp_overlap": False}}
    yield "overlap", "tensor-parallel traffic not overlapped", {"stack": {"tp_overlap": False}}
    yield "attention-kernel", "naive attention", {"stack": {"attention": "naive"}}
    unfused: Edit = {"stack": {"compile": False}, "recipe": {"fused_kernels": False}}
    yield "unfused-kernels", "no compiled or fused kernels", unfused
    yield "recomputation", "full recomputation", {"layout": {"recompute": "full"}}
    wider = "fp32" if job.workload.precision in ("bf16", "fp16") else "bf16"
    yield "precision", f"arithmetic in {wider}", {"workload": {"precision": wider}}
    yield "small-work", "microbatches of one sequence", {"layout": {"micro_batch": 1}}
    if job.model.moe:
        yield "expert-kernels", "experts run one at a time", {"recipe": {"expert_kernels": "looped"}}
        yield "expert-imbalance", "unevenly loaded experts", {"recipe": {"routing": "learned"}}
        yield "overlap", "expert traffic not overlapped", {"recipe": {"ep_overlap": False}}


def _network_between(baseline: Baseline, guesses: list[_Guess], measured_s: float) -> list[_Guess]:
    """The speed that gives the measured time, where the common ones lie on both sides of it."""
    known = sorted(
        (each.plan.estimate.step_time_s, 1 / (each.plan.job.cluster.scale_out_gbit_per_chip or 1))
        for each in guesses
        if each.cause == "network"
    )
    if not known or measured_s > known[-1][0]:
        return []
    times, slowness = zip((baseline.step_s, 1e9 / 8 / baseline.chip.scale_out_bandwidth), *known, strict=True)
    gbit = float(f"{1 / np.interp(measured_s, times, slowness):.2g}")
    (plan,) = baseline.with_each([{"cluster": {"scale_out_gbit_per_chip": gbit}}])
    return (
        [_Guess("network", f"a network of {gbit:g} Gbit/s a chip", plan, _ANY_SPEED_HANDICAP)] if plan else []
    )


def single_changes(baseline: Baseline, measured_s: float) -> list[Suspect]:
    """Those that give about the measured time, the closest first."""
    expected, slowdown = baseline.step_s, log(measured_s / baseline.step_s)
    causes, wordings, edits = zip(*_edits(baseline), strict=True)
    plans = zip(causes, wordings, baseline.with_each(edits), strict=True)
    guesses = [
        _Guess(cause, wording, plan, _COMMON_SPEED_HANDICAP * (cause == "network"))
        for cause, wording, plan in plans
        if plan
    ]
    guesses += _network_between(baseline, guesses, measured_s)
    guesses.sort(key=lambda each: each.miss(measured_s) + each.handicap)
    error = log(baseline.plan.estimate.step_time_range_s[1] / expected)
    suspects: dict[str, Suspect] = {}
    for guess in guesses:
        estimate = guess.plan.estimate
        # It must account for most of the gap, and leave no more than the estimate's own error.
        if guess.cause in suspects or guess.miss(measured_s) > min(1.5 * error, slowdown / 2):
            continue
        evidence = f"With {guess.wording}, a step would take {seconds(estimate.step_time_s)}."
        too_large = baseline.plan.estimate.fits and not estimate.fits
        if too_large:
            evidence += " But it should then have run out of memory."
        cost = min(estimate.step_time_s, measured_s) - expected
        close = guess.miss(measured_s) <= (0.02 if too_large else error)
        suspects[guess.cause] = suspect(guess.cause, "likely" if close else "possible", evidence, cost)
    return list(suspects.values())


def unseen_causes(baseline: Baseline, measured_s: float) -> Iterator[Suspect]:
    """Causes that no change to a job stands for, and that a step time cannot rule out."""
    gap = measured_s - baseline.step_s
    yield suspect(
        "data-loading", "possible", f"A wait of {seconds(gap)} for each batch would explain it.", gap
    )
    if baseline.job.cluster.chips > 1:
        evidence = (
            f"One chip at {baseline.step_s / measured_s:.0%} of its speed would hold up all the others."
        )
        yield suspect("slow-rank", "possible", evidence, gap)


def overhead_text(plan: Plan) -> str:
    estimate = plan.estimate
    if estimate.bottleneck == "compute":
        return ""
    lost = asdict(estimate.breakdown_s)[estimate.bottleneck]
    return (
        f"{lost / estimate.step_time_s:.0%} of the expected step is {BREAKDOWN_LABELS[estimate.bottleneck]}."
    )


def switches_left_off(baseline: Baseline) -> Iterator[Suspect]:
    """Where the job itself says what makes it slow."""
    plans = baseline.with_each(edit for _, _, edit in _SWITCHED_OFF)
    for (cause, wording, _), plan in zip(_SWITCHED_OFF, plans, strict=True):
        if (
            plan
            and runs(baseline, plan.job)
            and baseline.step_s >= _BETTER_SWITCH * plan.estimate.step_time_s
        ):
            quicker = seconds(plan.estimate.step_time_s)
            evidence = f"The job does not have {wording}, with which a step should take {quicker}."
            saved = baseline.step_s - plan.estimate.step_time_s
            yield suspect(cause, "likely", evidence, saved, fix=how_to_reach(baseline, plan.job))


def layout_findings(baseline: Baseline) -> tuple[list[Suspect], list[str]]:
    """A suspect if another layout is much faster, and else a note if one is somewhat faster."""
    better, fix = faster_plan(baseline) or (baseline.plan, "")
    if (gain := baseline.step_s / better.estimate.step_time_s) < _WORTH_A_NOTE:
        return [], []
    evidence = (
        f"Another layout should take {seconds(better.estimate.step_time_s)} a step, against "
        f"{seconds(baseline.step_s)} for this one: {layout_text(better.job)}."
    )
    if gain < BETTER_LAYOUT:
        return [], [f"{evidence} {fix}"]
    evidence = f"{evidence} {overhead_text(baseline.plan)}".strip()
    saved = baseline.step_s - better.estimate.step_time_s
    suspects = [suspect("layout", "likely", evidence, saved, fix=fix)]
    if baseline.plan.estimate.bottleneck == "launch":
        small = "A microbatch's kernels are so short that the GPU waits for the CPU to launch them."
        suspects.append(suspect("small-work", "likely", small, baseline.plan.estimate.breakdown_s.launch))
    return suspects, []
