"""Why a run ran out of memory. A message's figures are from the moment of failure: the peak may be higher."""

from collections.abc import Iterator
from math import ceil

from meshplan.diagnosis.advice import cheapest_that_fits
from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.result import Certainty, Suspect
from meshplan.formatting import GIB, significant
from meshplan.readers.oom import OutOfMemory
from meshplan.readers.text import MIB
from meshplan.spec.job import Job

_RUNTIME_BYTES, _RUNTIME_SHARE = 2 * GIB, 0.05  # the most that the driver, NCCL and libraries usually take
_NOTABLE_SHARE = 0.05  # of the device; also the least that a fix must free
_CHUNKED_LOSS = "A chunked cross-entropy, such as Liger's, never holds all the logits."
_XLA_FRAGMENTATION = "Free large arrays before the step starts, and donate its arguments."


def size_text(size: float) -> str:
    return f"{significant(size / GIB)} GiB" if size >= GIB else f"{significant(size / MIB)} MiB"


def _is_size(requested: float, size: float) -> bool:
    """As far as a message tells: it prints two decimals, and the allocator rounds up to 2 MiB."""
    printed = 0.005 * (GIB if requested >= GIB else MIB)
    return -printed <= requested - size <= printed + 2 * MIB


def _as_logits(requested: float, job: Job) -> tuple[Certainty, str] | None:
    """Evidence that the failed allocation was the logits, allowing for a padded or split vocabulary."""
    layout, model = job.layout, job.model
    length = job.workload.seq_len // layout.cp
    padded = {ceil(model.vocab / step) * step for step in (1, 64, 128, 256, 128 * layout.tp)}
    for vocab in (vocab // split for split in (layout.tp, 1) for vocab in sorted(padded)):
        for tokens in (layout.micro_batch * length, layout.micro_batch * (length - 1)):
            for width, kind in ((4, "fp32"), (2, "16 bits")):
                if not _is_size(requested, tokens * vocab * width):
                    continue
                evidence = f"That is the size of the logits: {tokens:,} tokens × {vocab:,} classes in {kind}."
                if any(_is_size(requested, model.hidden * vocab * each) for each in (2, 4)):
                    evidence += " The embedding is as large; the traceback tells them apart."
                return "shown", evidence
    tokens = layout.micro_batch * length
    widest = 4 * max(tokens, model.hidden) * 2 * max(model.ffn, 2 * model.hidden)
    is_embedding = any(_is_size(requested, model.hidden * model.vocab * each) for each in (2, 4))
    if (
        job.stack.framework == "transformers"
        and widest < requested < 4 * tokens * model.vocab
        and not is_embedding
    ):
        return (
            "likely",
            "No other activation is that large: it fits the logits of a batch of shorter sequences.",
        )
    return None


def _is_attention_scores(requested: float, job: Job) -> bool:
    layout = job.layout
    scores = layout.micro_batch * job.model.heads // layout.tp * (job.workload.seq_len // layout.cp) ** 2
    # With short sequences, other tensors have the same size.
    long = job.workload.seq_len // layout.cp * job.model.heads > 8 * job.model.hidden
    return long and any(_is_size(requested, scores * width) for width in (2, 4))


def _held_by_others(failure: OutOfMemory) -> tuple[float, Certainty] | None:
    """The bytes of the device that other processes seem to hold, if any."""
    if failure.capacity is None or failure.free is None or failure.allocated is None:
        return None
    in_use, ours = failure.capacity - failure.free, failure.allocated + (failure.cached or 0)
    # In a container, our own process is listed as if it were another.
    own = failure.own_process or min(
        (each for each in failure.processes if each >= 0.99 * ours), default=None
    )
    if own is not None and (failure.own_process or own <= ours + _RUNTIME_BYTES + 0.1 * failure.capacity):
        return (in_use - own, "shown") if in_use - own >= GIB else None
    beyond = in_use - ours - _RUNTIME_BYTES - _RUNTIME_SHARE * failure.capacity
    certain = failure.processes or beyond > 0.1 * failure.capacity
    return (in_use - ours, "shown" if certain else "likely") if beyond > 0 else None


def _not_the_jobs_fault(failure: OutOfMemory) -> Iterator[Suspect]:
    requested, free, capacity = failure.requested or 0, failure.free or 0, failure.capacity or 0
    if (others := _held_by_others(failure)) and others[0] + free >= requested:
        held, certainty = others
        listed = failure.own_process or failure.processes
        holder = "Other processes hold" if listed else "Other processes, or libraries such as NCCL, hold"
        evidence = f"{holder} {size_text(held)} of the device's {size_text(capacity)}."
        yield suspect(
            "other-process", certainty if held >= _NOTABLE_SHARE * capacity else "possible", evidence
        )
    if failure.allowed and free >= requested:
        evidence = f"The process may use only {size_text(failure.allowed)}, and {size_text(free)} was free."
        yield suspect("memory-cap", "shown", evidence)
    if (cached := failure.cached or 0) > requested and cached >= min(GIB, _NOTABLE_SHARE * capacity):
        evidence = f"PyTorch held {size_text(cached)} unused, but no piece of it was large enough."
        yield suspect(
            "fragmentation", "shown" if cached >= _NOTABLE_SHARE * capacity else "possible", evidence
        )
    if failure.where == "xla" and 0 < requested <= free:
        evidence = f"{size_text(free)} was free, but no piece of it was large enough."
        yield suspect("fragmentation", "shown", evidence, fix=_XLA_FRAGMENTATION)


def _too_large_text(failure: OutOfMemory, baseline: Baseline | None) -> str:
    sentences = []
    if failure.needed and failure.capacity:
        sentences.append(f"The program needs {size_text(failure.needed)} of {size_text(failure.capacity)}.")
    elif failure.allocated is not None and failure.capacity:
        need = failure.allocated + (failure.requested or 0)
        sentences.append(
            f"Tensors needed at least {size_text(need)}, on a device of {size_text(failure.capacity)}."
        )
    if baseline:
        memory = baseline.plan.estimate.memory
        sentences.append(
            f"The job is expected to need {memory.allocated_gib:.1f} GiB for tensors, and "
            f"{memory.reserved_gib:.1f} with the allocator's cache, of {memory.capacity_gib:.1f} usable."
        )
        if failure.where == "pytorch" and 0 < (failure.capacity or 0) < 0.85 * baseline.chip.hbm_bytes:
            sentences.append(
                "The device is smaller than the job's chip, so correct the job's hardware first."
            )
        elif memory.verdict == "fits":
            sentences.append("So the run differs from the job, or keeps tensors from one step to the next.")
    return " ".join(sentences) or "The message gives no figures that point elsewhere."


def _host(failure: OutOfMemory) -> Suspect:
    if failure.resident:
        seen = f"The kernel killed a process that held {size_text(failure.resident)}."
    else:
        seen = "An allocation failed on the host." if failure.requested else "A process was killed."
    certain = failure.resident or failure.requested
    if certain:
        return suspect("host-memory", "shown", f"{seen} The node's memory ran out, not the chip's.")
    return suspect("host-memory", "likely", f"{seen} Linux does that when the node's memory runs out.")


def memory_suspects(failure: OutOfMemory, baseline: Baseline | None) -> list[Suspect]:
    if failure.where == "host":
        return [_host(failure)]
    if failure.where == "vmem":
        return [suspect("kernel-scratch", "shown", "One kernel's scratch space, vmem, ran out. HBM did not.")]
    if failure.absurd:
        return [suspect("corrupt-size", "shown", "No tensor needs over an exabyte, so its size is corrupt.")]
    suspects = list(_not_the_jobs_fault(failure))
    excused = any(each.certainty != "possible" for each in suspects)
    if excused and (baseline is None or baseline.plan.estimate.fits):
        return suspects
    fix, size = "", failure.largest_buffer or failure.requested
    if baseline:
        lacked = (failure.requested or 0) - (failure.free or 0)
        lacked = failure.needed - failure.capacity if failure.needed and failure.capacity else lacked
        least_gib = max(lacked, _NOTABLE_SHARE * baseline.chip.hbm_bytes) / GIB
        logits = _as_logits(size, baseline.job) if size and size >= 0.01 * baseline.chip.hbm_bytes else None
        fix = cheapest_that_fits(baseline, least_gib, through_loss=bool(logits))
        asked = f"The {'largest buffer' if failure.largest_buffer else 'request'} is {size_text(size or 0)}."
        if size and _is_attention_scores(size, baseline.job):
            evidence = f"{asked} That is the size of the attention scores, which a fused kernel never stores."
            suspects.append(suspect("attention-kernel", "shown", evidence))
        elif logits:
            suspects.append(
                suspect("logits", logits[0], f"{asked} {logits[1]}", fix=f"{fix} {_CHUNKED_LOSS}")
            )
    sure = failure.needed or failure.allocated or (baseline and not baseline.plan.estimate.fits)
    certainty: Certainty = (
        "shown" if sure and not any(each.certainty != "possible" for each in suspects) else "likely"
    )
    return [*suspects, suspect("too-large", certainty, _too_large_text(failure, baseline), fix=fix)]


def memory_summary(failure: OutOfMemory) -> str:
    where = "host memory" if failure.where == "host" else "memory"
    asked = f" when it asked for {size_text(failure.requested)}" if failure.requested else ""
    free = f", with {size_text(failure.free)} free" if failure.requested and failure.free is not None else ""
    return f"The run ran out of {where}{asked}{free}."
