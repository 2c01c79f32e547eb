"""Causes that can be read directly: from a log's lines, nccl-tests, or the MFU that a trainer reports."""

from collections.abc import Iterator, Sequence
from math import log

from meshplan.catalog.hardware import hardware_named, hardware_names, usual_flops
from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.result import Suspect
from meshplan.estimator.estimate import estimate_job
from meshplan.evidence.links import describe, is_far_below, specified_bandwidth
from meshplan.formatting import seconds
from meshplan.readers.log_clues import Clues
from meshplan.spec.profile import Link, Profile

_SETTLED_STEP = 10  # compiling before this step is warm-up
_MFU_SLACK = 1.1  # trainers' counts of FLOPs differ by this much, beyond the choices that we allow for
_USUAL_PEAKS = ("a100-80gb", "h100")  # those that scripts have as their default


def clue_suspects(clues: Clues, baseline: Baseline | None, gap_s: float | None) -> Iterator[Suspect]:
    """`gap_s` is what the step takes beyond the expected."""
    said = {name: f'The log says "{quote}"' for name, quote in clues.quotes.items()}
    if baseline is None or baseline.uses_network:
        # NCCL tries each transport in turn, so a failure counts only if no better one was then used.
        sockets = said.get("sockets") or ("rdma" not in said and said.get("no rdma device"))
        if sockets:
            evidence = f"{sockets}: traffic between nodes goes over TCP, not RDMA."
            yield suspect("network", "shown", evidence, gap_s)
        elif "no gpudirect" in said and "gpudirect" not in said:
            evidence = f"{said['no gpudirect']}: traffic between nodes is copied through the host."
            fix = "Load nvidia-peermem, use an NCCL after 2.22.3, and give each GPU its nearest network card."
            yield suspect("network", "shown", evidence, gap_s, fix=fix)
    if "retries" in said:
        evidence = f"{said['retries']}. Each retry frees the cache, and the GPU waits meanwhile."
        yield suspect("allocator", "shown", evidence, gap_s)
    if "attention" in said:
        yield suspect("attention-kernel", "shown", f"{said['attention']}, so a slower kernel runs.", gap_s)
    late = [step for step in clues.steps.get("recompiled", ()) if step > _SETTLED_STEP]
    if "recompile limit" in said:
        evidence = f"{said['recompile limit']}: torch.compile has given up on a function."
        yield suspect("recompilation", "shown", evidence, gap_s)
    elif len(late) >= 3 or len(clues.steps.get("recompiled", ())) >= 5:
        steps = clues.steps["recompiled"]
        evidence = f"{said['recompiled']} in {len(steps):,} steps, as late as step {steps[-1]:,}."
        yield suspect("recompilation", "shown", evidence, gap_s)


def crash_notes(clues: Clues) -> Iterator[str]:
    """How a run ended, where that is no matter of speed or of the chip's memory."""
    if "timeout" in clues.quotes:
        yield (
            "The log has an NCCL timeout: some rank never joined a collective. That is a hang, which step "
            "times do not show. Look for an earlier error in the other ranks' output."
        )
    if "sigkill" in clues.quotes:
        yield (
            "A process was killed with SIGKILL. That is often Linux, when the node's memory runs out; dmesg "
            "on that node will say."
        )


def link_suspects(links: Sequence[Link], baseline: Baseline) -> Iterator[Suspect]:
    chip, job = baseline.chip, baseline.job
    for cause, across in (("network", True), ("node-links", False)):
        slow = [link for link in links if is_far_below(link, chip) and (link.nodes > 1) == across]
        if not slow or (across and not baseline.uses_network):
            continue
        step_s = estimate_job(job, Profile(hardware=job.cluster.hardware_name, links=tuple(slow))).step_time_s
        evidence = (
            f"In nccl-tests, {describe(slow[0])}, against a specified "
            f"{specified_bandwidth(slow[0], chip) / 1e9:.3g}. "
            f"At that speed a step would take {seconds(step_s)}."
        )
        yield suspect(cause, "shown", evidence, step_s - estimate_job(job).step_time_s)


def mfu_suspects(reported: float, baseline: Baseline, measured_s: float) -> Iterator[Suspect]:
    """Trainers count half of the attention matrix, all of it or none. None of those is a wrong formula."""
    job, estimate, chip = baseline.job, baseline.plan.estimate, baseline.chip
    true, unmasked = (each * baseline.step_s / measured_s for each in (estimate.mfu, estimate.mfu_unmasked))
    peak = chip.peak_flops(job.workload.precision) or usual_flops(chip)
    six_n = 6 * job.model.active_params * job.workload.tokens / (measured_s * job.cluster.chips * peak)
    low, high = min(true, six_n), max(unmasked, six_n)

    def miss(factor: float) -> float:
        return max(log(low * factor / reported), log(reported / (high * factor)), 0.0)

    if min(miss(1.0), miss(peak / usual_flops(chip))) <= log(_MFU_SLACK):  # fp8 is often held to bf16's peak
        return
    reasons = {0.5: f"divides by the peak with sparsity, {2 * peak / 1e12:,.0f} TFLOP/s"}
    for name in (name for name in _USUAL_PEAKS if name in hardware_names()):
        reasons.setdefault(peak / usual_flops(hardware_named(name)), f"divides by the peak of {name}")
    reasons.setdefault(2.0, "halves a peak that was already dense")
    if job.layout.recompute == "full":
        reasons[4 / 3] = "counts recomputation as useful work"
    if job.model.moe:
        reasons[job.model.params / job.model.active_params] = "counts every expert, not only the active ones"
    factor = min(reasons, key=miss)
    known = miss(factor) <= log(_MFU_SLACK)
    evidence = (
        f"The reported MFU is {reported:.1%}, but this step time is {true:.1%} of the dense peak of "
        f"{peak / 1e12:,.0f} TFLOP/s. "
        + (
            f"It fits a formula that {reasons[factor]}."
            if known
            else "Check its FLOPs, its peak and the job."
        )
    )
    yield suspect("mfu-formula", "shown" if known else "likely", evidence)


def doubled_mfu(reported: float, baseline: Baseline) -> Iterator[Suspect]:
    """For an MFU that comes with no step time to check it by."""
    estimate = baseline.plan.estimate
    low, high = (each / baseline.step_s for each in estimate.step_time_range_s)
    if estimate.mfu * low <= 2 * reported <= estimate.mfu_unmasked * high:
        evidence = (
            f"Twice {reported:.1%} is about the expected {estimate.mfu:.1%}, as if the trainer divided by "
            "the datasheet's peak with sparsity, which is twice the dense peak. "
            "Give the step time or the tokens a second too, which settles it."
        )
        yield suspect("mfu-formula", "likely", evidence)
