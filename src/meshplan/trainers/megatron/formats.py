"""Megatron-LM's pretrain_gpt.py and its flags."""

import re
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import (
    ConfigFormat,
    Draft,
    Exporter,
    Invocation,
    Reading,
    batch_of,
    data_parallel,
)
from meshplan.launch_files.options import Options, Settings, key_of
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.megatron.shape import lacks, read_model, shape_settings
from meshplan.trainers.megatron.stages import read_stages, stage_settings

_DEGREES = {
    "tp": "--tensor-model-parallel-size",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "ep": "--expert-model-parallel-size",
}
_ETP, _COPIES = "--expert-tensor-parallel-size", "--num-distributed-optimizer-instances"
_STRATEGY, _CONNECTIONS = "--data-parallel-sharding-strategy", "CUDA_DEVICE_MAX_CONNECTIONS"
_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_FSDP_ONLY = ("--use-megatron-fsdp", "--use-custom-fsdp", "--use-torch-fsdp2", _STRATEGY)
_KERNELS = {"naive": "unfused", "flash2": "flash", "flash3": "fused"}
_MODULES = "--recompute-modules"
_AMPERE = 2020  # grouped matmuls need it
_DEEPEP_RANKS = {2, 4, *range(8, 161, 8)}
_HARMLESS = re.compile(
    r"^(data-(path|args|cache|impl)|(train|valid|test)-(data|iters|samples)|split$|mock-data|tokenizer|tiktoken"
    r"|vocab-(file|extra)|merge-file|make-vocab|num-(workers|dataset)|dataloader|no-(mmap|create-attention)"
    r"|(min-|decoupled-)?lr|override-opt|weight-decay|clip-grad|adam-|init-me|seed|(no-)?(load|save)|ckpt|dist-ckpt"
    r"|auto-detect|async-save|finetune|pretrained|use-(dist-ckpt|checkpoint|mcore|flash-attn|rope|cpu-init)|eval-"
    r"|exit-|(no-)?log-|tensorboard|wandb|timing|distributed-(backend|timeout)|rotary|rope|yarn|mscale"
    r"|norm-epsilon|layernorm-eps|max-position|no-position|apply-layernorm|(no-)?check-for|manual-gc|trust-remote"
    r"|(initial-|min-)?loss-scale|hysteresis|attention-softmax|no-masked-softmax|accumulate-allreduce|eod-mask"
    r"|calculate-per-token|moe-(aux|z-loss|per-layer|router-(?!topk$))|mtp-loss|fp8-(amax|margin|inter|recipe)"
    r"|init-model|squared-relu|openai-gelu|enable-experimental|ddp-|profile|no-gradient-accumulation-fusion|CUDA)"
)


def _cheap_modules(model: Model, chip: Hardware) -> tuple[str, ...] | None:
    """What selective recomputation redoes in a model with experts. Elsewhere it is the attention core."""
    if model.moe is None:
        return None
    return ("layernorm", *["moe_act"] * (chip.year >= _AMPERE), *["mla_up_proj"] * bool(model.mla))


def layout_settings(job: Job) -> Settings:
    layout, overlap = job.layout, job.stack.dp_overlap
    full, fsdp = layout.recompute == "full", layout.zero >= 2
    settings: Settings = {
        **{flag: getattr(layout, name) for name, flag in _DEGREES.items() if name != "ep" or job.model.moe},
        _ETP: layout.etp if job.model.moe else None,
        "--sequence-parallel": layout.sp and layout.tp > 1,
        "--tp-comm-overlap": job.stack.tp_overlap and layout.tp > 1,
        **stage_settings(job),
        "--micro-batch-size": layout.micro_batch,
        "--global-batch-size": job.workload.global_batch,
        "--recompute-granularity": layout.recompute != "none" and layout.recompute,
        "--recompute-method": full and "uniform",
        "--recompute-num-layers": full and 1,
        _MODULES: _cheap_modules(job.model, chip_of(job.cluster))
        if layout.recompute == "selective"
        else None,
        **dict.fromkeys(("--recompute-activations", "--checkpoint-activations")),
        "--use-distributed-optimizer": layout.zero > 0,
        _COPIES: layout.zero > 0 and layout.shard < layout.dp and layout.dp // layout.shard,
        **dict.fromkeys(_FSDP_ONLY),
        "--overlap-grad-reduce": overlap,
        "--overlap-param-gather": overlap and layout.zero > 0,
        _CONNECTIONS: None if fsdp else 1,
    }
    if fsdp:
        strategy = list(_STRATEGIES)[layout.zero]
        settings |= {"--use-megatron-fsdp": True, _STRATEGY: strategy, "--ckpt-format": "fsdp_dtensor"}
    return {flag: None if value is False else value for flag, value in settings.items()}


