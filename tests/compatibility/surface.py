"""The public surface as lines. Run this file to add new lines to surface.txt; it never removes one."""

import contextlib
import dataclasses
import inspect
import io
import json
import tempfile
import typing
from pathlib import Path

import typer
from pydantic import BaseModel

import meshplan
from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.models import model_names
from meshplan.cli.main import build_app, main
from meshplan.web.app import create_app

PINNED = Path(__file__).with_name("surface.txt")
EXAMPLES = Path(__file__).parents[2] / "examples"
STORED = Path(__file__).with_name("stored")
_PLAN = "plan llama-3-8b --hardware h100 --seq-len 8192 --batch 64 --tokens 1T --chips"
QUICK = [
    f"{_PLAN} 16",
    f"{_PLAN} 16,32",
    "plan gpt2 --hardware h100 --seq-len 1024 --batch 64 --tokens 10B --days 1",
    "plan {stored}/phases-v1.yaml",
    "estimate {examples}/job.yaml --tokens 1T",
    "diagnose {examples}/job.yaml --log {examples}/slow-run.log",
    "model",
    "model gpt2",
    "hardware",
    "hardware h100",
    "roofline llama-3-70b --hardware tpu-v5p --batch-tokens 2M --dp 512 --tp 8",
    "budget --flops 1e23",
    "fit {examples}/losses.csv",
    "validate",
    "calibrate --log {examples}/megatron.log --job {examples}/job.yaml -o {out} "
    "--nccl {examples}/nccl-tests.txt",
    "export {examples}/job.yaml -o {out}",
    "check {examples}/megatron-qwen3-30b-a3b.sh --hardware h100",
]
ON_TORCH = ["run {examples}/tiny.yaml --steps 2", "rehearse {examples}/tiny.yaml"]
# Keys whose own keys are data, or are pinned under a type of the API.
_LEAVES = (
    "by_",
    "memory_by_",
    "regret",
    "sources",
    "source",
    "inputs",
    "job",
    "estimate",
    "plan",
    "model",
    "law",
)


def _fields(kind, path):
    """Every key of a result or a spec. Those of the API's other types stand under their own names."""
    if isinstance(kind, type) and ("." not in path or kind.__name__ not in meshplan.__all__):
        if issubclass(kind, BaseModel):
            fields = {name: field.annotation for name, field in kind.model_fields.items()}
        else:
            fields = typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
        for name, annotation in fields.items():
            yield f"key {path}.{name}"
            yield from _fields(annotation, f"{path}.{name}")
    for argument in typing.get_args(kind):
        yield from _fields(argument, path)


def _keys(data, path):
    for item in data if isinstance(data, list) else ():
        yield from _keys(item, path)
    for key, value in data.items() if isinstance(data, dict) else ():
        yield f"json {path}.{key}"
        if not (key in _LEAVES or key.startswith(_LEAVES[:2])):
            yield from _keys(value, f"{path}.{key}")


def printed(commands):
    """The keys that the commands really print."""
    lines = set()
    for command in commands:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as output:
            words = [
                word.format(examples=EXAMPLES, stored=STORED, out=f"{folder}/out") for word in command.split()
            ]
            assert main([*words, "--json"]) == 0, command
        lines |= set(_keys(json.loads(output.getvalue()), words[0]))
    return lines


def declared():
    lines = {f"preset {name}" for name in (*model_names(), *hardware_names())}
    for name in meshplan.__all__:
        value = getattr(meshplan, name)
        lines |= {f"name {name}", *_fields(value, name)}
        if inspect.isfunction(value):
            lines |= {f"argument {name}({each})" for each in inspect.signature(value).parameters}
    for name, command in typer.main.get_command(build_app()).commands.items():
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        lines |= {f"command {name}", *(f"flag {name} {flag}" for flag in flags if flag.startswith("-"))}
    paths = create_app().openapi()["paths"]
    return lines | {
        f"route {verb} {path}" for path in paths if path.startswith("/api/v1") for verb in paths[path]
    }


def pinned(*, on_torch):
    lines = PINNED.read_text().splitlines()
    return {line for line in lines if line.startswith(("json run.", "json rehearse.")) == on_torch}


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text(
        "\n".join(sorted({*PINNED.read_text().splitlines(), *declared(), *printed(QUICK + ON_TORCH)})) + "\n"
    )
