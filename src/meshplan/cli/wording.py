"""Errors in the command line's own terms: a key that a flag gave is called by that flag."""

from collections.abc import Sequence

from meshplan.errors import InputError, Key

# Every other flag is the last step of its key, with hyphens.
_FLAGS = {
    "workload.global_batch": "--batch",
    "cluster.scale_out_gbit_per_chip": "--scale-out-gbit",
    "stack.framework": "--trainer",
    "trainers": "--trainer",
    "recipe.lora.rank": "--lora",
    "recipe.lora.targets": "--lora-targets",
    "recipe.lora.base": "--lora-base",
    "recipe.lora.fp32_activations": "--lora-fp32-activations",
}
_OVERRIDE = "cluster.overrides"


def flag_of(name: str) -> str:
    if name.startswith(_OVERRIDE):
        return "--override"
    return _FLAGS.get(name) or f"--{name.rpartition('.')[2].replace('_', '-')}"


def error_text(error: Exception, arguments: Sequence[str]) -> str:
    """A key that came from a file keeps its name, so that it can be found there."""
    typed = {argument.partition("=")[0].replace("--no-", "--") for argument in arguments}

    def name_of(key: Key) -> str:
        flag = flag_of(key.name)
        if key.example is not None:
            return f"{flag} {key.example}"
        if flag not in typed or key.name.startswith("model."):
            return key.name
        return f"{flag} {key.name.removeprefix(_OVERRIDE)[1:]}".strip() if flag == "--override" else flag

    return error.worded(name_of) if isinstance(error, InputError) else str(error)
