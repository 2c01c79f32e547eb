"""torchtitan's options, and how each generation of its releases spells them."""

import re
from dataclasses import dataclass

from meshplan.launch_files.options import Options, Settings, key_of

# Each generation is named for the release that ended it. The first four read a TOML file.
OF_2024, EARLY_2025, V0_1, V0_2, V0_3 = range(5)
_YEARS = (2024, 2025, 2025, 2025, 2026)


def _moved(name: str, section: str) -> dict[str, int]:
    """These had other sections until [parallelism] was made, in March 2025."""
    return {f"parallelism.{name}": EARLY_2025, f"{section}.{name}": OF_2024}


def _piped(name: str, since: int) -> dict[str, int]:
    return {f"parallelism.pipeline_parallel_{name}": since}


_FLOAT8 = {"quantize.linear.float8": V0_2, "float8": OF_2024}
# For each of our names: torchtitan's spellings, newest first, each with the generation that introduced it.
# An empty spelling means that the option was removed. Of two from 2024, advice uses the first.
SPELLINGS: dict[str, dict[str, int]] = {
    "replicate": _moved("data_parallel_replicate_degree", "training"),
    "shard": _moved("data_parallel_shard_degree", "training") | {"training.data_parallel_degree": OF_2024},
    "reshard": _moved("fsdp_reshard_after_forward", "training"),
    "tp": _moved("tensor_parallel_degree", "training"),
    "cp": _moved("context_parallel_degree", "experimental"),
    "pp": _moved("pipeline_parallel_degree", "experimental") | {"training.pipeline_parallel_degree": OF_2024},
    "ep": {"parallelism.expert_parallel_degree": V0_1},
    "etp": {"": V0_3, "parallelism.expert_tensor_parallel_degree": V0_2},
    "sp": {"parallelism.enable_sequence_parallel": V0_3},
    "schedule": _moved("pipeline_parallel_schedule", "experimental"),
    "micro_batch": _piped("microbatch_size", EARLY_2025),
    "microbatches": {"": EARLY_2025} | _moved("pipeline_parallel_microbatches", "experimental"),
    "split_points": {"": V0_2} | _moved("pipeline_parallel_split_points", "experimental"),
    "chunk_layers": _piped("layers_per_stage", V0_1),
    "first_less": _piped("first_stage_less_layers", V0_2),
    "last_less": _piped("last_stage_less_layers", V0_2),
    "chunks": {"parallelism.module_fqns_per_model_part": V0_2},
    "local_batch": {"training.local_batch_size": V0_1, "training.batch_size": OF_2024},
    "batch": {"training.global_batch_size": V0_1},
    "seq_len": {"training.seq_len": OF_2024},
    "compute_dtype": {"training.mixed_precision_param": OF_2024},
    "reduce_dtype": {"training.mixed_precision_reduce": OF_2024},
    "stored_dtype": {"training.dtype": V0_2},
    "optimizer": {"": V0_3, "optimizer.name": OF_2024},
    "optimizer_kernel": {"optimizer.implementation": EARLY_2025},
    "offload": {"training.enable_cpu_offload": OF_2024},
    "no_graphs": {"training.disable_cuda_graphs": V0_3},
    "compile": {"compile.enable": V0_2, "training.compile": OF_2024},
    "compiled_parts": {"compile.components": V0_2},
    "async_tp": {"compile.enable_async_tensor_parallel": V0_3}
    | _moved("enable_async_tensor_parallel", "experimental"),
    "recompute": {"activation-checkpoint": V0_3, "activation_checkpoint.mode": OF_2024},
    "selective": {"": V0_3, "activation_checkpoint.selective_ac_option": OF_2024},
    "no_loss_parallel": {"": V0_3} | _moved("disable_loss_parallel", "training"),
    "rotation": {"": V0_3} | _moved("context_parallel_rotate_method", "experimental"),
    "dispatcher": {"": V0_3, "parallelism.expert_parallel_comm_backend": V0_2},
    "ep_overlap": {"": V0_3} | _piped("expert_parallel_overlap", V0_2),
    "balance": {"debug.moe_force_load_balance": V0_2, "training.debug_moe_force_load_balance": V0_2},
    "fp8_gather": {"": V0_3}
    | {f"{section}.enable_fsdp_float8_all_gather": since for section, since in _FLOAT8.items()},
    "fp8_recipe": {"": V0_3} | {f"{section}.recipe_name": since for section, since in _FLOAT8.items()},
}
_DEFAULTS = {
    **dict.fromkeys(
        ("replicate", "tp", "cp", "pp", "ep", "etp", "micro_batch", "first_less", "last_less"), 1
    ),
    "shard": -1,
    "reshard": "default",
    "schedule": "1F1B",
    "local_batch": 8,
    "seq_len": 2048,
    "compute_dtype": "bfloat16",
    "reduce_dtype": "float32",
    "stored_dtype": "float32",
    "optimizer": "AdamW",
    "optimizer_kernel": "fused",
    "recompute": "selective",
    "selective": "2",
    "rotation": "allgather",
    "compiled_parts": "model,loss",
    "dispatcher": "standard",
    **dict.fromkeys(("sp", "ep_overlap"), True),
    **dict.fromkeys(("offload", "no_graphs", "compile", "async_tp", "no_loss_parallel"), False),
    **dict.fromkeys(("balance", "fp8_gather"), False),
}
# How to tell a generation: by options that the next one no longer has. Oldest first.
_SIGNS = {
    OF_2024: r"^(training|experimental)\.(\w+-parallel|enable-async)|^float8\.enable-float8-linear",
    EARLY_2025: r"^training\.batch-size",
    V0_1: r"^training\.compile|^(float8|mx)\.|split-points$",
}


