"""From a job to torchtitan's options."""

from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import Draft, Exporter
from meshplan.launch_files.options import Options, Settings
from meshplan.launch_files.splits import split_of
from meshplan.spec.job import Job
from meshplan.trainers.torchtitan.attention import KERNEL_OF
from meshplan.trainers.torchtitan.model import config_module, lacks
from meshplan.trainers.torchtitan.releases import V0_1, V0_2, V0_3, Release
from meshplan.trainers.torchtitan.switches import ROTATIONS, CodeSwitches, backend_of, priced_kernel

MODULE = "planned_model"
SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zero-bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipe": "DualPipeV",
}
BF16_STATE = "fused_opt_states_bf16"
_TORCH = "torch 2.14"  # with 2.13, pipelines fail at once and other jobs after their first step
_PACKAGES = {
    "flex_flash": "flash-attn-4",
    "deepep": "DeepEP 2",
    "hybridep": "the hybrid-ep branch of DeepEP",
    **dict.fromkeys(("float8", "mxfp8", "nvfp4"), "torchao"),
}


def _chunks(job: Job, release: Release) -> dict[str, Any]:
    """torchtitan makes one or two chunks per rank by itself. More need a chunk size, or a list of chunks."""
    layout, split = job.layout, split_of(job)
    starts = [0, *accumulate(split)]
    if release.generation < V0_2:
        return {"chunk_layers": None, "split_points": tuple(f"layers.{at}" for at in starts[1:-1])}
    slots = job.model.layers + layout.first_stage_less + layout.last_stage_less
    each = ceil(slots / len(split))
    values = {"first_less": layout.first_stage_less, "last_less": layout.last_stage_less}
    if layout.vpp <= 2 or ceil(slots / each) == len(split):
        return values | {"chunks": None, "chunk_layers": each if layout.vpp > 2 else None}
    chunks = [[f"layers.{at}" for at in range(*ends)] for ends in pairwise(starts)]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head" if release.generation == V0_3 else "output"]
    return values | {"chunks": chunks, "chunk_layers": None}


def _layout(job: Job, release: Release) -> dict[str, Any]:
    layout, piped = job.layout, job.layout.pp > 1
    shard = layout.shard if layout.zero else 1
    pipeline = {
        "schedule": SCHEDULES[layout.schedule],
        "micro_batch": layout.micro_batch,
        "microbatches": job.microbatches,
        **_chunks(job, release),
    }
    return {
        "replicate": layout.dp // shard,
        "shard": shard,
        "reshard": "never" if layout.zero == 2 else "default",
        **{name: getattr(layout, name) for name in ("tp", "cp", "pp", "ep")},
        **({"etp": layout.etp} if job.model.moe else {}),
        **({"sp": layout.sp} if layout.tp > 1 else {}),
        **(pipeline if piped else dict.fromkeys(set(pipeline) - {"schedule"})),
        "batch": job.workload.global_batch,
        # A pipeline splits the local batch into its microbatches; without one, torchtitan accumulates.
        "local_batch": layout.micro_batch * (job.microbatches if piped else 1),
        "async_tp": job.stack.tp_overlap and layout.tp > 1,
    }