def _assumed(model: Model, chip: Hardware) -> Settings:
    """What every estimate takes for granted."""
    settings: Settings = {
        "--transformer-impl": "transformer_engine",
        "--cross-entropy-loss-fusion": True,
        "--attention-dropout": 0.0,
        "--hidden-dropout": 0.0,
    }
    if model.moe:
        settings |= {"--moe-grouped-gemm": chip.year >= _AMPERE or None, "--moe-permute-fusion": True}
    return settings


def _dispatcher(job: Job, chip: Hardware) -> Settings:
    fast = chip.vendor == "nvidia" and chip.fabric == "switch" and chip.year >= 2023
    ranks, in_rack = job.layout.ep * job.layout.etp, chip.scale_up_domain > 8
    if not (
        fast and job.layout.ep > 1 and job.workload.precision in ("bf16", "fp8") and ranks in _DEEPEP_RANKS
    ):
        return {"--moe-token-dispatcher-type": "alltoall"}
    return {
        "--moe-token-dispatcher-type": "flex",
        "--moe-flex-dispatcher-backend": "hybridep" if in_rack else "deepep",
        "--moe-router-dtype": "fp32",
    }


def write(job: Job) -> Draft:
    model, chip, precision = job.model, chip_of(job.cluster), job.workload.precision
    spread = layout_settings(job)
    settings: Settings = {
        **shape_settings(model, job.workload.seq_len),
        "--seq-length": job.workload.seq_len,
        **spread,
        "--cp-comm-type": "all_gather"
        if model.window_layers and job.layout.cp > 1
        else None,  # rings lack windows
        "--bf16": precision in ("bf16", "fp8") or None,
        "--fp16": precision == "fp16" or None,
        "--fp8-format": "hybrid" if precision == "fp8" else None,
        "--fp8-recipe": "tensorwise" if precision == "fp8" else None,
        "--grad-reduce-in-bf16": job.stack.bf16_gradients or None,
        "--attention-backend": _KERNELS.get(job.stack.attention or ""),
        "--flash-attention-version": 2 if job.stack.attention == "flash2" else None,
        "--init-model-with-meta-device": job.layout.zero == 3 or None,
        **_assumed(model, chip),
        **(_dispatcher(job, chip) if model.moe else {}),
    }
    supply, meeting = scripts.meeting_place(job)
    libraries = "Transformer Engine" + " and DeepEP" * ("--moe-flex-dispatcher-backend" in settings)
    return Draft(
        environment={_CONNECTIONS: spread[_CONNECTIONS], **scripts.ALLOCATOR},
        prelude=[
            *meeting,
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
            '"${MEGATRON_DIR:-.}/pretrain_gpt.py"',
            *scripts.flags(settings),
            f"--lr 3e-4 --train-iters {scripts.STEPS} --eval-interval 1000 --eval-iters 0 --log-throughput",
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


def _read_sharding(options: Options, dp: int) -> dict[str, int]:
    zero = int(options.present("--use-distributed-optimizer"))
    strategy = options.choice(_STRATEGY, _STRATEGIES)
    if options.present("--use-megatron-fsdp") or options.present("--use-custom-fsdp"):
        zero = 3 if strategy is None else strategy
    if options.present("--use-torch-fsdp2"):
        zero = 2 if options.present("--torch-fsdp2-no-reshard-after-forward") else 3
    copies = options.count(_COPIES)
    if dp % copies:
        raise InputError(f"{_COPIES} is {copies}, which does not divide dp {dp}. Use one that does.")
    return {"zero": zero, "shard": dp // copies}


def _read_recompute(options: Options, layers_each: int, notes: list[str]) -> str:
    recompute = (
        options.choice("--recompute-granularity", {"full": "full", "selective": "selective"}) or "none"
    )
    method, layers = options.text("--recompute-method"), options.whole("--recompute-num-layers") or 1
    if recompute == "full" and method == "block" and layers < layers_each:
        notes.append(
            f"It recomputes {layers} of {layers_each} layers in a chunk; all of them are priced as such."
        )
    if options.present("--checkpoint-activations"):  # older releases' name for full recomputation
        return "full"
    return "selective" if options.present("--recompute-activations") else recompute


def _read_stack(options: Options, sp: bool) -> dict[str, Any]:
    kernels = dict.fromkeys(("auto", "flash")) | {
        "fused": "flash3",
        "unfused": "naive",
        "local": "naive",
    }
    attention = options.choice("--attention-backend", kernels)
    options.accept("--overlap-param-gather")
    return {
        "attention": "flash2" if options.whole("--flash-attention-version") == 2 else attention,
        "tp_overlap": options.present("--tp-comm-overlap") and sp,
        "dp_overlap": options.present("--overlap-grad-reduce"),
        "bf16_gradients": options.present("--grad-reduce-in-bf16"),
    }


def _note_assumptions(options: Options, model: Model, chip: Hardware, notes: list[str]) -> None:
    wanted = _assumed(model, chip)
    dispatcher = options.peek("--moe-token-dispatcher-type")
    if model.moe and dispatcher not in ("alltoall", "flex"):
        wanted["--moe-token-dispatcher-type"] = "alltoall"
    for flag in ("--attention-dropout", "--hidden-dropout"):
        if re.fullmatch(r"0*\.?0*", options.peek(flag) or "-"):
            wanted[flag] = options.peek(flag)
    lacking = [
        " ".join(filter(None, [each.option, each.new]))
        for each in options.changes_to(wanted)
        if each.new is not None
    ]
    if lacking:
        notes.append(f"The estimate assumes flags that the script lacks: {', '.join(lacking)}.")
    options.accept(
        *wanted, "--moe-token-dispatcher-type", "--moe-flex-dispatcher-backend", "--moe-enable-deepep"
    )


def _selective_meaning(options: Options, model: Model, chip: Hardware, notes: list[str]) -> str:
    priced = _cheap_modules(model, chip) or ("core_attn",)
    asked = set(options.values.get(key_of(_MODULES)) or ["core_attn"])
    if asked <= {"core_attn", *priced}:
        options.accept(_MODULES)
    if model.moe and asked == {"core_attn"} and options.peek("--attention-backend") != "unfused":
        notes.append(
            "It recomputes only the attention core, which a fused kernel never keeps, so it is priced "
            f"as no recomputation. To save memory, add {_MODULES} {' '.join(priced)}."
        )
        return "none"
    if model.moe and set(priced) - asked:
        notes.append(f"Its selective recomputation is priced as {_MODULES} {' '.join(priced)}.")
    return "selective"


def read(call: Invocation) -> Reading:
    defaults = dict.fromkeys((*_DEGREES.values(), _COPIES), 1) | {"--transformer-impl": "transformer_engine"}
    options, given, notes = Options(defaults), call.given, list[str]()
    options.add_flags(call.words[call.program_at() :])
    options.add_document({_CONNECTIONS: call.variables.get(_CONNECTIONS)})
    stated = read_model(options, given, notes)
    model = given.model or stated
    assert model is not None
    degrees, chips = {name: options.count(flag) for name, flag in _DEGREES.items()}, call.chip_count()
    dp = data_parallel(chips, degrees["tp"] * degrees["cp"] * degrees["pp"])
    stages = read_stages(options, model.layers, degrees["pp"], notes)
    micro_batch = options.count("--micro-batch-size", flag="--micro-batch", given=given.micro_batch)
    sp = options.present("--sequence-parallel") and degrees["tp"] > 1
    layout = {
        **degrees,
        **stages,
        **_read_sharding(options, dp),
        "etp": options.whole(_ETP) or degrees["tp"],
        "sp": sp,
        "micro_batch": micro_batch,
        "recompute": _read_recompute(
            options, model.layers // degrees["pp"] // int(stages.get("vpp", 1)), notes
        ),
    }
    half = [name for name in ("bf16", "fp16") if options.present(f"--{name}")]
    workload = {
        "seq_len": options.count("--seq-length", flag="--seq-len", given=given.seq_len),
        "global_batch": batch_of(options, "--global-batch-size", given, dp * micro_batch),
        "precision": "fp8" if options.text("--fp8-format") else half[0] if half else "fp32",
    }
    if options.peek("--optimizer") == "adam":
        options.accept("--optimizer")
    if options.peek("--cp-comm-type") == ("all_gather" if model.window_layers else "p2p"):
        options.accept("--cp-comm-type")
    _note_assumptions(options, model, call.chip, notes)
    if layout["recompute"] == "selective":
        layout["recompute"] = _selective_meaning(options, model, call.chip, notes)
    return Reading(stated, {"chips": chips}, workload, layout, _read_stack(options, sp), options, notes)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    names = {key_of(word.partition("=")[0]) for word in words if word.startswith("--")}
    own = {"num-layers", "hidden-size", "seq-length", "micro-batch-size", *map(key_of, _DEGREES.values())}
    return len(names & own) >= 2 or any(
        re.search(r"(^|/)pretrain_(gpt|mamba)\.py$", word) for word in words[1:]
    )


FORMATS = (
    ConfigFormat(
        "Megatron", "megatron", _recognises, read, lambda job, _: layout_settings(job), _HARMLESS, priority=50
    ),
)
EXPORTER = Exporter(lacks, write)
