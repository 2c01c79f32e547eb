"""MaxText and JAX run what we export: on simulated slices, and under `make test-libtpu` with libtpu.

benchmarks/tpu_memory.py compiles a large sample.
"""

import json
import os
import re
from importlib.util import find_spec
from math import prod
from pathlib import Path

import pytest
import yaml
from jobs import job, request, sample_jobs
from tpu_compiler import WITHOUT_LIBTPU, compile_jobs, in_maxtext, write_for_rehearsal

from meshplan.catalog.hardware import hardware_named
from meshplan.catalog.models import model_named, model_names
from meshplan.catalog.tpu_slices import slice_shape
from meshplan.errors import InputError
from meshplan.handoff.export import unexportable
from meshplan.handoff.launch import parse_launch
from meshplan.handoff.trainer_rehearsal import rehearse_with_trainer
from meshplan.launch_files.config_format import Given
from meshplan.search.rank import search
from meshplan.trainers.maxtext.blocks import block_of
from meshplan.trainers.maxtext.mesh import SPLIT_AXES, slice_named
from meshplan.trainers.maxtext.rehearsal import REQUIREMENTS

pytestmark = pytest.mark.peers

HERE = Path(__file__).parent
SEED = int(os.environ.get("MESHPLAN_PEER_SEED", 0))
SAMPLES = int(os.environ.get("MESHPLAN_PEER_SAMPLES", 1))  # times the usual number of layouts
SEARCHES = [
    ("llama-3-8b", "tpu-v6e", 16, 8192, 32, "bf16", 1),
    ("llama-3.2-3b", "tpu-v7", 32, 6144, 128, "fp8", 2),
    ("qwen3-30b-a3b", "tpu-v5p", 128, 4096, 512, "bf16", 2),
    ("deepseek-v2-lite", "tpu-v4", 32, 4096, 128, "bf16", 1),
    ("qwen2.5-7b", "tpu-v5e", 64, 32768, 16, "bf16", 1),
]


def searched_jobs():
    for *sizes, slices in SEARCHES:
        wanted = request(*sizes, cluster={"slices": slices}, trainers=["maxtext"], top=2)
        yield from (plan.job for plan in search(wanted).plans)
        yield from sample_jobs(wanted, 4 * SAMPLES, SEED)


def plain_job(model):
    return job(model, "tpu-v5p", 8, 1024, 8, framework="maxtext", recompute="full", id=model.name)


def one_preset_of_each_block():
    built = [model for model in map(model_named, model_names()) if not unexportable(model, "maxtext", 1024)]
    return list({block_of(model): model for model in sorted(built, key=lambda each: -each.params)}.values())


def probe(folders, scratch, libtpu):
    return map(json.loads, in_maxtext([HERE / "probes" / "maxtext_probe.py", *folders], scratch, libtpu))


@pytest.fixture(
    scope="module", params=[False, pytest.param(True, marks=pytest.mark.libtpu)], ids=["simulated", "libtpu"]
)
def libtpu(request):
    return request.param


@pytest.fixture(scope="module")
def parsed(tmp_path_factory, libtpu):
    folder = tmp_path_factory.mktemp("maxtext")
    jobs = [*searched_jobs(), *map(plain_job, one_preset_of_each_block())]
    folders = [write_for_rehearsal(each, folder / str(index)) for index, each in enumerate(jobs)]
    tables, *answers = probe(folders, folder, libtpu)
    return tables, list(zip(jobs, answers, strict=True))


def test_maxtext_reads_the_same_job_and_jax_builds_its_mesh(parsed):
    assert len(parsed[1]) >= 40
    for each, answer in parsed[1]:
        model = each.model
        widths = [model.hidden, model.heads, model.vocab, model.moe.experts if model.moe else 1]
        wanted = dict(each.layout) | dict(each.workload) | {"widths": widths}
        assert answer == {key: wanted.get(key) for key in answer}, each.to_dict()


def test_jax_places_tp_4_on_16_by_16_chips_only_with_the_switch_that_we_set(tmp_path, libtpu):
    split = job("llama-3-8b", "tpu-v5e", 256, 1024, 256, framework="maxtext", tp=4, zero=3, recompute="full")
    folders = [write_for_rehearsal(split, tmp_path / name) for name in ("ours", "without")]
    config = folders[1] / "maxtext.yml"
    config.write_text(config.read_text().replace(f"{SPLIT_AXES}: true", f"{SPLIT_AXES}: false"))
    _, ours, without = probe(folders, tmp_path, libtpu)
    assert (ours.get("tp"), ours.get("dp")) == (4, 64), ours
    assert "Failed to find assignment" in without["refused"]


def test_our_slices_have_the_shapes_of_maxtexts_table(parsed):
    named = {name: found for name in parsed[0]["slices"] if (found := slice_named(name))}
    assert len(named) > 200
    for name, (hardware, chips) in named.items():
        shape = tuple(map(int, parsed[0]["slices"][name].partition(":")[2].split("x")))
        assert (slice_shape(hardware_named(hardware), chips), chips) == (shape, prod(shape)), name


def test_a_copy_of_base_yml_has_nothing_that_is_not_modelled(parsed):
    text = parsed[0]["base.yml"]
    launch = parse_launch(text, "mine.yml", Given(cluster={"hardware": "tpu-v5p", "chips": 8}))
    assert len(yaml.safe_load(text)) > 700
    assert (launch.unmodelled, launch.job.layout.micro_batch) == ((), 12)


def test_maxtext_builds_as_many_parameters_as_we_count(tmp_path, libtpu):
    models = list(map(model_named, ("gpt2", "olmoe-1b-7b", "gemma-4-31b", "llama-4-scout")))
    answers = compile_jobs(map(plain_job, models), tmp_path, "model", libtpu)
    for model, answer in zip(models, answers, strict=True):
        assert answer.get("params") == pytest.approx(model.params + model.mtp_params, rel=1e-6), answer


def test_the_rehearsal_compiles_a_tiny_job_and_gives_xlas_peak(tmp_path, libtpu):
    sizes = {"layers": 2, "hidden": 256, "ffn": 512, "heads": 2, "vocab": 512}
    kernels = {} if libtpu else {"attention": "naive"}  # flash attention has no CPU kernel
    tiny = job(sizes, "tpu-v5e", 1, 128, 1, framework="maxtext", recompute="full", **kernels)
    script = find_spec("meshplan.trainers.maxtext.rehearsal_script").origin
    *progress, last = map(
        json.loads, in_maxtext([script, write_for_rehearsal(tiny, tmp_path)], tmp_path, libtpu)
    )
    assert all(set(line) == {"progress"} for line in progress)
    state = 12 * tiny.model.params  # fp32 weights and two moments
    assert state < last["peak_bytes"] < 3 * state


def test_a_missing_libtpu_is_blamed_on_the_python_and_not_on_the_job():
    with pytest.raises(InputError, match=r"(?s)libtpu is not installed.*pip install .*libtpu=="):
        rehearse_with_trainer(plain_job(model_named("gpt2")), str(WITHOUT_LIBTPU))


def test_the_rehearsals_requirements_are_those_that_we_test():
    pinned = (HERE.parents[1] / "scripts" / "trainer_envs" / "jax.txt").read_text().split()
    names = {line.partition("==")[0] for line in pinned}
    for requirement in REQUIREMENTS:
        assert requirement in pinned or re.sub(r"\[.*", "", requirement) in names
