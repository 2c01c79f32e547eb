"""Write the explorer as a static folder that any host can serve: python scripts/build_site.py [FOLDER]

It needs Node.js, and `npm ci` for Pyodide. pip fetches the wheels.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from meshplan.web.app import PAGE_FILES, STATIC
from meshplan.web.guard import PAGE_POLICY

ROOT = Path(__file__).resolve().parents[1]
PYODIDE = ROOT / "node_modules" / "pyodide"
MOST_BYTES = 40_000_000

WEBASSEMBLY_OR_PURE = ("numpy", "openpyxl", "pydantic")
PURE_WITHOUT_ITS_EXTENSION = "pyyaml"  # it has no wheel for Pyodide, and runs as well without libyaml
NEVER_IMPORTED = (
    *("_yaml", "yaml/*.so", "yaml/*.pyd", "pydantic/v1", "**/*.pyi", "**/__pycache__"),
    *("numpy/**/tests", "numpy/f2py", "numpy/_core/include", "numpy/**/*.a", "numpy/random/_examples"),
    *("meshplan/cli", "meshplan/engine", "meshplan/web/static"),
)
# Not every host serves .mjs as JavaScript.
PYODIDE_FILES = {"pyodide.mjs": "pyodide.js", "pyodide.asm.mjs": "pyodide.asm.js"}
PYODIDE_FILES |= {name: name for name in ("pyodide.asm.wasm", "pyodide-lock.json")}
COUNTED_AS_THEY_LOAD = ("pyodide.asm.wasm", "pyodide-lock.json", "python_stdlib.zip", "packages.zip")


def requirement(name: str) -> str:
    """With the bounds that the project sets."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = next(each for each in project["dependencies"] if re.match(rf"{name}\b", each))
    # A bound that names a release candidate lets pip take one, and NumPy's first wheels for Pyodide are such.
    return f"{wanted},>=2.0rc1" if name == "numpy" else wanted


def gather_packages(folder: Path) -> None:
    build = json.loads((PYODIDE / "pyodide-lock.json").read_text(encoding="utf-8"))["info"]
    target = [
        "--python-version",
        build["python"],
        "--platform",
        f"pyemscripten_{build['abi_version']}_wasm32",
    ]
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "-d", wheels]
        subprocess.run([*download, *target, *map(requirement, WEBASSEMBLY_OR_PURE)], check=True)
        subprocess.run([*download, "--no-deps", requirement(PURE_WITHOUT_ITS_EXTENSION)], check=True)
        for wheel in Path(wheels).glob("*.whl"):
            shutil.unpack_archive(wheel, folder, "zip")
    shutil.copytree(STATIC.parents[1], folder / "meshplan")
    for pattern in NEVER_IMPORTED:
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def write_python(site: Path) -> None:
    """Pyodide itself compiles the bytecode and works out the built-in answers, which proves that it can."""
    folder = site / "python"
    folder.mkdir()
    for name, served_as in PYODIDE_FILES.items():
        shutil.copyfile(PYODIDE / name, folder / served_as)
    with tempfile.TemporaryDirectory() as packages:
        gather_packages(Path(packages))
        subprocess.run(["node", ROOT / "scripts" / "site" / "in_pyodide.js", packages, site], check=True)
    size = sum((folder / name).stat().st_size for name in COUNTED_AS_THEY_LOAD)
    (folder / "sizes.json").write_text(json.dumps({"bytes": size}), encoding="utf-8")


def write_page(site: Path) -> None:
    shutil.copytree(STATIC, site / "static", ignore=shutil.ignore_patterns("index.html"))
    for name, path in PAGE_FILES.items():
        shutil.copyfile(path, site / name)
    # A static host sends no policy, so the page states its own.
    policy = f'<meta http-equiv="Content-Security-Policy" content="{PAGE_POLICY}" />'
    page = (site / "index.html").read_text(encoding="utf-8")
    page = page.replace('data-python="server"', 'data-python="worker"').replace("<title>", f"{policy}<title>")
    (site / "index.html").write_text(page, encoding="utf-8")


def build(folder: Path) -> int:
    """The site's size in bytes. An earlier site is replaced only by a whole new one."""
    if not PYODIDE.is_dir() or not shutil.which("node"):
        sys.exit("The site needs Node.js and Pyodide. Install Node.js, then run npm ci.")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_free and not (folder / "built-in.json").is_file():
        sys.exit(f"{folder} holds something other than an earlier site. Name another folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as beside:
        site = Path(beside) / "site"
        write_page(site)
        write_python(site)
        size = sum(path.stat().st_size for path in site.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            sys.exit(f"The site would take {size / 1e6:.0f} MB, over its limit of {MOST_BYTES / 1e6:.0f}.")
        if folder.exists():
            folder.rename(Path(beside) / "earlier")
        site.rename(folder)
    return size


if __name__ == "__main__":
    where = Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT / "site"
    print(f"Wrote {where}: {build(where) / 1e6:.1f} MB. Try it with: python -m http.server -d {where}")
