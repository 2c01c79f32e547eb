"""From a job to maxtext.yml and the command that starts it."""

import shlex
from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.tpu_slices import devices_per_chip, no_such_slice, slice_count
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import Draft, Exporter
from meshplan.launch_files.options import Settings, text_of
from meshplan.spec.columns import Layouts
from meshplan.spec.job import Job
from meshplan.trainers.maxtext.keys import ACCUMULATION, BATCH, MICROBATCHES, REPEATS, STAGE_LAYERS
from meshplan.trainers.maxtext.mesh import MESH_DEFAULTS, SPLIT_AXES, mesh_settings
from meshplan.trainers.maxtext.remat import kept_tensors, remat_settings
from meshplan.trainers.maxtext.rules import per_device_batch
from meshplan.trainers.maxtext.shape import lacks, shape_settings
from meshplan.trainers.maxtext.switches import numerics_settings, switch_settings
from meshplan.trainers.maxtext.tuning import libtpu_flags, tuning_settings
from meshplan.trainers.presets import recipe_of

CONFIG = "maxtext.yml"
_BALANCE_LOSS = 0.01  # Switch Transformers, arXiv 2101.03961. MaxText's own default balances nothing


def layout_settings(job: Job) -> Settings:
    layout, cores, piped = job.layout, devices_per_chip(chip_of(job.cluster)), job.layout.pp > 1
    return {
        **mesh_settings(job),
        BATCH: per_device_batch(job.workload, Layouts.of([job])).item() / cores,
        ACCUMULATION: 1 if piped else job.microbatches,
        MICROBATCHES: job.microbatches if piped else None,
        STAGE_LAYERS: job.model.layers // (layout.pp * layout.vpp) if piped else None,
        REPEATS: None,  # it follows from the layers of a stage
    }


def _precision_settings(job: Job) -> Settings:
    precision = job.workload.precision
    quantised = {"quantization": "fp8_full", "use_qwix_quantization": True} if precision == "fp8" else {}
    return {"dtype": "float32" if precision == "fp32" else "bfloat16", **quantised}


def _hardware_settings(job: Job) -> Settings:
    chip, workload, is_naive = chip_of(job.cluster), job.workload, job.stack.attention == "naive"
    if chip.fabric == "torus":
        attention = "dot_product" if is_naive else "flash"
        return {"hardware": "tpu", "attention": attention, "packing": True, **tuning_settings(job, chip)}
    settings: Settings = {
        "hardware": "gpu",
        "num_slices": slice_count(job.cluster),  # left to itself, it counts each node as a slice
        "attention": "dot_product" if is_naive else "cudnn_flash_te",
        "use_tokamax_splash": None,
        "packing": workload.document_len is not None,
    }
    if workload.document_len:  # Transformer Engine needs a bound, so leave room for short documents
        settings["max_segments_per_seq"] = 4 * -(-workload.seq_len // workload.document_len)
    return settings


def _config(job: Job) -> Settings:
    settings = {
        "max_target_length": job.workload.seq_len,
        **{key: value for key, value in layout_settings(job).items() if value != MESH_DEFAULTS.get(key)},
        **{key: value for key, value in remat_settings(job).items() if value != "remat"},
        **{key: value for group in switch_settings(job).values() for key, value in group.items()},
        **numerics_settings(job),
        "load_balance_loss_weight": _BALANCE_LOSS if job.recipe.routing == "learned" else None,
        **_precision_settings(job),
        **_hardware_settings(job),
        "enable_dropout": False,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _notes(job: Job, config: Settings) -> list[str]:
    notes = [no_such_slice(job.cluster)]
    if config.get(SPLIT_AXES) and not any(notes):
        notes.append("This mesh splits an axis of the torus, so its collectives may be slower than priced.")
    if job.recipe.routing == "balanced":
        notes.append("Tokens go to random experts. That is for measuring speed: the router learns nothing.")
    if job.recipe.gradient_traffic == "fp32" and job.workload.precision != "fp32":
        notes.append("XLA sends gradients in the type that it computes in, so in 16 bits and not in fp32.")
    return list(filter(None, notes))


def write(job: Job) -> Draft:
    import yaml

    chip, shape, config = chip_of(job.cluster), shape_settings(job.model), _config(job)
    # Only arguments can overrule the sizes of a named model.
    overruling = [
        shlex.quote(f"{key}={text_of(value)}") for key, value in shape.items() if "model_name" in shape
    ]
    document = {"base_config": "base.yml", **({} if overruling else shape), **config}
    flags = libtpu_flags(job, chip)
    return Draft(
        command=[
            f'python3 -m maxtext.trainers.pre_train.train "$HERE/{CONFIG}"',
            *overruling,
            'run_name="${RUN_NAME:-planned}" base_output_directory="${OUTPUT_DIR:-$PWD/output}"',
            'enable_checkpointing="${CHECKPOINTS:-false}"',
            f'dataset_type="${{DATASET_TYPE:-synthetic}}" steps={scripts.STEPS} "$@"',
        ],
        environment={"LIBTPU_INIT_ARGS": flags} if flags else {},
        files={CONFIG: yaml.safe_dump(document, sort_keys=False)},
        supply={
            "OUTPUT_DIR": "a folder or bucket that every host can write (default: ./output)",
            "RUN_NAME": "the run's name (default: planned)",
            "DATASET_TYPE": "hf or grain; pass their keys and tokenizer_path too (default: synthetic)",
            "CHECKPOINTS": "true to save the model, which a trial of speed need not (default: false)",
            **scripts.SUPPLY_STEPS,
        },
        notes=_notes(job, config),
    )


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    """Jobs that differ only in these keys run alike."""
    layout, recipe = job.layout, recipe_of(job)
    kept = kept_tensors(job.model, layout.recompute, recipe.recompute_modules)
    alike: dict[str, Any] = {
        "stack.compile": True,
        "layout.recompute": "selective" if kept else "full",
        "recipe.recompute_modules": tuple(sorted(kept)),
        "recipe.gradient_traffic": None,
    }
    if chip_of(job.cluster).fabric == "torus":  # documents are always masked there, at no gain or cost
        alike["workload.document_len"] = False
    if layout.zero == 0 or layout.shard * layout.cp == 1:
        alike["recipe.reduce_each_microbatch"] = None
    if layout.ep == 1:
        alike["recipe.dispatcher"] = None
    if layout.pp > 1 and layout.vpp == 1:
        alike["layout.schedule"] = "gpipe"
    return meaning | alike


EXPORTER = Exporter(lacks, write, _canonical)
