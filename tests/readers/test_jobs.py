import contextlib
import copy
import io
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.readers import jobs as reader
from meshplan.readers.hardware import load_hardware
from meshplan.readers.jobs import BadJob, job_from, parse_jobs, read_job, read_jobs
from meshplan.readers.profiles import parse_profile
from meshplan.spec.job import Job

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SHAPE = {"layers": 4, "hidden": 256, "ffn": 1024, "heads": 4, "kv_heads": 4, "head_dim": 64, "vocab": 1000}
JOB = {
    "model": SHAPE,
    "cluster": {"hardware": "h100", "chips": 8},
    "workload": {"seq_len": "2Ki", "global_batch": 16},
    "layout": {"tp": 2},
}
THREE = [JOB | {"id": 1}, JOB | {"id": "odd", "layout": {"tp": 3}}, JOB | {"id": 3}]
LINES = "\n".join(map(json.dumps, THREE))


def test_the_example():
    job = read_job(EXAMPLES / "job.yaml")
    assert (job.id, job.model.params, job.layout.dp, job.microbatches) == ("llama-8b", 8_030_261_248, 8, 16)


@pytest.mark.parametrize(
    ("name", "text", "where"),
    [
        ("a.jsonl", LINES, "line 2"),
        ("a.json", "\n" + LINES.replace("\n", "\n\n"), "line 4"),
        ("piped", "# a sweep\n" + LINES, "line 3"),
        ("a.json", json.dumps(THREE), "job 2"),
        ("a.json", "[\n" + LINES.replace("\n", ",\n") + "\n]", "job 2"),
        ("piped", "\n".join(json.dumps(job, indent=2) for job in THREE), "line 24"),
        ("a.yaml", yaml.safe_dump(THREE), "job 2"),
        ("piped", yaml.safe_dump_all(THREE), "line 19"),
    ],
    ids=range(8),
)
def test_a_bad_job_among_many_is_placed_and_the_rest_go_on(name, text, where):
    first, bad, last = parse_jobs(text, name)
    assert (first, last) == (Job.parse(THREE[0]), Job.parse(THREE[2]))
    assert bad.id == "odd"
    assert bad.error.startswith(f"{name}, {where}: layout.tp is 3")


def test_a_broken_line_keeps_its_id():
    bad, *rest = parse_jobs('{"id": "cut", "model": {"lay\n' + LINES, "piped")
    assert (bad.id, len(rest)) == ("cut", 3)
    assert "line 1" in bad.error


@pytest.mark.parametrize("line", ["[1, 2]", "{", "null", "oops"])
def test_no_first_line_stops_the_rest(line):
    assert [type(job) for job in parse_jobs(f"{line}\n{LINES}", "a.jsonl")] == [BadJob, Job, BadJob, Job]


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINES.encode("utf-16"))))
    assert [type(job) for job in read_jobs(Path("-"))] == [Job, BadJob, Job]


def test_read_job_wants_one(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    with pytest.raises(InputError, match="holds 3 jobs"):
        read_job(tmp_path / "a.jsonl")


def test_too_many_jobs_are_refused_before_any_is_parsed():
    with pytest.raises(InputError, match="limit of 100,000 jobs"):
        parse_jobs("{}\n" * (reader.MAX_JOBS + 1), "a.jsonl")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no jobs"),
        (THREE[1], "a.json: layout.tp is 3"),
        ({"job": JOB, "estimate": {}}, "under the key job"),
        ({"searched": 1, "plans": []}, "list of plans"),
        ({"model_type": "llama"}, "a model's config"),
        (JOB | {"layuot": {}}, "Unknown key layuot. Did you mean layout"),
        (JOB | {"version": 2, "novelty": 1}, "version 2.*Upgrade"),
        (JOB | {"cluster": {"hardware": "h10", "chips": 8}}, "Unknown hardware 'h10'.*h100"),
        (JOB | {"cluster": {"hardware": "h100", "chips": 8, "overrides": {"hbm": 1}}}, "overrides.hbm"),
        (JOB | {"model": SHAPE | {"layers": True}}, "model.layers"),
    ],
)
def test_one_bad_job_raises(data, message):
    with pytest.raises(InputError, match=message):
        parse_jobs(json.dumps(data), "a.json")


def test_paths_start_at_the_jobs_folder_unless_files_are_forbidden(tmp_path):
    (tmp_path / "shape.json").write_text(json.dumps(SHAPE))
    (tmp_path / "chip.toml").write_text('base = "h100"\nhbm_bytes = "40Gi"')
    data = JOB | {"model": "shape.json", "cluster": {"hardware": "chip.toml", "chips": 8}}
    (tmp_path / "job.json").write_text(json.dumps(data))
    job = read_job(tmp_path / "job.json")
    assert (job.model.hidden, job.cluster.hardware_name, job.cluster.hardware.hbm_bytes) == (
        256,
        "chip",
        40 * 2**30,
    )
    assert job_from(job.to_dict(), files=False).to_dict() == job.to_dict()
    for key in ("model", "cluster"):
        with pytest.raises(InputError, match="Unknown"):
            job_from(JOB | {key: data[key]}, base=tmp_path, files=False)


