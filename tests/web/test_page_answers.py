"""The page's handlers, asked as both the server and the browser's own Python ask them."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from meshplan.estimator.estimate import estimate_job
from meshplan.readers.jobs import job_from
from meshplan.search.cancelling import Cancelled
from meshplan.spec.model import Model
from meshplan.spec.recipe import Recipe
from meshplan.web.labels import LABELS, for_page_with_options
from meshplan.web.routes import ROUTES, respond

EXAMPLES = Path(__file__).parents[2] / "examples"
MACHINES = {"hardware": "h100", "chips": 16, "seq_len": 4096}
SCENE = MACHINES | {"model": "llama-3-8b", "batch": 64}


def ask(route, body, **more):
    return json.loads(respond(route, json.dumps(body | more)))


def upload(name, text):
    return {"name": name, "data": base64.b64encode(text.encode()).decode()}


def test_the_handlers_need_nothing_that_a_browser_lacks():
    modules = ", ".join(sorted({f"meshplan.web.{route.module}" for route in ROUTES.values()}))
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"fastapi", "starlette", "anyio", "typer", "rich", "huggingface_hub"} & set(loaded.split())


def test_a_search_stops_once_it_is_cancelled_and_leaves_nothing_behind():
    body, looks = json.dumps(SCENE | {"batch": 48}), iter(range(10**6))
    with pytest.raises(Cancelled):
        respond("plan", body, lambda: next(looks) == 5)
    assert next(looks) == 6
    assert "48 × 4,096" in json.loads(respond("plan", body))["subtitle"]


@pytest.mark.parametrize(
    ("route", "changes", "field"),
    [
        ("plan", {"tp": 3}, "plan.tp"),
        ("plan", {"pp": 1, "vpp": 2}, "plan.vpp"),
        ("plan", {"batch": "6.5"}, "batch"),
        ("plan", {"hbm_gib": "1e9"}, "hbm_gib"),
        ("plan", {"recipe.lora.rank": "0"}, "plan.recipe.lora.rank"),
        ("plan", {"recipe.dispatcher": "deepep"}, "plan.recipe.dispatcher"),
        ("why", {"link_gbyte_s": "0"}, "why.link_gbyte_s"),
        ("budget", {"by": "loss", "target_loss": "1,95"}, "budget.target_loss"),
        ("budget", {"moe": True, "experts": 8, "top_k": 8}, "budget.top_k"),
    ],
)
def test_a_refusal_uses_the_words_of_the_page(route, changes, field):
    refused = ask(route, MACHINES if route == "budget" else SCENE, **changes)
    assert refused["field"] in (field, None)  # without a field, the page marks the last edit
    assert f"“{LABELS[field]}”" in refused["error"]
    assert not re.search(r"--\w|[a-z]_[a-z]|(layout|cluster|recipe)\.\w", refused["error"])


def test_the_memory_shown_is_the_figure_that_decides():
    layout = {"trainer": "megatron", "tp": 4, "exact": True}
    need = float(ask("plan", SCENE, **layout)["facts"][3]["value"].split()[0])
    verdicts = set()
    for spare in (0, 0.5, 1, 2, 4):  # around the edge, since the runtime keeps some of a chip
        answer = ask("plan", SCENE, **layout, hbm_gib=need + spare)
        shown, usable = map(float, re.search(r"needs ([\d.]+) GiB of ([\d.]+)", answer["brief"]).groups())
        assert shown == usable or (shown > usable) == (answer["verdict"] == "out of memory")
        verdicts.add(answer["verdict"] == "out of memory")
    assert verdicts == {True, False}


def test_memory_has_the_interval_and_the_chance_that_the_command_gives(cli):
    flags = ("--hardware", "h100", "--chips", 16, "--seq-len", 4096, "--batch", 64, "--json")
    memory = cli("plan", "llama-3-8b", *flags).json["plans"][0]["estimate"]["memory"]
    [fact] = [each for each in ask("plan", SCENE)["facts"] if each["label"] == "Memory per chip"]
    low, high, chance = re.search(r"80% interval (\S+) to (\S+);.* (\d+)%", fact["detail"]).groups()
    assert (float(low), float(high)) == pytest.approx(memory["range_gib"], rel=5e-3)
    assert int(chance) == pytest.approx(100 * memory["fit_probability"], abs=1)


def test_compare_never_praises_a_layout_that_cannot_run():
    unsharded = {"trainer": "megatron", "tp": 1, "pp": 1, "cp": 1, "zero": 0}
    assert ask("plan", SCENE, versus=unsharded)["versus"]["caption"].startswith(
        "The other runs out of memory"
    )
    assert re.search(
        r"[\d.]+ GiB (more|less) memory", ask("plan", SCENE, versus={"tp": 8})["versus"]["caption"]
    )


def test_a_held_layout_outlives_a_change_of_chips():
    held = {
        "trainer": "torchtitan",
        "tp": 8,
        "pp": 1,
        "cp": 1,
        "shard": 16,
    }  # as the search chose on more chips
    answer = ask("plan", SCENE, chosen=held, versus=held | {"tp": 4})
    assert answer["versus"]["table"]["rows"][0] == ["Layout", "dp2 tp8", "dp4 tp4"]
    assert answer["pins"][answer["pick"] - 1]["tp"] == answer["job"]["layout"]["tp"] == 8


def test_a_row_is_the_same_job_when_it_is_compared_or_pinned():
    answer = ask("plan", SCENE)
    rows = answer["ranking"]["rows"]
    [at] = [at for at, row in enumerate(rows) if row[2] == "deepspeed"]  # its own gradients are bf16
    pins, step = answer["pins"][at], rows[at][4]
    assert ["Step time", rows[0][4], step] in ask("plan", SCENE, versus=pins)["versus"]["table"]["rows"]
    assert ask("plan", SCENE, **pins)["facts"][0]["value"] == step


def test_each_row_of_a_fine_tune_can_be_chosen():
    page = SCENE | {"hardware": "rtx-4090", "chips": 2, "seq_len": 2048, "batch": 16, "recipe.lora.rank": 16}
    rows = ask("plan", page)["pins"]
    assert [ask("plan", page, chosen=pins)["pick"] for pins in rows] == list(range(1, len(rows) + 1))


def test_unpinning_the_trainer_is_among_the_fixes():
    answer = ask("plan", SCENE, model="llama-3-70b", chips=32, seq_len=32768, trainer="deepspeed", hbm_gib=64)
    assert answer["offers"][0]["state"]["plan.trainer"] is None


def test_an_export_that_cannot_fit_says_so():
    job = ask("plan", SCENE, trainer="megatron", tp=1, pp=1, cp=1, zero=0)["job"]
    assert "run out of memory" in ask("plan/export", {"job": job})["warning"]
    assert ask("plan/export", {"job": ask("plan", SCENE)["job"]})["warning"] is None


def test_a_budget_is_spent_on_the_shared_cluster():
    answer = ask(
        "budget", MACHINES, chips=1, by="money", money="$200", price="$4", hbm_gib=24, precision="fp8"
    )
    planned = ask("plan", SCENE, chips=1, hbm_gib=24, precision="fp8", price=4, **answer["winner"])
    spent, cost = (
        {fact["label"]: fact["value"] for fact in facts}
        for facts in (answer["cluster_facts"], planned["facts"])
    )
    assert (spent["Step time"], cost["Cost"]) == (cost["Step time"], "$200")


@pytest.mark.parametrize("most", [1e9, 7e9, 13e9])
def test_the_winner_is_within_the_largest_model(most):
    assert (
        0.8 * most < Model.parse(ask("budget", MACHINES, max_params=most)["winner"]["model"]).params <= most
    )


@pytest.mark.parametrize("name", ["runs.csv", "pasted text"])
def test_a_table_of_losses_is_known_for_one(name):
    assert ask("open", upload(name, (EXAMPLES / "losses.csv").read_text()))["kind"] == "losses"


def test_a_law_is_named_for_its_file():
    law = '{"E": 2, "A": 9, "B": 9, "alpha": 0.3, "beta": 0.3}'
    assert ask("open", upload("march.json", law))["state"]["budget.law"]["name"] == "march"


def planned(state):
    """The Plan view's answer, once a file has set these keys."""
    return ask("plan", {key.removeprefix("plan."): value for key, value in state.items() if key != "view"})


