"""The key under a table of layouts: what each of its short words means."""

from collections.abc import Sequence

from meshplan.search.describe import details_text
from meshplan.spec.job import Job
from meshplan.spec.recipe import SWITCHES, Recipe

DEGREES = {
    "dp": "Data parallelism: the batch is split between this many copies of the model.",
    "tp": "Tensor parallelism: each weight matrix is split over this many chips.",
    "cp": "Context parallelism: each sequence is split over this many chips.",
    "pp": "Pipeline parallelism: the layers are split into this many stages.",
    "ep": "Expert parallelism: each layer's experts are dealt out to this many of the same chips.",
    "etp": "Expert tensor parallelism: each expert is split over this many chips.",
}
ZERO = (
    "What the data-parallel chips shard between them: 0 nothing, 1 the optimizer state, "
    "2 the gradients too, 3 the weights too (FSDP)."
)
MICROBATCH = "Microbatch: the sequences that a chip works on at once."
TP_OVERLAP = "Tensor-parallel traffic runs at the same time as the matmuls."
_SCHEDULE = "The pipeline's schedule: the order of its forward and backward passes."
_CHUNKS = " With ×N, each stage works as N smaller chunks, and so idles less."
_ENDS = "Layers taken off the first and the last stage, to make room for the embedding and the loss."
RECOMPUTE = "Activation checkpointing: activations are dropped, and computed again in the backward pass."
_FIGURES = {
    "MFU": "Model FLOPs utilisation: the model's own arithmetic, as a share of the chips' peak.",
    "GiB": "The memory that the fullest chip needs.",
    "80% interval": "The real figure should fall in this range four times out of five.",
}


def _terms(job: Job) -> dict[str, str]:
    layout = job.layout
    terms = {name: meaning for name, meaning in DEGREES.items() if getattr(layout, name) > 1}
    if layout.dp * layout.cp > 1:
        terms["zero"] = ZERO
    terms["mb"] = MICROBATCH
    if layout.pp > 1:
        terms[layout.schedule] = _SCHEDULE + _CHUNKS if layout.vpp > 1 else _SCHEDULE
    if layout.first_stage_less or layout.last_stage_less:
        terms["ends"] = _ENDS
    if layout.tp > 1 and not layout.sp:
        terms["no sp"] = "No sequence parallelism: every tensor-parallel chip runs the norms on all tokens."
    if layout.tp > 1 and job.stack.tp_overlap:
        terms["tp overlap"] = TP_OVERLAP
    if layout.recompute != "none":
        terms["recompute"] = RECOMPUTE
    shown = details_text(job)
    for name in SWITCHES:
        if (term := name.replace("_", " ")) in shown:
            terms[term] = Recipe.model_fields[name].description or ""
    return terms


def key_of(jobs: Sequence[Job]) -> dict[str, str]:
    """Each term that a table of these jobs shows, with its meaning. The degrees come first."""
    terms = {term: meaning for job in jobs for term, meaning in _terms(job).items()}
    return {name: terms[name] for name in DEGREES if name in terms} | terms | _FIGURES
