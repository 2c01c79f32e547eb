"""What has been offered stays on offer, and what has been stored still opens. Never edit stored/.

The stored checkpoint is with the engine's tests, and the stored link with the page's.
"""

import json
from pathlib import Path

import pytest
from compatibility import surface

import meshplan
from meshplan.readers.laws import load_law
from meshplan.readers.profiles import read_profile

STORED = Path(__file__).with_name("stored")


def within(stored, opened):
    """Whether all that was stored came through. A later release may add keys."""
    if isinstance(stored, dict):
        return all(key in opened and within(value, opened[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(opened) and all(map(within, stored, opened))
    return stored == opened


def test_the_surface_is_the_pinned_one():
    now, pinned = surface.declared() | surface.printed(surface.QUICK), surface.pinned(on_torch=False)
    assert sorted(pinned - now) == [], "These were released, and must keep working."
    assert sorted(now - pinned) == [], "If these are meant to be kept for good, run surface.py."


@pytest.mark.engine
def test_the_engine_prints_the_pinned_keys():
    assert surface.printed(surface.ON_TORCH) == surface.pinned(on_torch=True)


@pytest.mark.parametrize(
    ("name", "reopen"),
    [
        ("job-v1.json", lambda path: meshplan.load_job(path).to_dict()),
        ("job-v1-with-recipe.json", lambda path: meshplan.load_job(path).to_dict()),
        ("model-v1.json", lambda path: meshplan.load_model(path).to_dict() | {"version": 1}),
        ("hardware-v1.json", lambda path: meshplan.load_hardware(path).to_dict() | {"version": 1}),
        ("profile-v1.json", lambda path: read_profile(path).to_dict()),
        ("profile-v1-with-spread.json", lambda path: read_profile(path).to_dict()),
        ("law-v1.json", lambda path: load_law(path).to_file()),
    ],
)
def test_a_stored_file_opens_whole(name, reopen):
    assert within(json.loads((STORED / name).read_text()), reopen(STORED / name))


def test_stored_files_work_together(cli):
    job = STORED / "job-v1.json"
    plain, tuned = (
        cli("estimate", job, "--json", *more).json for more in ([], ["--profile", STORED / "profile-v1.json"])
    )
    assert plain["step_time_s"] != tuned["step_time_s"]
    assert cli("budget", "--flops", "1e22", "--law", STORED / "law-v1.json", "--json").json["params"] > 1e9


def test_an_exported_launch_reads_back_without_flags(cli):
    stored = json.loads((STORED / "job-v1.json").read_text())
    assert within(stored["layout"], cli("check", STORED / "launch-v1.sh", "--json").json["job"]["layout"])


@pytest.mark.parametrize("folder", sorted((STORED / "exports").iterdir()), ids=lambda folder: folder.name)
def test_each_trainers_stored_export_reads_as_its_job(cli, folder):
    stored = json.loads((folder / "job.json").read_text())
    read = cli("check", folder / "launch.sh", "--json").json
    assert all(within(stored[part], read["job"][part]) for part in ("cluster", "workload", "layout"))
    assert within(stored.get("recipe", {}), read["estimate"]["recipe"])


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("job-v1.json", meshplan.load_job),
        ("model-v1.json", meshplan.load_model),
        ("hardware-v1.json", meshplan.load_hardware),
        ("profile-v1.json", read_profile),
        ("law-v1.json", load_law),
    ],
)
def test_a_later_version_asks_for_an_upgrade(name, load, tmp_path):
    later = json.loads((STORED / name).read_text()) | {"version": 2, "unheard_of": 1}
    (tmp_path / name).write_text(json.dumps(later))
    with pytest.raises(meshplan.InputError, match="Upgrade meshplan"):
        load(tmp_path / name)
