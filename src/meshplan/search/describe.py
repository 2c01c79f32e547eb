"""Layouts in words."""

from meshplan.spec.job import Job


def degrees_text(job: Job) -> str:
    layout = job.layout
    degrees = [(key, getattr(layout, key)) for key in ("dp", "tp", "cp", "pp", "ep", "etp")]
    return " ".join(f"{key}{degree}" for key, degree in degrees if degree > 1) or "one chip"


def details_text(job: Job) -> str:
    """All of a layout but its degrees."""
    layout, words = job.layout, []
    if layout.dp * layout.cp > 1:
        hybrid = layout.zero > 0 and layout.shard < layout.dp
        words.append(f"zero{layout.zero}" + (f" over {layout.shard}" if hybrid else ""))
    words.append(f"mb{layout.micro_batch}")
    if layout.pp > 1:
        looped = layout.vpp > 1 and layout.schedule in ("interleaved", "zero-bubble")
        words.append(layout.schedule + (f"×{layout.vpp}" if looped else ""))
        if layout.first_stage_less or layout.last_stage_less:
            words.append(f"ends {-layout.first_stage_less:+}/{-layout.last_stage_less:+}".replace("+0", "0"))
    if layout.tp > 1:
        words += ["no sp"] * (not layout.sp) + ["tp overlap"] * job.stack.tp_overlap
    if layout.recompute != "none":
        words.append(f"{layout.recompute} recompute")
    return ", ".join(words)


def layout_text(job: Job) -> str:
    return f"{degrees_text(job)}, {details_text(job)}"
