"""MaxText's YAML and its key=value arguments."""

import re
import shlex
from math import gcd
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError, shown
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import ConfigFormat, Draft, Exporter, Invocation, Reading
from meshplan.launch_files.options import Options, Settings, flattened, text_of
from meshplan.launch_files.shell.unknown import known_part
from meshplan.spec.columns import Layouts
from meshplan.spec.job import Job
from meshplan.trainers.maxtext.mesh import MESH_DEFAULTS, mesh_settings, read_mesh
from meshplan.trainers.maxtext.rules import devices_per_chip, per_device_batch
from meshplan.trainers.maxtext.shape import SHAPE_KEYS, lacks, read_model, shape_settings

CONFIG = "maxtext.yml"
_BATCH, _ACCUMULATION = "per_device_batch_size", "gradient_accumulation_steps"
_MICROBATCHES, _STAGE_LAYERS = "num_pipeline_microbatches", "num_layers_per_pipeline_stage"
# MaxText reads a policy of "none" as no policy, and then recomputes everything. This one keeps every matmul.
_POLICIES = {"none": "minimal_with_context", "selective": "minimal", "full": "full"}
_DEFAULTS: Settings = {
    **MESH_DEFAULTS,
    _BATCH: 12.0,
    _ACCUMULATION: 1,
    _STAGE_LAYERS: 1,
    "max_target_length": 2048,
    "remat_policy": "full",
}
# A copy of base.yml holds hundreds of keys. Of those, only costly ones that are switched on are listed.
_WHOLE_BASE = 200
_IDLE = ("false", "", "0", "1", "-1", "-1.0")
_COSTLY = re.compile(r"host_offload|^(quantization|num_vocab_tiling|capacity_factor)$|_parallelism$")
_HARMLESS = re.compile(
    r"^(base-(config|output)|run-name|steps|dataset|hf-|grain|tokeniz|train-|eval-|log-|metrics|gcs|profil|upload"
    r"|learning-rate|warmup|adam|gradient-clip|enable-(checkpoint|dropout|goodput|tensorb)|async-|checkpoint"
    r"|load-|save-|skip-|monitor|jax-|hardware|override-model|reuse-example|packing|rope|normaliz|use-iota|sa-block"
    r"|max-position|original-max|beta-|mscale|routed-s|norm-topk|compile-topology|num-slices|use-qwix"
    r"|dump-)"
)


def layout_settings(job: Job) -> Settings:
    layout, cores, piped = job.layout, devices_per_chip(chip_of(job.cluster)), job.layout.pp > 1
    return {
        **mesh_settings(job),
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
    kernel, shape = "flash" if on_tpu else "cudnn_flash_te", shape_settings(job.model)
    # Only arguments can overrule the sizes of a named model.
    overruling = [
        shlex.quote(f"{key}={text_of(value)}") for key, value in shape.items() if "model_name" in shape
    ]
    spread = {
        key: value
        for key, value in layout_settings(job).items()
        if value not in (None, MESH_DEFAULTS.get(key))
    }
    config = {
        "base_config": "base.yml",
        **({} if overruling else shape),
        "max_target_length": job.workload.seq_len,
        **spread,
        "dtype": "float32" if precision == "fp32" else "bfloat16",
        **({"quantization": "fp8_full", "use_qwix_quantization": True} if precision == "fp8" else {}),
        "grad_dtype": "bfloat16" if job.stack.bf16_gradients else "float32",
        "hardware": "tpu" if on_tpu else "gpu",
        "attention": "dot_product" if job.stack.attention == "naive" else kernel,
        **({} if on_tpu else {"packing": False}),
        "enable_dropout": False,
    }
    return Draft(
        command=[
            f'python3 -m maxtext.trainers.pre_train.train "$HERE/{CONFIG}"',
            *overruling,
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
    is_stock = path is None or (path.endswith("base.yml") and call.open(path) is None)
    document = call.document or ({} if is_stock else call.open_document(path or ""))
    options.add_document(document)
    if len(document) > _WHOLE_BASE:
        options.accept(
            *(key for key, value in flattened(document) if text_of(value) in _IDLE or not _COSTLY.search(key))
        )
    if not (base := options.peek("base_config") or "base.yml").endswith("base.yml"):
        notes.append(f"Its base_config {shown(base)} was not read; base.yml stands in.")
    arguments = Options()
    for word in words:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"[a-z]\w*", known_part(name)):
            arguments.add(name, value)
        elif not known_part(word):
            arguments.unresolved.append(word)
    if (arguments.peek("model_name") or options.peek("model_name") or "default") != "default":
        options.drop(SHAPE_KEYS)  # a named model wins over the YAML, though not over arguments
    options.absorb(arguments)
    return options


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
    stated, (mesh, chips, slices) = read_model(options, call.given), read_mesh(options, call)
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


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    return meaning | {"stack.compile": True}


FORMATS = (
    ConfigFormat(
        "MaxText", "maxtext", _recognises, read, lambda job, _: layout_settings(job), _HARMLESS, priority=30
    ),
)
EXPORTER = Exporter(lacks, write, _canonical)
