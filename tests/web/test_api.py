import base64
import json
import signal
import socket

import httpx
import pytest
from browsing import serving

from meshplan.web.guard import MAX_BODY

SMALL = {
    "model": "llama-3.2-1b",
    "cluster": {"hardware": "h100", "chips": 8},
    "workload": {"seq_len": 2048, "global_batch": 32},
}
SCENE = {"model": "llama-3.2-1b", "hardware": "h100", "chips": "8", "seq_len": "2Ki", "batch": "32"}
FLAGS = ("llama-3.2-1b", "--hardware", "h100", "--chips", 8, "--seq-len", 2048, "--batch", 32, "--json")


def test_the_public_routes(client):
    paths = client.get("/api/v1/openapi.json").json()["paths"]
    assert {f"{method} {path}" for path in paths for method in paths[path]} == {
        "get /api/v1/models",
        "get /api/v1/hardware",
        "post /api/v1/estimate",
        "post /api/v1/plan",
        "post /api/v1/budget",
    }
    assert "llama-3-70b" in client.get("/api/v1/models").json()
    assert "tpu-v5p" in client.get("/api/v1/hardware").json()


def test_estimate_is_what_the_command_prints(client, cli, tmp_path):
    job = SMALL | {"id": "a", "layout": {"tp": 2}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    answer = client.post("/api/v1/estimate", json=job).json()
    assert answer.items() <= cli("estimate", tmp_path / "job.json", "--json").json.items()
    assert answer["id"] == "a"


def test_plan_is_what_the_command_prints_and_the_page_shows(client, cli):
    printed = cli("plan", *FLAGS, "--tp", 2).json["plans"]
    assert client.post("/api/v1/plan", json=SMALL | {"layout": {"tp": 2}}).json()["plans"] == printed
    assert client.post("/page/plan", json=SCENE | {"tp": "2"}).json()["job"] == printed[0]["job"]


def test_budget_is_what_the_command_prints(client, cli):
    assert (
        client.post("/api/v1/budget", json={"flops": "1e22"}).json()
        == cli("budget", "--flops", 1e22, "--json").json
    )


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"model": "lama-3-8b"}, "model", "Did you mean llama-3-8b"),
        ({"cluster": {"hardware": "h100", "chips": "8.5"}}, "cluster.chips", "not a whole number"),
        ({"layout": {"tpp": 2}}, "layout.tpp", "Did you mean"),
        ({"cluster": {"hardware": "tpu-v5p", "chips": 4, "slices": 3}}, "cluster", "does not divide"),
        ({"layout": {"tp": 3}}, "layout.tp", "does not divide"),
    ],
)
def test_bad_input_names_its_field(client, changes, field, words):
    response = client.post("/api/v1/estimate", json=SMALL | changes)
    assert (response.status_code, response.json()["field"]) == (400, field)
    assert words in response.json()["error"]


