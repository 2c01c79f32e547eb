"""Run meshplan on the lowest version of each dependency that pyproject.toml allows.

    python scripts/lowest_versions.py [NAME==VERSION ...]

Their own dependencies stay at the newest that they accept, as pip would give a user. An argument tries
another lowest version. The environment is kept in $MESHPLAN_LOWEST_ENV or ~/.cache/meshplan/lowest.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TEST_TOOLS = ("pytest", "hypothesis", "httpx", "playwright")  # the last is imported, but starts no browser
# Between them these use every dependency: each command, its help, the server, tables, charts and the Hub.
TESTS = (
    "tests/cli",
    "tests/compatibility",
    "tests/handoff/test_advice.py",
    "tests/laws/test_fit_command.py",
    "tests/laws/test_loss_tables.py",
    "tests/models/test_loading.py",
    "tests/readers/test_documents.py",
    "tests/web/test_api.py",
)


def lowest(requirements: list[str]) -> dict[str, str]:
    bounds = {each: re.match(r"([\w.-]+)[>=]=([\w.]+)", each) for each in requirements}
    for requirement in [each for each, bound in bounds.items() if not bound]:
        sys.exit(f"{requirement} has no lowest version. Give it one, as in name>=1.2.")
    return {bound[1]: bound[2] for bound in bounds.values() if bound}


def main() -> int:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = [f"{name}=={version}" for name, version in lowest([*declared, *sys.argv[1:]]).items()]
    folder = Path(os.environ.get("MESHPLAN_LOWEST_ENV", Path.home() / ".cache/meshplan/lowest"))
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = ["install", "--quiet", "--upgrade", "--upgrade-strategy", "eager", "--only-binary", ":all:"]
    subprocess.run([python, "-m", "pip", *install, *pins, *TEST_TOOLS], check=True)
    print(" ".join(pins), flush=True)
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OPENBLAS_NUM_THREADS": "1"}
    chosen = ["-m", "not (engine or browser or docs or peers)", *TESTS]
    return subprocess.run([python, "-m", "pytest", "-q", *chosen], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
