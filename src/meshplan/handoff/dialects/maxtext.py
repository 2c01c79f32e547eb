"""MaxText's YAML and its key=value arguments."""

import re
from math import gcd, prod
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError, shown
from meshplan.handoff import scripts
from meshplan.handoff.dialect import Dialect, Draft, Invocation, Reading
from meshplan.handoff.dialects.maxtext_shape import lacks, read_shape, shape_settings
from meshplan.handoff.meaning import preset_called
from meshplan.handoff.options import Options, Settings
from meshplan.handoff.shell.unknown import known_part
from meshplan.spec.columns import Layouts
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.maxtext import devices_per_chip, per_device_batch

CONFIG = "maxtext.yml"
_AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor")  # in the order in which they cross slices
_LIKE = {"fsdp_transpose": "fsdp", "tensor_sequence": "tensor", "sequence": "context"}
_BATCH, _ACCUMULATION = "per_device_batch_size", "gradient_accumulation_steps"
_MICROBATCHES, _STAGE_LAYERS = "num_pipeline_microbatches", "num_layers_per_pipeline_stage"
# MaxText reads a policy of "none" as no policy, and then recomputes everything. This one keeps every matmul.
_POLICIES = {"none": "minimal_with_context", "selective": "minimal", "full": "full"}
_RENAMED = {
    "deepseek2-16b": "deepseek-v2-lite",
    "deepseek2-236b": "deepseek-v2",
    "deepseek3-671b": "deepseek-v3",
    "deepseek3.2-671b": "deepseek-v3.2",
    "kimi-k2-1t": "kimi-k2",
    "llama3-405b": "llama-3.1-405b",
    "llama3.3-70b": "llama-3.1-70b",
    "llama4-17b-16e": "llama-4-scout",
    "llama4-17b-128e": "llama-4-maverick",
}
_DEFAULTS: Settings = {
    **{f"{network}_{axis}_parallelism": 1 for network in ("ici", "dcn") for axis in (*_AXES, *_LIKE)},
    "ici_fsdp_parallelism": -1,
    "dcn_data_parallelism": -1,
    _BATCH: 12.0,
    _ACCUMULATION: 1,
    _STAGE_LAYERS: 1,
    "max_target_length": 2048,
    "remat_policy": "full",
}
_HARMLESS = re.compile(
    r"^(base-(config|output)|run-name|steps|dataset|hf-|grain|tokeniz|train-|eval-|log-|metrics|gcs|profil|upload"
    r"|learning-rate|warmup|adam|gradient-clip|enable-(checkpoint|dropout|goodput|tensorb)|async-|checkpoint"
    r"|load-|save-|skip-|monitor|jax-|hardware|override-model|reuse-example|packing|rope|normaliz|use-iota|sa-block"
    r"|max-position|original-max|beta-|mscale|routed-s|norm-topk|compile-topology|num-slices|use-qwix"
    r"|dump-)"
)