def test_a_sound_question_with_no_answer(client):
    response = client.post("/api/v1/budget", json={"target_loss": 0.1})
    assert response.status_code == 422
    assert "No budget reaches" in response.json()["error"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b"9" * 5000, b'{"a":' * 40 + b"1" + b"}" * 40],
    ids=len,
)
def test_a_body_that_is_no_object(client, body):
    response = client.post("/api/v1/plan", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400
    assert response.json()["error"]


def test_a_large_request_is_refused(client):
    assert client.post("/api/v1/plan", content=b" " * (MAX_BODY + 1)).status_code == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through an SSH tunnel
        ({"Host": "other.invalid"}, 403),
        ({"Host": "localhost.other.invalid"}, 403),
        ({"Origin": "https://other.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_its_own_page_is_answered(client, headers, status):
    assert client.get("/api/v1/models", headers=headers).status_code == status


def test_no_path_is_read_and_no_hub_id_fetched(client, tmp_path, monkeypatch):
    monkeypatch.setattr("meshplan.readers.models.download_config", pytest.fail)
    shape = client.post("/api/v1/plan", json=SMALL).json()["plans"][0]["job"]["model"]
    law = {"E": 1.7, "A": 400, "B": 400, "alpha": 0.3, "beta": 0.3}
    for name, data in {"model": shape, "chip": {"base": "h100"}, "law": law}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(data))
    chip = str(tmp_path / "chip.json")
    for path, body, words in [
        ("/api/v1/estimate", SMALL | {"model": str(tmp_path / "model.json")}, "Unknown model"),
        ("/api/v1/plan", SMALL | {"model": "someone/something"}, "Unknown model"),
        ("/api/v1/plan", SMALL | {"cluster": {"hardware": chip, "chips": 8}}, "Unknown hardware"),
        ("/api/v1/budget", {"flops": 1e22, "law": str(tmp_path / "law.json")}, "Unknown law"),
        ("/api/v1/budget", {"days": 1, "chips": 8, "hardware": chip}, "Unknown hardware"),
        ("/page/plan", SCENE | {"hardware": chip}, "Unknown hardware"),
    ]:
        assert words in client.post(path, json=body).json()["error"]


def upload(client, name, data, path="/page/open"):
    return client.post(path, json={"name": name, "data": base64.b64encode(data).decode()}).json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_told_apart_by_what_they_hold(client, encoding):
    def opened(name, text):
        answer = upload(client, name, text.replace("\n", "\r\n").encode(encoding))
        return answer.get("state", answer)

    config = {"model_type": "gpt2", "n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 100}
    model = opened("config.json", json.dumps(config, indent=1))["model"]
    assert (model["name"], model["layers"], model["hidden"]) == ("gpt2-222k", 3, 64)
    chip = opened("ours.yaml", "base: h100\nhbm_bytes: 96G\n")["hardware"]
    assert (chip["name"], chip["hbm_bytes"]) == ("ours", 96e9)
    measured = opened("p.json", '{"hardware": "h200", "figures": {"matmul_efficiency": 0.6}}')
    assert (measured["hardware"], measured["profile"]["figures"]) == ("h200", {"matmul_efficiency": 0.6})
    assert opened("law.json", '{"E": 2, "A": 9, "B": 9, "alpha": 0.3, "beta": 0.3}')["budget.law"]["E"] == 2
    assert "notes.json" in opened("notes.json", "{oops")["error"]


def test_a_profile_changes_the_plan(client):
    slow = {"hardware": "h100", "figures": {"matmul_efficiency": 0.2}}
    plain, measured = (
        client.post("/api/v1/estimate", json=SMALL | extra).json()["step_time_s"]
        for extra in ({}, {"profile": slow})
    )
    assert measured > 1.5 * plain
    pages = [
        client.post("/page/plan", json=SCENE | extra).json()["facts"][0] for extra in ({}, {"profile": slow})
    ]
    assert pages[0] != pages[1]


def test_a_busy_port_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", "--port", taken.getsockname()[1])
    assert outcome.status == 2
    assert "Choose another with --port" in outcome.err


def test_ctrl_c_ends_the_server_cleanly(capfd):
    with serving() as (process, url):
        assert httpx.post(f"{url}page/plan", json=SCENE, timeout=60).json()["facts"]
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == 130
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("hardware", ["tpu-v5p", "v100-32gb", {"base": "h100", "hbm_bytes": "96G"}], ids=str)
def test_a_body_gets_the_defaults_that_a_file_gets(client, cli, tmp_path, hardware):
    job = SMALL | {"cluster": {"hardware": hardware, "chips": 8}, "recipe": {"optimizer_state": "fp32"}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    printed = cli("estimate", tmp_path / "job.json", "--json").json
    assert client.post("/api/v1/estimate", json=job).json().items() <= printed.items()
    planned = client.post("/api/v1/plan", json=job).json()["plans"][0]["job"]
    assert planned["workload"]["precision"] == ("fp16" if hardware == "v100-32gb" else "bf16")
    assert planned["recipe"]["optimizer_state"] == "fp32"
