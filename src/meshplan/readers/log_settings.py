"""What a log states of its job, and whether that is the job at hand."""

import re
from collections.abc import Mapping
from operator import attrgetter

from meshplan.errors import InputError
from meshplan.formatting import count
from meshplan.readers.devices import check_device
from meshplan.readers.log_lines import REAL, WHOLE
from meshplan.spec.job import Job

_PARAMS_SLACK = 0.15  # padded vocabularies, tied embeddings and vision towers are counted differently

_ARGUMENTS = {
    "seq_length": "workload.seq_len",
    "world_size": "cluster.chips",
    "tensor_model_parallel_size": "layout.tp",
    "pipeline_model_parallel_size": "layout.pp",
    "context_parallel_size": "layout.cp",
    "expert_model_parallel_size": "layout.ep",
    "micro_batch_size": "layout.micro_batch",
    "num_layers": "model.layers",
    "hidden_size": "model.hidden",
}
_NOT_DEEPSPEED = r"^(?!.*\[config\.py).*"  # its own world_size is the data-parallel size
_WITH_COMMAS = r"(\d[\d,]{0,18})"
# Marker, pattern, and what the log states: a key of the job, or one of the facts that `check_settings` names.
SETTINGS = tuple(
    (marker, re.compile(pattern), key)
    for marker, pattern, key in (
        *(
            (f"_{name.rpartition('_')[2]} ..", rf"{_NOT_DEEPSPEED} {name} \.{{3,}} {WHOLE}", key)
            for name, key in _ARGUMENTS.items()
        ),
        ("_granularity ..", r" recompute_granularity \.{3,} (None|selective|full)\b", "recompute"),
        ("_pattern ..", r" hybrid_\w{1,10}_pattern \.{3,} ([MG*E-])", "hybrid"),
        (" fp8 ..", r" fp8 \.{3,} (None|hybrid|e4m3)\b", "fp8"),
        ("actual seqlen", rf"actual seqlen:\s*{WHOLE}\s*\|", "workload.seq_len"),
        ("local batch size", rf"global batch size {WHOLE},", "workload.global_batch"),
        ("local batch size", rf"sequence length {WHOLE},", "workload.seq_len"),
        ("_size ..", rf" train_batch_size \.{{3,}} {WHOLE}", "workload.global_batch"),
        ("Total train batch size", rf"& accumulation\) = {_WITH_COMMAS}", "workload.global_batch"),
        (" parameters", rf"size: {_WITH_COMMAS} total parameters", "params"),
        (" parameters", rf"number parameters: {REAL} billion", "billions"),
        (" capacity: ", r"(?:CUDA|HIP) capacity: (.{1,80}) with [\d.]+GiB", "device"),
    )
)


def mismatch(key: str, logged: object, job: Job) -> InputError:
    return _contradiction(f"{key} {logged}", attrgetter(key)(job))


def _contradiction(logged: str, of_job: object) -> InputError:
    return InputError(
        f"the log has {logged}, but the job has {of_job}. Correct the job, or give the log of this job."
    )


def check_settings(stated: Mapping[str, str], job: Job) -> list[str]:
    """Refuse another job's log. Switches only get a warning, since forks set them by other names."""
    warnings = []
    for key, text in stated.items():
        match key:
            case "device":
                check_device(text, job.cluster.hardware_name)
            case "recompute":
                if (text == "full") != (job.layout.recompute == "full"):
                    warnings.append(f"Its recomputation is {text}, but the job's is {job.layout.recompute}.")
            case "fp8":
                if (text != "None") != ("fp8" in job.workload.precision):
                    warnings.append(f"Its fp8 is {text}, but the job is in {job.workload.precision}.")
            case "params" | "billions":
                params = float(text.replace(",", "")) * (1e9 if key == "billions" else 1)
                if abs(params / job.model.params - 1) > _PARAMS_SLACK:
                    raise _contradiction(f"{count(params)} parameters", count(job.model.params))
            case "hybrid":
                pass
            case "model.layers" if "hybrid" in stated:  # Megatron then counts each half of a layer
                pass
            case _:
                if (value := int(text.replace(",", ""))) != attrgetter(key)(job):
                    raise mismatch(key, value, job)
    return warnings
