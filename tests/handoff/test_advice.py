"""Advice is proved: the file that --fix writes is read as the promised job, and bash agrees on its words."""

import json
import re
import tomllib

import pytest
import yaml
from handoff.launches import GPT, QWEN, launch
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import run_launch

from meshplan.handoff.advice import Adviser
from meshplan.handoff.edit import edited_launches
from meshplan.launch_files.editing.document import with_value
from meshplan.readers.documents import parse_document
from meshplan.spec.recipe import SWITCHES

TITAN = """# ours
[model]
name = "llama3"
flavor = "8B"  # the small one
[training]
local_batch_size = 8  # too many
seq_len = 8192
[parallelism]
tensor_parallel_degree = 1
[activation_checkpoint]
mode = "none"
"""
TRL = """# ours
model_name_or_path: meta-llama/Llama-3.2-1B
torch_dtype: bfloat16
bf16: true
max_seq_length: 8192
per_device_train_batch_size: 32  # too many
optim: adamw_bnb_8bit
"""
SHARDED = "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 2 --recompute-activations"
LAUNCHES = {
    "qwen.sh": (QWEN.read_text(), "--hardware h100"),
    "args.json": (json.dumps(f"{GPT} {SHARDED}".split()), "--hardware h100 --chips 16"),
    "titan.toml": (TITAN, "--hardware h100 --chips 8"),
    "titan.sh": (
        "torchrun --nnodes 2 --nproc_per_node 8 -m torchtitan.train --module llama3 --config llama3_8b \\\n"
        "  --training.local_batch_size 16 activation-checkpoint:none # too many",
        "--hardware h100",
    ),
    "maxtext.sh": (
        "python -m MaxText.train base.yml model_name=llama2-7b ici_tensor_parallelism=8 "
        "ici_fsdp_parallelism=4 per_device_batch_size=1",
        "--hardware tpu-v5p",
    ),
    "trl.yaml": (TRL, "--hardware h100 --chips 2"),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_fixed_file_is_the_promised_job(name, cli, tmp_path, monkeypatch):
    text, flags = LAUNCHES[name]
    (before := tmp_path / name).write_text(text)
    after = tmp_path / f"fixed-{name}"
    first = cli("check", before, *flags.split(), "--fix", "-o", after, "--json").json
    monkeypatch.setattr(Adviser, "advice", lambda self: None)  # a second search would only take time
    second = cli("check", after, *flags.split(), "--json").json
    assert (second["job"], second["estimate"]) == (first["better"]["job"], first["better"]["estimate"])
    assert (second["estimate"]["fits"], second["refusal"]) == (True, None)
    assert second["job"]["workload"] == first["job"]["workload"]
    for key in first["job"]["recipe"].keys() - {*SWITCHES, "gradient_traffic"}:
        assert second["job"]["recipe"][key] == first["job"]["recipe"][key]
    assert re.findall("#.*", after.read_text()) == re.findall("#.*", text)
    assert before.read_text() == text


SCRIPT = f"""#!/bin/bash
# --tensor-model-parallel-size 9 was slow
if [ "$SIZE" = big ]; then TP=8; else TP=${{TP:-2}}; fi
PP=2
ARGS=(
  {GPT}
  --sequence-parallel  # with tp
  --recompute-granularity selective
)
MORE="--tensor-model-parallel-size $TP --use-distributed-optimizer --pipeline-model-parallel-size=$PP"
export CUDA_DEVICE_MAX_CONNECTIONS=8
torchrun --nproc_per_node 8 pretrain_gpt.py "${{ARGS[@]}}" $MORE \\
  --save "run-pp$PP" \\
  --overlap-grad-reduce
"""
EDITS = {
    "--tensor-model-parallel-size": [1, 4],
    "--pipeline-model-parallel-size": [1],
    "--micro-batch-size": [1],
    "--sequence-parallel": [None],
    "--recompute-granularity": [None],
    "--use-distributed-optimizer": [None],
    "--overlap-grad-reduce": [None],
    "--cross-entropy-loss-fusion": [True],
    "--attention-backend": ["fused"],
    "CUDA_DEVICE_MAX_CONNECTIONS": [1, None],
}


def options_in(started):
    words = " ".join(started.arguments).replace("=", " ").partition("pretrain_gpt.py")[2]
    pairs = (option.strip().partition(" ") for option in words.split(" --")[1:])
    found = {f"--{name}": value or "True" for name, _, value in pairs}
    return found | {name: value for name, value in started.environment.items() if name in EDITS}


@settings(max_examples=15)
@given(
    st.fixed_dictionaries({}, optional={key: st.sampled_from(each) for key, each in EDITS.items()}).filter(
        bool
    )
)
def test_bash_gives_the_trainer_the_new_options_and_all_the_others(tmp_path_factory, edits):
    script = tmp_path_factory.getbasetemp() / "edited.sh"
    script.write_text(SCRIPT)
    wanted = options_in(run_launch(script)) | edits
    (text,) = next(edited_launches(launch(SCRIPT), edits)).texts.values()
    script.write_text(text)
    assert options_in(run_launch(script)) == {
        key: str(value) for key, value in wanted.items() if value is not None
    }
    assert all(kept in text for kept in ("size 9 was slow", "# with tp", "then TP=8;"))


def test_a_variable_is_changed_where_it_is_set():
    (text,) = next(edited_launches(launch(SCRIPT), {"--tensor-model-parallel-size": 4})).texts.values()
    assert text == SCRIPT.replace("TP:-2", "TP:-4")


DATA = {"a": 1, "s": {"b": "x", "t": {"c": [1, 2]}, "d": True}, "e": "é"}
TEXTS = {
    "a.json": json.dumps(DATA, indent=2, ensure_ascii=False),
    "flat.json": json.dumps(DATA),
    "a.yaml": "# one\na: 1  # two\ns:\n  b: 'x'\n  t:\n    c:\n    - 1\n    - 2\n  # three\n  d: true\ne: é",
    "flow.yaml": "a: 1 # one\ns: {b: x, t: {c: [1, 2]}, d: true}\ne: é\n",
    "a.toml": '# one\na = 1\ne = "é"\n[s] # two\nb = "x"\nd = true\n[s.t]\nc = [1, 2]\n',
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("path", ["a", "e", "s.b", "s.d", "s.t.c", "new", "s.new", "s.t.u.new"])
def test_an_edit_to_a_document_changes_one_key(name, path):
    load = {"json": json.loads, "yaml": yaml.safe_load, "toml": tomllib.loads}[name.partition(".")[2]]
    *sections, key = path.split(".")
    for value in (7, "no", "full", [3], *[None] * (key in "aebd")):
        table = wanted = parse_document(TEXTS[name], name)
        for section in sections:
            table = table.setdefault(section, {})
        table.pop(key) if value is None else table.update({key: value})
        text = with_value(TEXTS[name], name, (*sections, key), value)
        assert load(text) == wanted
        assert re.findall("#.*", text) == re.findall("#.*", TEXTS[name])


@pytest.mark.parametrize("indent", ["", "  "])
def test_a_list_that_grows_keeps_its_lines(indent):
    text = f"plugins:\n{indent}- a.A  # ours\nb: 1\n"
    assert with_value(text, "a.yaml", ("plugins",), ["a.A", "b.B"]) == text.replace(
        "b: 1", f"{indent}- b.B\nb: 1"
    )


def test_changes_to_several_files_go_to_a_folder(cli, tmp_path):
    config = '{ // ours\n "zero_optimization": {"stage": 1},\n "train_batch_size": "auto",\n'
    config += ' "train_micro_batch_size_per_gpu": 16\n}'
    (tmp_path / "ds.json").write_text(config)
    (tmp_path / "run.sh").write_text(
        "deepspeed --num_gpus 8 train.py --deepspeed ds.json --config_name meta-llama/Llama-2-7b-hf "
        "--bf16 --per_device_train_batch_size 16 --model_max_length 4096"
    )
    asked = ["check", tmp_path / "run.sh", "--hardware", "h100", "--json", "--fix", "-o"]
    assert "also go in ds.json" in cli(*asked, tmp_path / "new.sh").err
    (folder := tmp_path / "fixed").mkdir()
    promised = cli(*asked, folder).json["better"]["job"]
    assert cli("check", folder / "run.sh", "--hardware", "h100", "--json").json["job"] == promised
    assert all(kept in (folder / "ds.json").read_text() for kept in ("// ours", '"auto"'))
    assert "Add -o FILE" in cli(*asked[:-1]).err