def layout_settings(job: Job) -> Settings:
    layout, slices, cores = job.layout, job.cluster.slices or 1, devices_per_chip(chip_of(job.cluster))
    shard, piped = layout.shard if layout.zero else 1, layout.pp > 1
    sizes = (layout.dp // shard, layout.pp, shard * cores // layout.ep, layout.ep, layout.cp, layout.tp)
    within, across = {}, {}
    for axis, size in zip(_AXES, sizes, strict=True):
        part = gcd(size, slices)
        within[f"ici_{axis}_parallelism"], across[f"dcn_{axis}_parallelism"] = size // part, part
        slices //= part
    return {
        **within,
        **across,
        **{f"{network}_{axis}_parallelism": 1 for network in ("ici", "dcn") for axis in _LIKE},
        _BATCH: per_device_batch(job.workload, Layouts.of([job])).item() / cores,
        _ACCUMULATION: 1 if piped else job.microbatches,
        _MICROBATCHES: job.microbatches if piped else None,
        _STAGE_LAYERS: job.model.layers // layout.pp if piped else None,
        "num_pipeline_repeats": None,
        "remat_policy": _POLICIES[layout.recompute],
    }


def write(job: Job) -> Draft:
    import yaml

    precision, on_tpu = job.workload.precision, chip_of(job.cluster).fabric == "torus"
    spread = {
        key: value
        for key, value in layout_settings(job).items()
        if value is not None and not (key.endswith("_parallelism") and value == _DEFAULTS[key])
    }
    config = {
        "base_config": "base.yml",
        **shape_settings(job.model),
        "max_target_length": job.workload.seq_len,
        **spread,
        "dtype": "float32" if precision == "fp32" else "bfloat16",
        **({"quantization": "fp8_full", "use_qwix_quantization": True} if precision == "fp8" else {}),
        "grad_dtype": "bfloat16" if job.stack.bf16_gradients else "float32",
        "hardware": "tpu" if on_tpu else "gpu",
        "attention": "dot_product"
        if job.stack.attention == "naive"
        else "flash"
        if on_tpu
        else "cudnn_flash_te",
        **({} if on_tpu else {"packing": False}),
        "enable_dropout": False,
    }
    return Draft(
        command=[
            f'python3 -m maxtext.trainers.pre_train.train "$HERE/{CONFIG}"',
            'run_name="${RUN_NAME:-planned}" base_output_directory="${OUTPUT_DIR:-$PWD/output}"',
            f'dataset_type="${{DATASET_TYPE:-synthetic}}" steps={scripts.STEPS} "$@"',
        ],
        files={CONFIG: yaml.safe_dump(config, sort_keys=False, default_flow_style=None)},
        supply={
            "OUTPUT_DIR": "a folder or bucket that every host can write (default: ./output)",
            "RUN_NAME": "the run's name (default: planned)",
            "DATASET_TYPE": "hf or grain; pass their keys and tokenizer_path too (default: synthetic)",
            **scripts.SUPPLY_STEPS,
        },
    )


def _gather(call: Invocation, notes: list[str]) -> Options:
    options, words = Options(_DEFAULTS), call.words[call.program_at() :]
    path = next((word for word in words if word.endswith((".yml", ".yaml")) and "=" not in word), None)
    if path and not (path.endswith("base.yml") and call.open(path) is None):
        options.add_document(call.open_document(path))
    options.add_document(call.document or {})
    if not (options.peek("base_config") or "base.yml").endswith("base.yml"):
        notes.append(
            f"Its base_config {shown(options.peek('base_config'))} was not read; base.yml stands in."
        )
    for word in words:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[a-z]\w*", known_part(name)):
            options.add(name, value)
        elif not known_part(word):
            options.unresolved.append(word)
    return options


def _read_model(options: Options, call: Invocation) -> Model | None:
    name = options.text("model_name", flag="--model") if not call.given.model else options.peek("model_name")
    options.accept("model_name")
    if name in (None, "default") or options.has("decoder_block"):
        return None if call.given.model and not options.has("base_emb_dim") else read_shape(options)
    preset = preset_called(_RENAMED.get(name or "", name or ""))
    if preset is None and call.given.model is None:
        raise InputError(f"model_name {shown(name)} is not a preset. Pass --model, with its config.json.")
    # MaxText's own models have no multi-token prediction unless it is asked for.
    return preset and preset.model_copy(update={"mtp_layers": options.whole("mtp_num_layers", least=0) or 0})


def _read_network(options: Options, network: str, devices: int | None) -> dict[str, int] | None:
    """Each axis within slices (ici) or across them (dcn). None if one is at -1 and `devices` is unknown."""
    sizes = {axis: options.count(f"{network}_{axis}_parallelism", least=-1) for axis in (*_AXES, *_LIKE)}
    fixed, free = (
        prod(size for size in sizes.values() if size > 0),
        [axis for axis in sizes if sizes[axis] < 1],
    )
    if devices is None and free:
        return None
    if devices and (len(free) > 1 or devices % fixed or (not free and fixed != devices)):
        raise InputError(
            f"its {network}_*_parallelism keys multiply to {fixed}, with {len(free)} at -1, which cannot "
            f"make {devices}. Correct them, or --chips and --slices."
        )
    for axis in free:
        sizes[axis] = (devices or fixed) // fixed
        options.set_defaults({f"{network}_{axis}_parallelism": sizes[axis]})
    return {
        axis: sizes[axis] * prod(sizes[other] for other in _LIKE if _LIKE[other] == axis) for axis in _AXES
    }


def _read_mesh(options: Options, call: Invocation) -> tuple[dict[str, int], int, int]:
    """The axes, the chips and the slices."""
    cores = devices_per_chip(call.chip)
    counted = max(options.whole(key, least=-1) or -1 for key in ("num_slices", "compile_topology_num_slices"))
    stated = call.slices or (counted if counted > 0 else None)
    across = _read_network(options, "dcn", stated) or _read_network(
        options,
        "dcn",
        prod(max(options.count(f"dcn_{axis}_parallelism", least=-1), 1) for axis in (*_AXES, *_LIKE)),
    )
    assert across is not None
    slices, within = prod(across.values()), _read_network(options, "ici", None)
    implied = within and prod(within.values()) * slices // cores
    if topology := re.fullmatch(
        r"(v4|v5p|tpu7x|v5e|v6e)-([0-9]{1,6})", options.peek("compile_topology") or ""
    ):
        implied = (
            int(topology[2]) // (1 if topology[1].endswith("e") else 2) * slices
        )  # the others count cores
    chips = call.chip_count(implied or None)
    within = _read_network(options, "ici", max(chips * cores // slices, 1))
    assert within is not None
    return {axis: within[axis] * across[axis] for axis in _AXES}, chips, slices


def _read_recompute(options: Options, notes: list[str]) -> str:
    policy = options.text("remat_policy") or "full"
    exact = {theirs: ours for ours, theirs in _POLICIES.items()}.get(
        policy.replace("_flash", "_with_context")
    )
    recompute = exact or (
        "selective" if policy.startswith(("minimal", "save_dot")) and "offl" not in policy else "full"
    )
    if not exact:
        notes.append(f"remat_policy {shown(policy)} is priced as {_POLICIES[recompute]}.")
    return recompute


def read(call: Invocation) -> Reading:
    given, notes = call.given, list[str]()
    options = _gather(call, notes)
    stated, (mesh, chips, slices) = _read_model(options, call), _read_mesh(options, call)
    cores, pp, tp = devices_per_chip(call.chip), mesh["pipeline"], mesh["tensor"]
    shard = mesh["fsdp"] * mesh["expert"]
    dp = max(mesh["data"] * shard // cores, 1)
    in_a_pass = int(options.amount(_BATCH) * chips * cores)
    microbatches = max(options.whole(_MICROBATCHES, least=-1) or -1, 0) or pp if pp > 1 else 1
    if not given.micro_batch and (in_a_pass < 1 or in_a_pass % (dp * microbatches)):
        raise InputError(
            f"{_BATCH} makes {in_a_pass} sequences a pass, which {dp * microbatches} data-parallel "
            "microbatches do not divide. Correct it, or --chips."
        )
    model = given.model or stated
    repeats = model.layers // (pp * options.count(_STAGE_LAYERS)) if model and pp > 1 else 1
    options.accept("num_pipeline_repeats")
    layout = {
        "dp": dp,
        "tp": tp,
        "cp": mesh["context"],
        "pp": pp,
        "ep": mesh["expert"],
        "etp": tp,
        "shard": shard // gcd(shard, cores),
        "zero": 3,
        "sp": tp > 1,
        "micro_batch": given.micro_batch or in_a_pass // (dp * microbatches),
        "recompute": _read_recompute(options, notes),
        **(
            {"schedule": "interleaved", "vpp": repeats}
            if repeats > 1
            else {"schedule": "gpipe" if pp > 1 else "1f1b"}
        ),
        "first_stage_less": 0,
        "last_stage_less": 0,
    }
    if options.truth("shard_optimizer_over_data"):
        layout |= {"zero": 1, "shard": dp}
    precision = options.choice("dtype", {"bfloat16": "bf16", "float32": "fp32"}) or "bf16"
    if re.search("fp8|^$", options.peek("quantization") or ""):
        precision = "fp8" if options.text("quantization") else precision
    workload = {
        "seq_len": options.count("max_target_length", flag="--seq-len", given=given.seq_len),
        "global_batch": given.batch or in_a_pass * options.count(_ACCUMULATION),
        "precision": precision,
    }
    options.accept(_ACCUMULATION, _STAGE_LAYERS)
    stack = {
        "attention": "naive" if options.text("attention") == "dot_product" else None,
        "bf16_gradients": options.text("grad_dtype") == "bfloat16",
    }
    cluster = {"chips": chips} | ({"slices": slices} if slices > 1 else {})
    return Reading(stated, cluster, workload, layout, stack, options, notes)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    own = re.compile(
        r"(ici|dcn)_\w+_parallelism|per_device_batch_size|base_emb_dim|max_target_length|base_config"
    )
    program = re.compile(r"maxtext[./](\w+[./])*train(_compile)?(\.py)?$", re.IGNORECASE)
    keys = [word.partition("=")[0] for word in words if "=" in word] + list(map(str, document))
    return any(map(own.fullmatch, keys)) or any(program.search(word[-200:]) for word in words)


DIALECT = Dialect("maxtext", "maxtext", lacks, write, layout_settings, _recognises, read, _HARMLESS)
