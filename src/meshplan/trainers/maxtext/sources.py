"""Where a MaxText run's options come from: YAML files, M_ variables and arguments."""

import re
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Invocation
from meshplan.launch_files.options import Options, Settings, key_of, text_of
from meshplan.launch_files.shell.unknown import known_part
from meshplan.trainers.maxtext.keys import MESH_TABLES, OFF, STOCK
from meshplan.trainers.maxtext.shape import SHAPE_KEYS

_PROGRAM = re.compile(r"maxtext[./](\w+[./])*train(_compile)?(\.py)?$", re.IGNORECASE)
_OWN_KEY = re.compile(
    r"(ici|dcn)_\w+_parallelism|per_device_batch_size|base_emb_dim|max_target_length|base_config"
)
_RUNNER = re.compile(r"benchmarks?[./]benchmark_runner")
_WHOLE_BASE = 200  # keys
_DEEPEST_BASE = 8


def recognises(words: list[str], document: dict[Any, Any]) -> bool:
    keys = [word.partition("=")[0] for word in words if "=" in word] + list(map(str, document))
    programs = (_PROGRAM.search(word[-200:]) or _RUNNER.search(word) for word in words)
    return any(map(_OWN_KEY.fullmatch, keys)) or any(programs)


def _is_stock(path: str, call: Invocation) -> bool:
    return path.endswith("base.yml") and call.open(path) is None


def _document(call: Invocation, words: list[str], notes: list[str]) -> dict[Any, Any]:
    """The YAML file, merged with the files that it names as `base_config`."""
    path = next((word for word in words if word.endswith((".yml", ".yaml")) and "=" not in word), None)
    document = call.document or ({} if path is None or _is_stock(path, call) else call.open_document(path))
    base = document.get("base_config")
    for _ in range(_DEEPEST_BASE):
        if not isinstance(base, str) or _is_stock(base, call):
            break
        if call.open(base) is None:
            notes.append(f"Its base_config {shown(base)} is not beside it; base.yml stands in.")
            break
        parent = call.open_document(base)
        document, base = parent | document, parent.get("base_config")
    return document


def _arguments(words: list[str], call: Invocation) -> Options:
    arguments = Options()
    variables = [f"{name}={value}" for name, value in call.variables.items() if name.startswith("M_")]
    for word in [*variables, *words]:
        name, equals, value = word.partition("=")
        if equals and re.fullmatch(r"M_[A-Z]\w*", name):  # configs/pyconfig.py reads M_STEPS as steps
            arguments.add(name[2:].lower(), value)
        elif equals and re.fullmatch(r"[a-z][\w.]*", known_part(name)):
            arguments.add(name, re.sub(r"""^(["'])(.*)\1$""", r"\2", value))  # OmegaConf drops quotes too
        elif not known_part(word):
            arguments.unresolved.append(word)
    return arguments


def gather(call: Invocation, defaults: Settings, notes: list[str]) -> Options:
    if any(map(_RUNNER.search, call.words)):
        raise InputError(
            "it starts MaxText's benchmark runner, which keeps each model's settings in Python. "
            "Check the train command that the runner prints."
        )
    options, words = Options(defaults), call.arguments
    document, arguments = _document(call, words, notes), _arguments(words, call)
    options.add_document(document)
    if len(document) > _WHOLE_BASE:
        options.accept(*MESH_TABLES)
    if (arguments.peek("model_name") or options.peek("model_name") or "default") != "default":
        options.drop(SHAPE_KEYS)  # a named model wins over the YAML, though not over arguments
    options.absorb(arguments)
    return options


def accept_usual(options: Options, exported: Settings) -> None:
    """Mark an option as modelled if it has MaxText's default, or the value that an export would give it."""
    stock, tuned = (
        {key_of(key): text_of(value).lower() for key, value in each.items()} for each in (STOCK, exported)
    )
    for key in options.values:
        value = (options.peek(key) or "").lower()
        if value == tuned.get(key) or (value == stock[key] if key in stock else value in OFF):
            options.accept(key)