@pytest.mark.parametrize(
    "name", ["megatron-qwen3-30b-a3b.sh", "torchtitan-llama3-70b.sh", "maxtext-llama2-70b.sh", "job.yaml"]
)
def test_an_opened_file_is_priced_as_the_commands_price_it(name, cli):
    path, hardware = EXAMPLES / name, "tpu-v5p" if "maxtext" in name else "h100"
    page = SCENE | {"hardware": hardware, "chips": 64}
    job = planned(ask("open", upload(name, path.read_text()), page=page)["state"])["job"]
    if name == "job.yaml":
        printed = cli("estimate", path, "--json").json
    else:
        size = ("--chips", job["cluster"]["chips"])
        printed = cli("check", path, "--hardware", hardware, *size, "--json").json["estimate"]
    assert estimate_job(job_from(job)).step_time_s == printed["step_time_s"]


def test_a_launch_says_what_it_lacks_and_takes_it_from_the_page():
    script = upload("run.sh", "deepspeed --num_nodes $NODES --num_gpus 8 train.py --deepspeed conf/ds.json\n")
    config = upload("ds.json", '{"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}}')
    assert ask("open", script, page=SCENE)["kind"] == "launch"
    assert "ds.json" in ask("plan/check", SCENE, launch=script)["error"]
    assert ask("open", config, page=SCENE | {"launch": script})["kind"] == "beside"
    checked = ask("plan/check", SCENE, launch=script, beside=[config], variables="NODES=4")
    assert (checked["state"]["chips"], checked["state"]["plan.zero"]) == (32, 3)
    assert "the model llama-3-8b" in " ".join(checked["warnings"])