def _recomputation(job: Job, release: Release) -> dict[str, Any]:
    layout, some = job.layout, job.recipe.recompute_layers
    if some and release.generation < V0_3:
        return {
            "recompute": "selective",
            "selective": str(max(ceil(job.model.layers / layout.pp) // some, 1)),
        }
    return {"recompute": layout.recompute, **({"selective": "op"} if layout.recompute == "selective" else {})}


def _compilation(job: Job, release: Release) -> dict[str, Any]:
    """The loss is fused by compiling it. A chunked one is compiled when the model is."""
    model, loss = job.stack.compile, job.recipe.loss
    parts = ("model",) * model + ("loss",) * (loss == "fused" or (model and loss == "chunked"))
    if release.generation <= V0_1 or not parts:
        return {"compile": model}
    return {"compile": True, "compiled_parts": parts}


def settings_for(job: Job, options: Options) -> Settings:
    release, recipe, layout = Release.of(options), job.recipe, job.layout
    values = {
        **_layout(job, release),
        **_compilation(job, release),
        "no_graphs": recipe.cuda_graphs == "none",
        "offload": bool(recipe.offload),
        **({"no_loss_parallel": not recipe.loss_parallel} if layout.tp > 1 else {}),
        **({"rotation": ROTATIONS.get(recipe.cp_exchange or "")} if layout.cp > 1 else {}),
        **({"fp8_gather": recipe.fp8_weights} if job.workload.precision == "fp8" else {}),
        **(
            {"dispatcher": "deepep" if recipe.dispatcher == "deepep" else "standard"} if job.model.moe else {}
        ),
        **({"ep_overlap": recipe.ep_overlap} if layout.ep > 1 and layout.schedule == "dualpipe" else {}),
        **_recomputation(job, release),
    }
    return release.settings(values)


def write(job: Job) -> Draft:
    recipe, switches, release = job.recipe, CodeSwitches.of(job), Release(Options())
    release.set_defaults()
    has_master = recipe.master_weights == "fp32"
    numerics: dict[str, object] = {
        "seq_len": job.workload.seq_len,
        "compute_dtype": "float32" if job.workload.precision == "fp32" else "bfloat16",
        "stored_dtype": "float32" if has_master else "bfloat16",
        "optimizer_kernel": BF16_STATE if has_master and recipe.optimizer_state == "bf16" else "fused",
        "balance": recipe.routing == "balanced",
    }
    settings = {
        **release.settings(numerics),
        "--parallelism.spmd_backend": "partial_dtensor",  # the one that our tests run
        **settings_for(job, release.options),
        "--metrics.log_freq": 1,  # so that a short run gives `calibrate` enough steps
    }
    supply, rendezvous = scripts.rendezvous(job)
    packages = [_PACKAGES[value] for _, value in switches if value in _PACKAGES]
    packages += ["fla-core 0.5 (which fails with triton 3.9)"] * bool(job.model.linear_attention)
    notes = [f"As well as torchtitan, install {', '.join([_TORCH, *packages])}."]
    if (kernel := KERNEL_OF[switches.attention]) != priced_kernel(job):
        notes.append(f"It runs {kernel} attention. To estimate that, set stack.attention to {kernel}.")
    return Draft(
        environment=scripts.ALLOCATOR,
        prelude=[*rendezvous, 'export PYTHONPATH="$HERE${PYTHONPATH:+:$PYTHONPATH}"'],
        command=[
            scripts.torchrun(job),
            f"-m torchtitan.train --module {MODULE} --config planned",
            *scripts.flags(settings),
            '--hf_assets_path "${TOKENIZER:-./assets/hf}" --dataloader.dataset "${DATASET:-c4}"',
            f'--training.steps {scripts.STEPS} "$@"',
            f"activation-checkpoint:{job.layout.recompute}",
        ],
        files={f"{MODULE}.py": config_module(job.model, dict(switches))},
        supply={
            "TOKENIZER": "a folder with a Hugging Face tokenizer (default: ./assets/hf)",
            "DATASET": "a data set that torchtitan knows (default: c4)",
            **supply,
            **scripts.SUPPLY_STEPS,
        },
        notes=notes,
    )


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    alike: dict[str, Any] = {"stack.attention": backend_of(job), "recipe.sharded_by": None}
    if meaning["layout.zero"] == 2 and job.layout.pp > 1:  # it then keeps weights gathered at either stage
        alike["layout.zero"] = 3
    if meaning["layout.zero"] == 0:  # nothing is sharded
        alike["recipe.reduce_each_microbatch"] = None
    return meaning | alike


EXPORTER = Exporter(lacks, write, _canonical)
