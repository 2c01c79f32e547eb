"""Exports for transformers, Accelerate and DeepSpeed train a tiny model, on CPUs and with no network."""

import json
import os
import subprocess

import pytest
from jobs import job
from transformers_jobs import KEYS, TRAINERS, legal_jobs
from transformers_witness import PROBES, PYTHON, offline

from meshplan.handoff.export import export_files, write_export
from meshplan.readers.logs import read_log
from meshplan.spec.model import Model
from meshplan.trainers.presets import recipe_of, with_recipe
from meshplan.trainers.transformers.settings import library_of

pytestmark = pytest.mark.peers

SHAPE = {"name": "tiny", "layers": 2, "hidden": 64, "heads": 4, "kv_heads": 2, "vocab": 256}
DENSE = Model.parse(SHAPE | {"ffn": 128})
EXPERTS = Model.parse(
    SHAPE | {"traits": ["head_qk_norm"], "moe": {"experts": 4, "top_k": 2, "expert_ffn": 64}}
)
SEED = int(os.environ.get("MESHPLAN_PEER_SEED", 0))
SAMPLES = int(os.environ.get("MESHPLAN_PEER_SAMPLES", 1))
# Liger and FlashAttention are GPU code, CPU attention cannot be split for cp, and compiling takes minutes.
ON_CPU = {
    key: each for key, each in KEYS.items() if key not in ("fused_kernels", "document_len", "cp", "compile")
}


def tiny(framework="transformers", chips=2, model=DENSE, **keys):
    return job(model, chips=chips, seq_len=32, batch=4, framework=framework, sp=False, **keys)


def is_slow_to_start(each):
    """DeepSpeed compiles its host optimizer on first use, and in fp16 skips steps to find a loss scale."""
    slow = "optimizer" in (recipe_of(each).offload or ()) or each.workload.precision == "fp16"
    return slow and library_of(with_recipe(each)) == "deepspeed"


def sampled():
    drawn = [
        each
        for trainer in TRAINERS
        for each in legal_jobs(
            trainer, SAMPLES, SEED, models=(DENSE, EXPERTS), chips=(1, 2), keys=ON_CPU, seq_len=32, batch=4
        )
    ]
    return [each for each in drawn if not is_slow_to_start(each)]


DESIGNED = {
    "full": tiny(chips=1),
    "qlora": tiny(chips=1, lora={"rank": 8, "base": "4bit"}, loss="chunked", recompute="full"),
    "lora_fsdp": tiny(lora=8, zero=3, offload="optimizer,weights"),
    "accelerate": tiny("fsdp", recompute="full"),
    "accelerate_fp8": tiny("fsdp", precision="fp8"),
    "accelerate_tp": tiny("fsdp", chips=4, tp=2, loss_parallel=False),
    "deepspeed": tiny("deepspeed", zero=3, loss="chunked"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By name, the job, its folder, and what the libraries' own objects said after training."""
    folder, jobs = tmp_path_factory.mktemp("training"), DESIGNED | dict(enumerate(sampled()))
    cases = []
    for name, each in jobs.items():
        write_export(export_files(each), folder / str(name), force=False)
        steps = {"STEPS": "20" if name == "full" else "4"}
        rate = "0.5" if recipe_of(each).optimizer == "sgd" else "0.01"
        cases.append(
            {"export": str(folder / str(name)), "variables": steps, "arguments": ["--learning_rate", rate]}
        )
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [PYTHON, PROBES / "transformers_probe.py", folder / "cases.json", folder / "answers.json"]
    done = subprocess.run(
        command, env=offline(folder) | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    answers = json.loads((folder / "answers.json").read_text())
    return {
        name: (each, folder / str(name), answer)
        for (name, each), answer in zip(jobs.items(), answers, strict=True)
    }


def faults_of(each, answer):
    if "refused" in answer:
        return [answer["refused"]]
    recipe = recipe_of(each)
    holds = {
        "the loss falls": float(answer["losses"][-1]) < float(answer["losses"][0]),
        "the batch": answer["global_batch"] == each.workload.global_batch,
        "the master weights": (answer["updated_type"] == "torch.float32")
        == (recipe.master_weights == "fp32"),
        "the trained parameters": bool(recipe.lora) or answer["trained"] == each.model.params,
        "the sharding": (answer["updated_here"] < answer["trained"])
        == (each.layout.tp > 1 or (each.layout.zero > 0 and each.layout.shard > 1)),
    }
    if recipe.optimizer == "adamw" and recipe.optimizer_state != "8bit":  # small tensors keep fp32 moments
        holds["the moments"] = (answer["moment_type"] == "torch.float32") == (
            recipe.optimizer_state == "fp32"
        )
    if answer["engine"].startswith("FSDP") and each.microbatches > 1:
        holds["when gradients are reduced"] = answer["whole_gradients"] != recipe.reduce_each_microbatch
    return [what for what, held in holds.items() if not held]


def test_each_export_trains_as_its_recipe_says(runs):
    faults = {
        name: (found, each.to_dict())
        for name, (each, _, answer) in runs.items()
        if (found := faults_of(each, answer))
    }
    print(f"{len(runs) - len(faults)} of {len(runs)} exports train as planned")
    assert not faults


def test_calibrate_reads_the_log_of_twenty_steps(runs):
    each, folder, _ = runs["full"]
    log = (folder / "rank0.log").read_text()
    runtime = float(log.partition("'train_runtime': '")[2].partition("'")[0])  # by the Trainer's own clock
    reading = read_log(folder / "rank0.log", each)
    assert (reading.steps, reading.warm_up_steps, reading.notes) == (19, 1, ())
    assert 0 < reading.step_time_s * 10 < runtime


def test_launch_sh_itself_tunes_adapters_on_a_text_file(runs, tmp_path):
    """From the checkpoint of the full run, through the real launcher."""
    write_export(export_files(tiny(chips=1, lora=8, loss="chunked")), tmp_path, force=False)
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "the", "dog", "lay", "by", "a", "door"]
    (tmp_path / "data.txt").write_text("".join(" ".join(words[at:] + words[:at]) + "\n" for at in range(4)))
    vocabulary = {word: at for at, word in enumerate(dict.fromkeys(["<end>", *words]))}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}}
    tokenizer["model"] = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<end>"}
    (tmp_path / "words").mkdir()
    (tmp_path / "words/tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "words/tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    supplied = {
        "MODEL": str(runs["full"][1] / "output/checkpoint-20"),
        "DATA_PATH": "data.txt",
        "TOKENIZER": "words",
    }
    environment = (
        offline(tmp_path) | supplied | {"STEPS": "8", "PATH": f"{PYTHON.parent}:{os.environ['PATH']}"}
    )
    command = ["bash", "launch.sh", "--use_cpu", "--learning_rate", "0.01"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    saved = tmp_path / "output/checkpoint-8"
    losses = [line["loss"] for line in json.loads((saved / "trainer_state.json").read_text())["log_history"]]
    assert losses[-1] < losses[0] - 0.1
    assert (saved / "adapter_model.safetensors").exists()
