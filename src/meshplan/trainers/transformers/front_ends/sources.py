"""Where a front end's options and its number of chips come from: files, overrides and the environment."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from meshplan.catalog.hardware import LARGEST_HOST
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options, key_of
from meshplan.launch_files.programs import base_names
from meshplan.launch_files.shell.unknown import is_unknown, known_part
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.transformers import gather
from meshplan.trainers.transformers.arguments import Arguments
from meshplan.trainers.transformers.front_ends.translation import Translation

_FOLDERS_UP = 4
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "torch.distributed", "accelerate.commands")
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")


def is_document(word: str) -> bool:
    return known_part(word).endswith((".yaml", ".yml", ".json"))


def nearby(call: Invocation, path: str) -> str | None:
    """Look for the file here and some folders up, as these projects give paths from the repository's root."""
    ups = range(1 if path.startswith("/") or is_unknown(path) else _FOLDERS_UP + 1)
    return next((place for up in ups if call.open(place := "../" * up + path)), None)


def add_configuration(arguments: Translation, call: Invocation, at: int, path: str | None) -> None:
    """Add the launcher's options (the words before `at`), then those in `path` or in the checked file."""
    accelerate.add_launcher(arguments, call, call.words[:at], Arguments())
    document = call.open_document(nearby(call, path) or path) if path else call.document or {}
    gather.add_document(arguments, call, document)
    arguments.as_flags = not document


def add_overrides(arguments: Translation, words: list[str]) -> None:
    """OmegaConf's `key=value`. `key=null` and torchtune's `~key` remove one."""
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals or name.startswith("~")):
            if known_part(word):
                raise InputError(f"{known_part(word)[:80]} is not an override. Write it as key=value.")
            arguments.unresolved.append(word)
        elif not equals or value in ("null", "None"):
            key = key_of(name.removeprefix("~"))
            arguments.drop([each for each in arguments.values if f"{each}.".startswith(f"{key}.")])
        else:
            arguments.add(f"{name}._component_" if arguments.has(f"{name}._component_") else name, value)


def follow_references(arguments: Translation) -> None:
    """OmegaConf's `${key}`, where it is the whole value."""
    for key in arguments.values:
        value, seen = arguments.peek(key), {key}
        while (found := _REFERENCE.fullmatch(value or "")) and found[1] not in seen and len(seen) < 10:
            seen.add(found[1])
            value = arguments.peek(found[1])
        if len(seen) > 1:
            arguments.implied[key] = value if value is not None else arguments.peek(key)


def count_in(variables: Mapping[str, Any], name: str) -> int | None:
    options = Options()
    options.add_document({name: variables.get(name) or None})
    return options.whole(name, flag="--chips N")


def has_launcher(call: Invocation, at: int) -> bool:
    return any(word.startswith(_LAUNCHERS) for word in base_names(call.words[:at]))


def with_processes(
    arguments: Translation, call: Invocation, each: int | None, nodes: int | None
) -> Invocation:
    """For a front end that starts its own processes, `each` on every node: the call with that many chips."""
    if not each:
        return call
    total = each * (nodes or 1)
    if "chips" in call.given.cluster:
        if total != call.chips:
            arguments.notes.append(
                f"It starts {total} processes; it is priced on {call.chips} chips, as asked."
            )
        return call
    if (
        total > each
        and each < call.chip.scale_up_domain <= LARGEST_HOST
        and "chips_per_node" not in call.given.cluster
    ):
        arguments.cluster["chips_per_node"] = each
    return replace(call, chips=total)


def sized_by_environment(
    arguments: Translation, call: Invocation, variables: Mapping[str, Any], otherwise: int | None
) -> Invocation:
    """NNODES and NPROC_PER_NODE, from which LLaMA-Factory and ms-swift make a torchrun command."""
    try:
        each, nodes = count_in(variables, "NPROC_PER_NODE") or otherwise, count_in(variables, "NNODES")
    except InputError as unknown:
        return call if isinstance(call.chips, int) else replace(call, chips=unknown)
    return with_processes(arguments, call, each, nodes)