def _negation(name: str) -> str:
    section, _, key = name.rpartition(".")
    return f"{section}.no_{key}"


@dataclass(frozen=True)
class Release:
    """A file's options under our own names, whichever release of torchtitan it was written for."""

    options: Options
    generation: int = V0_3

    @classmethod
    def of(cls, options: Options) -> "Release":
        if options.has("module") or options.has("config"):
            return cls(options)
        for generation, sign in _SIGNS.items():
            if any(re.search(sign, key[:200]) for key in options.values):
                return cls(options, generation)
        reads_toml = any(map(options.has, ("model.name", "model.flavor", "job.config_file"))) or any(
            "." in name and not name.startswith("--") for name in options.spellings.values()
        )
        return cls(options, V0_2 if reads_toml else V0_3)

    @property
    def year(self) -> int:
        return _YEARS[self.generation]

    def name(self, ours: str) -> str:
        """The option's name in the file, or else in the file's release. Empty if that release lacks it."""
        spellings = SPELLINGS[ours]
        present = (each for each in spellings if self.options.has(each) or self.options.has(_negation(each)))
        usual = (each for each, since in spellings.items() if since <= self.generation)
        return next(filter(None, present), "") or next(usual, "")

    def set_defaults(self, values: dict[str, object] | None = None) -> None:
        """Set defaults by our names. Without `values`, torchtitan's own defaults."""
        for ours, value in (_DEFAULTS if values is None else values).items():
            if name := self.name(ours):
                self.options.set_defaults({name: value})

    def text(self, ours: str) -> str | None:
        return self.options.text(name) if (name := self.name(ours)) else None

    def count(self, ours: str, *, least: int = 1, otherwise: int = 1) -> int:
        number = self.options.whole(name, least=least) if (name := self.name(ours)) else None
        return otherwise if number is None else number

    def is_on(self, ours: str) -> bool:
        """A switch is bare or negated on the command line, and true or false in TOML."""
        name = self.name(ours)
        if not name:
            return False
        negated = self.options.present(_negation(name))
        return self.options.truth(name) and not negated

    def settings(self, values: dict[str, object]) -> Settings:
        """`values` as TOML keys or as flags, whichever the file uses. Options it lacks are dropped."""
        settings: Settings = {}
        for ours, value in values.items():
            name = self.name(ours)
            if name == "activation-checkpoint":  # a subcommand, and no flag
                settings[name] = value
            elif name and self._is_in_toml(name):
                settings[name] = list(value) if isinstance(value, tuple) else value
            elif name:
                settings |= self._flags(f"--{name}", value)
        return settings

    def _is_in_toml(self, name: str) -> bool:
        spellings = self.options.spellings
        if key_of(name) in spellings:
            return not spellings[key_of(name)].startswith("--")
        return (
            bool(spellings) and self.generation < V0_3 and not any(s[:2] == "--" for s in spellings.values())
        )

    def _flags(self, flag: str, value: object) -> Settings:
        if isinstance(value, tuple):  # its parser takes a list as one word, with commas
            return {flag: ",".join(value)}
        if isinstance(value, list):
            return {flag: tuple(map(",".join, value))}
        if not isinstance(value, bool):
            return {flag: value}
        differs = value != (self.options.defaults.get(key_of(flag)) == "true")
        return {flag: (value and differs) or None, _negation(flag): (differs and not value) or None}