def test_every_published_run_is_a_job(shared):
    jobs = read_jobs(shared / "runs" / "published.jsonl")
    assert [type(job) for job in jobs] == [Job] * 771


def test_hardware_by_name_or_file():
    chip = load_hardware(str(EXAMPLES / "hardware.yaml"))
    assert load_hardware(" H100 ") == "h100"
    assert (chip.name, chip.scale_out_bandwidth) == ("our-h100", 25e9)
    assert chip.bf16_flops == pytest.approx(989e12, rel=1e-3)
    assert chip.sources["scale_out_bandwidth"].note == "given by the user"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bf16_flops: 100T", "hbm_bytes, hbm_bandwidth, .* are missing"),
        ("base: h1000", "Did you mean h100"),
        ("base: h100\nhbm_bandwith: 2T", "Did you mean hbm_bandwidth"),
        ("base: h100\nhbm_bytes: 80", "hbm_bytes is 80"),
        ("version: 3", "version 3"),
    ],
)
def test_bad_hardware_files(tmp_path, text, message):
    (tmp_path / "chip.yaml").write_text(text)
    with pytest.raises(InputError, match=f"chip.yaml: .*{message}"):
        load_hardware("chip.yaml", base=tmp_path)


def test_profiles():
    link = {"collective": "all_reduce", "chips": 16, "nodes": 2, "latency_s": 3e-5, "bus_bandwidth": 4e11}
    data = {
        "version": 1,
        "hardware": "h100",
        "links": [link],
        "runs": [JOB | {"measured": {"step_time_s": 2}}],
    }
    profile = parse_profile(json.dumps(data), "p.json")
    assert (profile.links[0].bus_bandwidth, profile.runs[0].measured.step_time_s) == (4e11, 2)
    with pytest.raises(InputError, match=r"p\.json: .*version 2.*Upgrade"):
        parse_profile(json.dumps(data | {"version": 2, "novelty": 1}), "p.json")
    with pytest.raises(InputError, match="not a profile"):
        parse_profile(json.dumps(JOB), "p.json")


PLACES = [(key,) for key in Job.model_fields] + [
    (part, key) for part in (*JOB, "stack") for key in Job.model_fields[part].annotation.model_fields
]
ODD = st.sampled_from(
    [None, True, 0, -1, 3, 0.5, 10**30, float("nan"), "", "x", "1e999", "\0", [], [1], {}, {"": {}}]
)


@settings(max_examples=400)
@given(st.sampled_from(PLACES), ODD)
def test_any_value_anywhere_is_a_job_or_refused(place, value):
    data = copy.deepcopy(JOB)
    (data.setdefault(place[0], {}) if len(place) > 1 else data)[place[-1]] = value
    with contextlib.suppress(InputError):
        job = job_from(data, files=False)
        assert job_from(job.to_dict(), files=False).to_dict() == job.to_dict()


def test_null_is_an_omitted_key_but_hides_no_misspelling():
    nulls = {"layout": {"tp": 2, "vpp": None}, "stack": None, "model": SHAPE | {"mtp_layers": None}}
    assert job_from(JOB | nulls).layout == job_from(JOB).layout
    with pytest.raises(InputError, match=r"Unknown key layout\.vp"):
        job_from(JOB | {"layout": {"vp": None}})


def test_omitted_keys_suit_the_chip():
    assert job_from(JOB | {"cluster": {"hardware": "v100-32gb", "chips": 8}}).workload.precision == "fp16"
    on_tpus = JOB | {"cluster": {"hardware": "tpu-v4", "chips": 8}}
    assert job_from(on_tpus).stack.framework == "maxtext"
    assert job_from(on_tpus | {"stack": {"framework": "other"}}).stack.framework == "other"


def test_comments_and_fences_in_json_lines_are_no_jobs():
    line = json.dumps(JOB)
    assert parse_jobs(f"```json\n// two\n{line}\n{line}\n```\n", "runs.jsonl") == [job_from(JOB)] * 2


def test_names_in_a_profile_mean_what_they_do_in_a_job():
    run = JOB | {"model": "gpt2", "cluster": {"hardware": "H100", "chips": 8}, "measured": {"step_time_s": 1}}
    profile = parse_profile(json.dumps({"hardware": "H100", "runs": [run]}), "profile.json")
    assert profile.hardware == profile.runs[0].cluster.hardware == "h100"
    assert profile.runs[0].model.layers == 12


@pytest.mark.parametrize("keys", [{"chips": 2**21}, {"nodes": 17}, {"bus_bandwidth": 1e300}])
def test_an_impossible_link_is_refused(keys):
    link = {"collective": "all_gather", "chips": 16, "nodes": 2, "latency_s": 0, "bus_bandwidth": 1e9}
    with pytest.raises(InputError, match=next(iter(keys))):
        parse_profile(json.dumps({"hardware": "h100", "links": [link | keys]}), "profile.json")
