"""Under Pyodide: answer the page's first questions, and zip the packages with bytecode for what they used."""

import json
import marshal
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

PACKAGES, SITE = Path("/packages"), Path("/site")
UNCHECKED_HEADER = MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)  # PEP 552: valid without its source


def built_in_answers() -> list[dict[str, object]]:
    from meshplan.web.routes import ROUTES, respond

    for route in ROUTES.values():  # so that a package that the site lacks fails the build, not a visitor
        import_module(f"meshplan.web.{route.module}")
    import_module("meshplan.handoff.export")
    scene = {key: value for key, value in json.loads(os.environ["PAGE_DEFAULTS"]).items() if key != "view"}
    machines = {key: scene[key] for key in ("hardware", "chips", "seq_len")}
    answers = []
    for route, body in {"choices": {}, "plan": scene, "budget": machines, "why/schemes": {}}.items():
        answer = json.loads(respond(route, json.dumps(body)))
        assert "error" not in answer, answer
        answers.append({"route": route, "body": body, "answer": answer})
    return answers


def write_zip(target: Path, root: str, files: Iterable[tuple[str, bytes]]) -> None:
    """Compiling is most of a cold start, so a module that has been imported goes in as bytecode."""
    imported = {getattr(module, "__file__", None) for module in list(sys.modules.values())}
    with ZipFile(target, "w", ZIP_DEFLATED) as archive:
        for name, data in files:
            path = f"{root}/{name}"
            if name.endswith(".py") and path in imported:
                archive.writestr(f"{name}c", UNCHECKED_HEADER + marshal.dumps(compile(data, path, "exec")))
            else:
                archive.writestr(name, data)


def main() -> None:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(PACKAGES))
    (SITE / "built-in.json").write_text(json.dumps(built_in_answers(), separators=(",", ":")))
    paths = sorted(path for path in PACKAGES.rglob("*") if path.is_file())
    packages = ((str(path.relative_to(PACKAGES)), path.read_bytes()) for path in paths)
    write_zip(SITE / "python" / "packages.zip", str(PACKAGES), packages)
    stdlib = next(entry for entry in sys.path if entry.endswith(".zip"))
    with ZipFile(stdlib) as source:
        modules = ((name, source.read(name)) for name in source.namelist())
        write_zip(SITE / "python" / "python_stdlib.zip", stdlib, modules)


if __name__ == "__main__":
    main()
