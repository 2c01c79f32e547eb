"""DeepSpeed configurations that are known by name, and tensor and context parallelism."""

from collections.abc import Mapping
from dataclasses import dataclass

from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Settings, key_of
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers import gather
from meshplan.trainers.transformers.front_ends.sources import nearby
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.settings import library_of


@dataclass(frozen=True)
class Zero:
    """What matters of a DeepSpeed configuration that a project ships."""

    stage: int
    offload: tuple[str, ...] = ()
    overlap: bool = False


def expand_tables(arguments: Translation, call: Invocation, shipped: Mapping[str, Zero]) -> None:
    """Open `deepspeed` and `fsdp_config`. A file that is not at hand may be one that the project ships."""
    path = arguments.written("deepspeed").strip()
    if path and not path.startswith("{"):
        name = path.rpartition("/")[2]
        found = nearby(call, path) if name.endswith(".json") or name not in shipped else None
        if found or name in shipped:
            arguments.imply({"deepspeed": found})
        if not found and name in shipped:
            _imply_zero(arguments, shipped[name])
            if name.endswith(".json"):
                title = arguments.script.title
                arguments.notes.append(
                    f"{name} was not found, so it is taken to be {title}'s own, unchanged."
                )
    gather.expand_tables(arguments, call)


def _imply_zero(arguments: Translation, zero: Zero) -> None:
    arguments.sharded_by = "deepspeed"
    devices = {key: "cpu" if name in zero.offload else "none" for name, key in deepspeed.OFFLOADS.items()}
    arguments.imply({deepspeed.STAGE: zero.stage, deepspeed.OVERLAP: zero.overlap, **devices})


def built_in_settings(job: Job, arguments: Translation, built_in: Mapping[str, Zero]) -> Settings:
    """The name of the built-in configuration that runs this job, unless the launch has a file of its own."""
    if key_of(deepspeed.STAGE) in arguments.values or arguments.has(accelerate.KIND):
        return {}
    if library_of(job) != "deepspeed":
        return {"deepspeed": None}
    offload = tuple(name for name in deepspeed.OFFLOADS if name in (job.recipe.offload or ()))
    same = [
        name for name, zero in built_in.items() if (zero.stage, zero.offload) == (job.layout.zero, offload)
    ]
    return {"deepspeed": same[0]} if same else {}


def split(arguments: Translation, *, tp: int | None, cp: int | None, exchange: str) -> None:
    """Tensor and context parallelism. Without DeepSpeed or FSDP, the remaining chips hold replicas."""
    if (tp or 1) * (cp or 1) == 1:
        return
    by_deepspeed = arguments.sharded_by == "deepspeed"
    if tp:
        arguments.imply({"tensor_parallel.autotp_size" if by_deepspeed else "parallelism_config_tp_size": tp})
    if cp:
        arguments.imply({f"parallelism_config_{'sp' if by_deepspeed else 'cp'}_size": cp})
        arguments.recipe["cp_exchange"] = exchange
    if not (arguments.sharded_by or accelerate.trainer_fsdp(arguments)):
        arguments.imply({"fsdp": "no_shard"})
