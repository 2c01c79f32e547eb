"""transformers, TRL and PEFT take two steps of exported jobs, and count parameters and live bytes."""

import json
import os
import random
import runpy
import subprocess
from pathlib import Path

import numpy as np
from jobs import job

from meshplan.catalog.models import model_named
from meshplan.cost.footprint import layer_params
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import GIB
from meshplan.handoff.export import export_files, write_export
from meshplan.spec.model import Model
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.refusal import refusal
from meshplan.trainers.table import table_of
from meshplan.trainers.transformers.rehearsal import ENVIRONMENT

ROOT = Path(__file__).parents[1]
PROBES = ROOT / "tests" / "peers" / "probes"
PYTHON = (
    runpy.run_path(str(ROOT / "scripts/trainer_envs/build.py"))["ROOT"] / "meshplan-transformers/bin/python"
)
PRESETS = (
    *("llama-3-8b", "llama-3.2-1b", "llama-2-7b", "qwen2.5-7b", "qwen2.5-1.5b", "qwen3-8b", "qwen3-0.6b"),
    *("mistral-7b-v0.3", "gemma-2-9b", "gemma-3-1b", "phi-4", "olmo-2-7b", "smollm3-3b", "gpt-neox-20b"),
    *("qwen3-30b-a3b", "mixtral-8x7b"),
)
TARGETS = ("q,k,v,o,gate,up,down", "q,k,v,o,gate,up,down", "q,k,v,o", "q,v", "gate,up,down")
SPREADS = (
    *[{"chips": 1}] * 5,
    {"chips": 4},
    {"chips": 8, "zero": 3, "sharded_by": "fsdp", "reduce_each_microbatch": True},
    {"chips": 4, "zero": 3, "sharded_by": "fsdp"},
    {"chips": 8, "zero": 3, "sharded_by": "deepspeed"},
    {"chips": 8, "zero": 2, "sharded_by": "deepspeed"},
)


def offline(home):
    return {"PATH": os.environ["PATH"], "HOME": str(home), "HF_HUB_OFFLINE": "1", **ENVIRONMENT}


def shallow(name, layers):
    shape = model_named(name).to_dict() | {"layers": layers}
    if "window_layers" in shape:
        shape["window_layers"] = round(shape["window_layers"] * layers / model_named(name).layers)
    return Model.parse(shape)


def _drawn(chance, layers):
    keys = dict(chance.choice(SPREADS))
    micro_batch, microbatches = chance.choice((1, 2, 4)), chance.choice((1, 2, 4))
    if chance.random() < 0.6:
        base = chance.choice(("16bit", "16bit", "4bit", "4bit", "8bit"))
        keys["lora"] = {"rank": chance.choice((8, 16, 64)), "targets": chance.choice(TARGETS), "base": base}
    elif chance.random() < 0.2:
        keys["master_weights"] = "fp32"
    if chance.random() < 0.2:
        keys["optimizer_state"] = "8bit"
    name = chance.choice(PRESETS)
    return job(
        shallow(name, layers) if layers else name,
        framework="transformers",
        seq_len=chance.choice((512, 1024, 2048, 4096, 8192)),
        batch=keys["chips"] * micro_batch * microbatches,
        micro_batch=micro_batch,
        recompute=chance.choice(("none", "full")),
        loss=chance.choice(("plain", "chunked")),
        fused_kernels=chance.random() < 0.4,
        **keys,
    )


def sampled_jobs(count, seed, layers=6):
    """Presets cut to a few layers, which makes the passing tensors count for more. None keeps them all."""
    chance, jobs = random.Random(seed), []
    while len(jobs) < count:
        drawn = _drawn(chance, layers)
        jobs += [drawn] * (refusal(drawn, "transformers") is None)
    return jobs


def witnessed(jobs, folder, probe=PROBES / "transformers_memory_probe.py"):
    """For each job, `peak_bytes` and `trained_params`, or else `refused`. Answers in the folder are kept."""
    assert PYTHON.exists(), "Run python scripts/trainer_envs/build.py first."
    exports = [folder / str(index) for index in range(len(jobs))]
    waiting = [export for export in exports if not (export / "witness.json").exists()]
    for each, export in zip(jobs, exports, strict=True):
        write_export(export_files(each), export, force=True)
        (export / "job.json").write_text(json.dumps(with_recipe(each).to_dict()))
    if waiting:
        subprocess.run(
            [PYTHON, probe, *waiting], cwd=folder, env=offline(folder), check=True, capture_output=True
        )
    return [json.loads((export / "witness.json").read_text()) for export in exports]


def priced(each):
    """Our own count of the same two figures."""
    estimate, table = estimate_job(each), table_of([each])
    leading, body = layer_params(table)
    dense = table.model.leading_dense
    adapters = leading.adapters * dense + body.adapters * (each.model.layers - dense)
    trained = round(float(np.sum(adapters))) if each.recipe.lora else each.model.params
    return {"peak_bytes": estimate.memory.stages[0].allocated_gib * GIB, "trained_params": trained}
