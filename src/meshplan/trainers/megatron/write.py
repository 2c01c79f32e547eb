"""A job as a command for Megatron-LM's pretrain_gpt.py."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import Draft, Exporter
from meshplan.launch_files.options import Settings
from meshplan.launch_files.splits import split_of
from meshplan.spec.job import Job
from meshplan.trainers.megatron import activations, chips, experts, kernels, numerics
from meshplan.trainers.megatron.layout import layout_settings
from meshplan.trainers.megatron.read_shape import lacks
from meshplan.trainers.megatron.shape import LAYERS_MODULE, has_idle_chunks, own_layer, shape_settings

Part = Callable[[Job], Settings]
# The flags of each switch, by the recipe's key.
SWITCH_SETTINGS: dict[str, tuple[Part, ...]] = {
    "fp8_weights": (numerics.weight_settings,),
    "offload": (numerics.offload_settings, activations.offload_settings),
    "loss": (kernels.loss_settings,),
    "fused_kernels": (kernels.fusion_settings,),
    "cp_exchange": (kernels.exchange_settings,),
    "cuda_graphs": (kernels.graph_settings,),
    "dispatcher": (experts.dispatcher_settings,),
    "expert_kernels": (experts.kernel_settings,),
    "ep_overlap": (experts.overlap_settings,),
}
_MIXER_LIBRARIES = {
    "mamba": "mamba-ssm, causal-conv1d",
    "linear_attention": "flash-linear-attention",
    "sparse": "tilelang, fast-hadamard-transform",
}
_ALWAYS: Settings = {
    "--transformer-impl": "transformer_engine",
    "--attention-dropout": 0.0,
    "--hidden-dropout": 0.0,
    "--manual-gc": True,  # so that all ranks pause at the same step
    "--manual-gc-interval": 100,
}


def merged(job: Job, *parts: Part) -> Settings:
    """A flag whose value is False is to be absent."""
    return {flag: None if value is False else value for part in parts for flag, value in part(job).items()}


def _settings(job: Job) -> Settings:
    return merged(
        job,
        lambda job: shape_settings(job.model, job.workload.seq_len) | {"--seq-length": job.workload.seq_len},
        layout_settings,
        activations.recompute_settings,
        numerics.precision_settings,
        numerics.optimizer_settings,
        numerics.gradient_settings,
        kernels.attention_settings,
        *(part for parts in SWITCH_SETTINGS.values() for part in parts),
        *[experts.routing_settings] * bool(job.model.moe),
        lambda job: _ALWAYS | {"--init-model-with-meta-device": job.layout.zero == 3},
    )


def _own_module(job: Job) -> dict[str, str]:
    if not own_layer(job.model):
        return {}
    return {f"{LAYERS_MODULE}.py": (files(__package__) / "layers.tmpl").read_text(encoding="utf-8")}


def write(job: Job) -> Draft:
    if figures := chips.mi250_die_figures(chip_of(job.cluster)):
        overrides = " ".join(f"--override {name}={figure:.0f}" for name, figure in figures.items())
        raise InputError(
            "Megatron sees each MI250X as two GPUs of 64 GiB, so a layout of whole chips cannot be launched. "
            f"Plan for those GPUs: --chips {2 * job.cluster.chips} {overrides}.",
            field="cluster.hardware",
        )
    settings = _settings(job)
    supply, rendezvous = scripts.rendezvous(job)
    model, module = job.model, _own_module(job)
    libraries = ", ".join(
        ["Transformer Engine", *experts.libraries(job), *numerics.libraries(job)]
        + [name for key, name in _MIXER_LIBRARIES.items() if getattr(model, key)]
    )
    program = "pretrain_hybrid.py" if model.mamba else "pretrain_gpt.py"
    return Draft(
        files=module,
        environment={name: value for name, value in settings.items() if name.isupper()} | scripts.ALLOCATOR,
        prelude=[
            *rendezvous,
            *['export PYTHONPATH="$HERE${PYTHONPATH:+:$PYTHONPATH}"'] * bool(module),
            'if [ -n "${DATA_PATH:-}" ]; then',
            '  DATA=(--data-path "$DATA_PATH" --split 990,9,1',
            '    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "${TOKENIZER:?}")',
            "else",
            '  echo "DATA_PATH is unset: training on mock data." >&2',
            "  DATA=(--mock-data --tokenizer-type NullTokenizer)",
            "fi",
        ],
        command=[
            scripts.torchrun(job),
            f'"${{MEGATRON_DIR:-.}}/{program}"',
            *scripts.flags(settings),
            f"--lr 3e-4 --train-iters {scripts.STEPS} --eval-interval 1000 --eval-iters 0",
            "--log-interval 1 --log-throughput",
            '"${DATA[@]}" "$@"',
        ],
        supply={
            "MEGATRON_DIR": f"a checkout of Megatron-LM, with {libraries} installed (default: .)",
            "DATA_PATH": "the prefix of your preprocessed data (default: mock data)",
            "TOKENIZER": "a Hugging Face tokenizer, if DATA_PATH is set",
            **supply,
            **scripts.SUPPLY_STEPS,
        },
    )


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    same: dict[str, Any] = {"recipe.offload_share": activations.offloaded_layers(job)}
    if (job.recipe.recompute_layers or 0) // job.layout.vpp >= max(split_of(job)):
        same["recipe.recompute_layers"] = None
    if has_idle_chunks(job.model, job.workload.seq_len):
        same["model.traits"] = tuple(trait for trait in job.model.traits if trait != "chunked_window")
    return meaning | same


EXPORTER = Exporter(lacks, write, _canonical)