def test_a_log_is_diagnosed_as_the_command_does(cli):
    job, log = EXAMPLES / "job.yaml", EXAMPLES / "megatron.log"
    ran = planned(ask("open", upload(job.name, job.read_text()))["state"])["job"]
    assert ask("open", upload("pasted text", log.read_text()))["kind"] == "log"
    found = ask("plan/diagnosis", SCENE, log=upload(log.name, log.read_text()), job=ran)
    assert found["summary"] == cli("diagnose", job, "--log", log, "--json").json["summary"]


def test_a_sacrifice_that_is_offered_fits_once_it_is_taken():
    page = {"model": "llama-3-8b", "hardware": "rtx-4090", "chips": 1, "seq_len": 8192, "batch": 1}
    answer = planned(page | {"plan.recipe.offload": "none"})
    assert answer["is_blocked"]
    adapters = [offer for offer in answer["offers"] if "LoRA" in offer["text"]]
    for offer in (answer["offers"][0], adapters[-1]):
        state = page | {"plan.recipe.offload": "none"} | offer["state"]
        taken = planned({key: value for key, value in state.items() if value is not None})
        assert taken["verdict"] != "out of memory", offer


def test_every_key_of_a_recipe_has_a_field_and_a_label():
    offered = ask("choices", {})
    names = {f"plan.{field['name']}" for field in offered["recipe"]} | {"plan.recipe.lora"}
    assert {f"plan.recipe.{key}" for key in Recipe.model_fields} <= names <= set(offered["labels"])


def test_a_launch_that_check_gives_no_verdict_on_gets_none_on_the_page():
    script = (EXAMPLES / "megatron-qwen3-30b-a3b.sh").read_text()
    unknown = upload("run.sh", script.replace("--num-layers", "--some-new-option --num-layers"))
    assert ask("plan/check", SCENE, launch=unknown)["verdict"] is None
    answer = planned(ask("open", unknown, page=SCENE)["state"])
    assert answer["verdict"] == "no verdict"
    assert not re.search("out of memory|chance", json.dumps([answer["facts"], answer["verdicts"]]))


def test_a_nearby_plan_is_offered_and_is_what_it_promised():
    page = SCENE | {"batch": 62}  # no more than 2 of the 16 chips can share out this batch
    [offer] = [each for each in planned(page)["offers"] if "batch" in each["state"]]
    taken = planned({key: value for key, value in (page | offer["state"]).items() if value is not None})
    assert offer["state"]["batch"] == 64
    assert offer["figures"].startswith(f"{taken['facts'][1]['value']} tokens/s")


def test_scaling_keeps_what_is_trained():
    page = SCENE | {"hardware": "rtx-4090", "chips": 2, "batch": 8, "recipe.lora.rank": 16}
    [_, drawn] = ask("plan/scaling", page)["chart"]["figure"]["data"]
    job = ask("plan", page)["job"]
    assert drawn["y"][drawn["x"].index(2)] == pytest.approx(estimate_job(job_from(job)).tokens_per_s)


def test_the_key_explains_every_word_of_the_ranking():
    answer = ask("plan", SCENE, model="qwen3-30b-a3b", chips=32, pp=4)
    for _, degrees, _, settings, *_ in answer["ranking"]["rows"]:
        for words in [*degrees.split(), *settings.split(", ")]:
            assert any(term in words for term in answer["key"]), words


@pytest.mark.parametrize("text", ["echo 'unclosed", "echo hello"])
def test_a_script_that_is_refused_is_named_once(text):
    assert ask("open", upload("run.sh", text), page=SCENE)["error"].count("run.sh") == 1


def test_every_field_of_plan_says_what_it_means():
    offered = ask("choices", {})
    no_field = {"plan.export", "plan.exact", "plan.chosen", "plan.versus"}
    fields = {key for key in offered["labels"] if key.startswith("plan.")} - no_field
    assert fields <= set(offered["meanings"]) <= set(offered["labels"])


def test_advice_names_the_fields_of_the_page_and_leaves_the_trainers_options():
    script = upload("run.sh", (EXAMPLES / "torchtitan-llama3-70b.sh").read_text())
    assert "“Document length”" in " ".join(ask("plan/check", SCENE, launch=script)["notes"])
    assert for_page_with_options("--seq-len is odd. Pass --seq-len.") == (
        f"--seq-len is odd. Fill in “{LABELS['seq_len']}”."
    )
