import os
import stat

import pytest
from jobs import job

import meshplan
from meshplan.cli.output import save_json
from meshplan.errors import InputError
from meshplan.files import check_writable, write_text


def test_a_link_stays_a_link_and_a_mode_stays(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.write_text("old")
    real.chmod(0o600)
    link.symlink_to(real)
    write_text(link, "new", force=True)
    assert (link.is_symlink(), real.read_text(), stat.S_IMODE(real.stat().st_mode)) == (True, "new", 0o600)
    write_text(link, "#!", force=True, executable=True)
    assert stat.S_IMODE(real.stat().st_mode) == 0o700


def test_a_pipe_is_written_into(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "text", force=False)
    assert (os.read(reader, 99), pipe.is_fifo()) == (b"text", True)
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.json", "{\n"), ("a.jsonl", '{"'), ("a.yaml", "version: 1"), ("a.TOML", "version = 1")],
)
def test_a_file_is_in_the_format_that_its_name_says(name, start, tmp_path):
    original = job("deepseek-v3", chips=256, batch=512, pp=8, ep=32, id="1e9", offload=["optimizer"])
    save_json(tmp_path / name, original.to_dict(), force=False)
    assert (tmp_path / name).read_text().startswith(start)
    assert meshplan.load_job(tmp_path / name) == original


def test_what_would_lose_a_file_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "x")
    with pytest.raises(InputError, match="two outputs"):
        check_writable([tmp_path / "x", tmp_path / "link"], force=True)
    with pytest.raises(InputError, match="also the input"):
        check_writable([tmp_path / "link"], force=True, inputs=[tmp_path / "x"])
    with pytest.raises(InputError, match="not csv"):
        save_json(tmp_path / "job.csv", {}, force=False)


def test_an_export_leaves_no_stale_slurm_script(cli, tmp_path):
    for name, chips in (("old.json", 16), ("new.json", 32)):
        save_json(tmp_path / name, job(chips=chips).to_dict(), force=False)
    script = tmp_path / "run" / "slurm.sbatch"
    cli("export", tmp_path / "old.json", "-o", script.parent, "--slurm")
    script.write_text(script.read_text().replace("--exclusive", "--exclusive\n#SBATCH --account=ours"))
    assert cli("export", tmp_path / "new.json", "-o", script.parent, "--force").status == 0
    assert "#SBATCH --nodes=4\n" in script.read_text()
    assert "--account=ours" in script.read_text()
    script.write_text("#SBATCH -N 2\nsrun ./launch.sh")
    assert "may not suit" in cli("export", tmp_path / "old.json", "-o", script.parent, "--force").err
