"""Scores `check` on the real launch files of ../shared/launch-files, whose index has their right values."""

import contextlib
import io
import json
from functools import reduce

from meshplan.cli.main import main


def samples_in(folder):
    return [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines() if line.strip()]


def checked(folder, sample, *more):
    """The exit status, and the JSON or else the message."""
    out, err = io.StringIO(), io.StringIO()
    start = contextlib.chdir(folder / sample.get("run_from", "."))
    with start, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["check", str(folder / sample["file"]), *sample["flags"], "--json", *more])
    return status, json.loads(out.getvalue()) if out.getvalue() else err.getvalue().strip()


def grade(sample, status, result):
    """Right, named (a refusal that is allowed), refused, misread or falsely out of memory; and why."""
    if status:
        return "named" if sample["may_refuse"] and "this is a" in result else "refused", result
    job = result["job"] | {"recipe": result["estimate"].get("recipe") or result["job"]["recipe"]}
    read = {
        key: reduce(lambda part, step: (part or {}).get(step), key.split("."), job) for key in sample["right"]
    }
    if wrong := {key: value for key, value in read.items() if value != sample["right"][key]}:
        return "misread", str(wrong)
    if sample.get("its_authors_run_it") and not (result["estimate"]["fits"] or result["undecided_by"]):
        return "falsely out of memory", f"{result['estimate']['memory']['allocated_gib']:.0f} GiB"
    return "right", ", ".join(result["undecided_by"])
