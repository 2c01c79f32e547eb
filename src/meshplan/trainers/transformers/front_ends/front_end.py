"""The `FrontEnd` class, which describes a program such as Axolotl, and makes a `ConfigFormat` of it."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

from meshplan.launch_files.config_format import ConfigFormat, Invocation, Reading
from meshplan.launch_files.options import Options, Settings, any_of, key_of
from meshplan.launch_files.programs import base_names
from meshplan.spec.job import Job
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers import settings
from meshplan.trainers.transformers.arguments import Script
from meshplan.trainers.transformers.front_ends.translation import Translation
from meshplan.trainers.transformers.read import reading_of
from meshplan.trainers.transformers.unmodelled import format_of

_PRIORITY = 60  # above Megatron's and the Trainer's, whose flags the front ends share
# The newest Trainer has these, but the front ends set up recomputation and Liger themselves.
_NEVER_ADVISED = ("gradient-checkpointing-kwargs", "liger-kernel-config")
_REPLICA_BYTES = {"fp32": 16, "none": 8}  # bytes per parameter under AdamW, by `master_weights`
_DEEPSPEED_KEYS = ("zero-optimization.", "config.", "train-micro-batch-size-per-gpu")


@dataclass(frozen=True)
class FrontEnd:
    name: str  # of its table in unmodelled.toml
    script: Script
    # Given a command's words without their folders: where its arguments start, or None for another program.
    arguments_at: Callable[[list[str]], int | None]
    owns: Callable[[dict[Any, Any]], bool]  # whether a configuration file is written for this front end
    # Reads the options into the `Translation`. Returns the call, with the number of chips that it starts.
    translate: Callable[[Translation, Invocation, int], Invocation]
    switches: Callable[[Job, Translation], Settings]  # a job's settings, in the front end's own keys

    def format(self) -> ConfigFormat:
        def read(call: Invocation) -> Reading:
            return self._read(call, shared)

        shared = format_of(
            self.script.title,
            "transformers",
            self._recognises,
            read,
            priority=_PRIORITY,
            speed_only=self._listed("speed_only").pattern,
            saves_memory=self._listed("saves_memory", "saves_memory_*").pattern,
            costs_memory=self._listed("costs_memory", "costs_memory_*").pattern,
        )
        return replace(shared, settings_for=self._settings_for, follows_rules=False)

    def _listed(self, effect: str, *more: str) -> re.Pattern[str]:
        """The options that unmodelled.toml lists with this effect."""
        return any_of(_unmodelled_options()[self.name].get(effect, ""), *more)

    def _recognises(self, words: list[str], document: dict[Any, Any]) -> bool:
        return self.arguments_at(base_names(words)) is not None or self.owns(document)

    def _read(self, call: Invocation, shared: ConfigFormat) -> Reading:
        arguments = Translation(self.script)
        # A script of another name, such as src/train.py, is known by the file that it is given.
        at = self.arguments_at(base_names(call.words)) or len(call.words) - len(call.arguments)
        call = self.translate(arguments, call, at)
        # `translate` has applied --precision. Hide it from the shared reader, which would turn autocast on.
        reading = reading_of(arguments, replace(call, given=replace(call.given, precision=None)))
        _warn_of_unseen_sharding(arguments, call, reading)
        harmless, either_way = self._listed("harmless"), self._listed("either_way")
        arguments.accept(*(key for key in arguments.values if harmless.match(key[:200])))
        arguments.accept_switched_off(either_way, shared.speed_only, shared.saves_memory, shared.costs_memory)
        return replace(
            reading,
            cluster=reading.cluster | arguments.cluster,
            layout=reading.layout | arguments.layout,
            recipe=reading.recipe | arguments.recipe,
        )

    def _settings_for(self, job: Job, arguments: Options) -> Settings:
        assert isinstance(arguments, Translation)
        has_deepspeed_file = key_of(deepspeed.STAGE) in arguments.values
        foreign = _NEVER_ADVISED + _DEEPSPEED_KEYS * (not has_deepspeed_file)
        shared = {
            name: value
            for name, value in settings.settings_for(job, arguments).items()
            if key_of(name) not in arguments.implied and not key_of(name).startswith(foreign)
        }
        own = self.switches(job, arguments)
        return shared | (settings.as_flags(own) if arguments.as_flags else own)


def _warn_of_unseen_sharding(arguments: Translation, call: Invocation, reading: Reading) -> None:
    """A file alone may be started by a launcher that shards it. That matters where a replica cannot fit."""
    model, recipe = call.given.model or reading.model, reading.recipe
    if call.words or arguments.sharded_by or reading.cluster["chips"] == 1 or "lora" in recipe or not model:
        return
    if model.params * _REPLICA_BYTES[recipe["master_weights"]] > call.chip.hbm_bytes:
        arguments.list_unmodelled("saves", "the launcher's sharding,", "if it has any")
        arguments.notes.append(
            "It sets up no sharding, so every chip holds a whole replica. If the command that launches it "
            "adds FSDP or DeepSpeed, check that command instead."
        )


@cache
def _unmodelled_options() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("unmodelled.toml").read_text(encoding="utf-8"))
