"""From MaxText's options to a job."""

import re
from math import gcd
from typing import Any

from meshplan.catalog.tpu_slices import devices_per_chip
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation, Reading
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.model import Model
from meshplan.trainers.maxtext.keys import ACCUMULATION, BATCH, MICROBATCHES, REPEATS, STAGE_LAYERS
from meshplan.trainers.maxtext.mesh import MESH_DEFAULTS, read_mesh
from meshplan.trainers.maxtext.remat import REMAT_DEFAULTS, read_remat
from meshplan.trainers.maxtext.shape import read_model, shape_settings
from meshplan.trainers.maxtext.sources import accept_usual, gather
from meshplan.trainers.maxtext.switches import SWITCH_DEFAULTS, read_switches
from meshplan.trainers.maxtext.tuning import is_tuned

_DEFAULTS: Settings = {
    **MESH_DEFAULTS,
    **REMAT_DEFAULTS,
    **SWITCH_DEFAULTS,
    BATCH: 12.0,
    ACCUMULATION: 1,
    STAGE_LAYERS: 1,
    "max_target_length": 2048,
    "packing": True,
}


def _schedule(options: Options, model: Model, pp: int) -> dict[str, Any]:
    options.accept(STAGE_LAYERS, REPEATS)
    repeats = model.layers // (pp * options.count(STAGE_LAYERS)) if pp > 1 else 1
    if repeats > 1:
        return {"schedule": "interleaved", "vpp": repeats}
    return {"schedule": "gpipe" if pp > 1 else "1f1b"}


def _layout(options: Options, call: Invocation, mesh: dict[str, int], pass_sequences: int) -> dict[str, Any]:
    cores, pp, tp = devices_per_chip(call.chip), mesh["pipeline"], mesh["tensor"]
    shard = mesh["fsdp"] * mesh["expert"]
    dp = max(mesh["data"] * shard // cores, 1)
    stated = max(options.whole(MICROBATCHES, least=-1) or 0, 0)
    microbatches = (stated or pp) if pp > 1 else 1
    if not call.given.micro_batch and (pass_sequences < 1 or pass_sequences % (dp * microbatches)):
        raise InputError(
            f"{BATCH} makes {pass_sequences} sequences a pass, which {dp * microbatches} data-parallel "
            "microbatches do not divide. Correct it, or --chips."
        )
    shards_optimizer = options.truth("shard_optimizer_over_data")
    return {
        "dp": dp,
        "tp": tp,
        "cp": mesh["context"],
        "pp": pp,
        "ep": mesh["expert"],
        "etp": tp,
        "shard": dp if shards_optimizer else shard // gcd(shard, cores),
        "zero": 1 if shards_optimizer else 3,
        "sp": tp > 1,
        "micro_batch": call.given.micro_batch or pass_sequences // (dp * microbatches),
        "first_stage_less": 0,
        "last_stage_less": 0,
    }


def _workload(options: Options, call: Invocation, pass_sequences: int) -> dict[str, Any]:
    options.accept(ACCUMULATION)
    precision = options.choice("dtype", {"bfloat16": "bf16", "float32": "fp32", "float16": "fp16"}) or "bf16"
    if re.search("fp8", options.peek("quantization") or ""):
        options.accept("quantization")
        precision = "fp8"
    seq_len = options.count("max_target_length", flag="--seq-len", given=call.given.seq_len)
    # The file cannot say how long its documents are, so masking them is taken to save nothing.
    masks_documents = options.truth("packing") and call.chip.fabric != "torus"
    return {
        "seq_len": seq_len,
        "global_batch": call.given.batch or pass_sequences * options.count(ACCUMULATION),
        "precision": precision,
        **({"document_len": seq_len} if masks_documents else {}),
    }


def read(call: Invocation) -> Reading:
    notes = list[str]()
    options = gather(call, _DEFAULTS, notes)
    if options.truth("use_dpo"):
        raise InputError(
            "it runs DPO, whose reference model is not priced. To price the trained model alone, set "
            "use_dpo=false and double per_device_batch_size."
        )
    stated, (mesh, chips, slices) = read_model(options, call.given), read_mesh(options, call, notes)
    model = call.given.model or stated
    assert model is not None  # read_model gives None only where the user gave one
    pass_sequences = int(options.amount(BATCH) * chips * devices_per_chip(call.chip))
    layout = _layout(options, call, mesh, pass_sequences) | _schedule(options, model, mesh["pipeline"])
    layout["recompute"], modules, offloads_activations = read_remat(options, model, notes)
    recipe = read_switches(options, model, piped=mesh["pipeline"] > 1)
    recipe["offload"] += ["activations"] * offloads_activations
    if call.given.recompute in (None, layout["recompute"]):
        recipe |= modules
    workload = _workload(options, call, pass_sequences)
    stack = {"attention": "naive" if options.text("attention") == "dot_product" else None}
    cluster = {"chips": chips} | ({"slices": slices} if slices > 1 else {})
    accept_usual(options, shape_settings(model))
    tokens = workload["seq_len"] // mesh["context"]
    options.accept(
        *(key for key in options.values if is_tuned(key, options.peek(key) or "", call.chip, tokens))
    )
    return Reading(stated, cluster, workload, layout, stack, options, notes, recipe)
