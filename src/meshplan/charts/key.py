"""The key under a table of layouts: what its terms mean."""

from collections.abc import Sequence

from meshplan.search.describe import details_text
from meshplan.spec.job import Job

DEGREES = {
    "dp": "Data parallelism: the batch is split between this many copies of the model.",
    "tp": "Tensor parallelism: each weight matrix is split over this many chips.",
    "cp": "Context parallelism: each sequence is split over this many chips.",
    "pp": "Pipeline parallelism: the layers are split into this many stages.",
    "ep": "Expert parallelism: the experts are split over this many chips. It adds no chips of its own.",
    "etp": "Expert tensor parallelism: each expert is split over this many chips.",
}
# By the words that `details_text` uses.
SETTINGS = {
    "ZeRO": "What the data-parallel chips shard between them: 1 the optimizer state, 2 the gradients too, "
    "3 the weights too (FSDP).",
    "no sharding": "Every data-parallel chip holds all the weights, gradients and optimizer state.",
    "microbatch": "The sequences that a chip works on at once.",
    "schedule": "The order of the pipeline's forward and backward passes.",
    "chunks": "Interleaving: each stage takes turns between this many groups of layers, and so idles less.",
    "lighter": "The stage gives up layers, to make room for the embedding or the loss.",
    "heavier": "The stage takes extra layers.",
    "sequence parallelism": "Under tensor parallelism, the norms are split by token too, which saves memory.",
    "tp overlap": "Tensor-parallel traffic runs at the same time as the matmuls.",
    "recompute": "Activation checkpointing: activations are dropped, then computed again when needed.",
    "selective recomputation": "Activation checkpointing of only some of a layer's activations.",
    "sharded by": "The library that shards the model.",
    "gradient reduction": "Gradients are summed over the chips after each microbatch, not once in a step.",
    "fp8 weights": "Weights are stored and gathered in fp8.",
    "plain loss": "The loss holds all the logits, with fp32 copies of them.",
    "fused loss": "The loss holds all the logits, but only in 16 bits.",
    "chunked loss": "The loss works on a piece of the logits at a time, which takes least memory.",
    "loss parallel": "The loss keeps the vocabulary split over the tensor-parallel chips.",
    "fused kernels": "Norms, rotary embedding and gating each run as one kernel.",
    "dispatcher": "The code that carries tokens to their experts.",
    "expert kernels": "Grouped runs all experts in one matmul. Looped runs them one by one.",
    "ep overlap": "Expert traffic runs at the same time as another microbatch's arithmetic.",
    "CUDA graphs": "Recorded kernels are replayed with one launch, for parts of a layer or a whole pass.",
    "cp exchange": "How the context-parallel chips share keys and values.",
    "offload": "What waits in the host's RAM until it is needed.",
}
_FIGURES = {
    "MFU": "Model FLOPs utilisation: the model's own arithmetic, as a share of the chips' peak.",
    "GiB": "The memory that the fullest chip needs.",
    "80% interval": "The real figure should fall in this range four times out of five.",
}


def key_of(jobs: Sequence[Job]) -> dict[str, str]:
    """Each term that a table of these jobs shows, with its meaning."""
    used = [name for name in DEGREES if any(getattr(job.layout, name) > 1 for job in jobs)]
    shown = ", ".join(map(details_text, jobs))
    settings = {term: meaning for term, meaning in SETTINGS.items() if term in shown}
    return {name: DEGREES[name] for name in used} | settings | _FIGURES
