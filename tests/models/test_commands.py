"""meshplan model and meshplan hardware."""

import json

import pytest

from meshplan.catalog.hardware import hardware_names


def test_model_json_gives_both_conventions(cli):
    summary = cli("model", "llama-2-7b", "--seq-len", "8Ki", "--json").json
    assert summary["params"] == summary["active_params"] == 6_738_415_616
    assert summary["embedding_params"] == 2 * 32000 * 4096
    assert summary["flops_per_token"] == pytest.approx(46.1e9, abs=0.05e9)
    assert summary["unmasked_flops_per_token"] == pytest.approx(52.5e9, abs=0.05e9)


def test_layer_kinds_add_up(cli):
    summary = cli("model", "deepseek-v3", "--json").json
    kinds = summary["layer_kinds"]
    assert [kind["layers"] for kind in kinds] == [3, 58]
    inner = sum(kind["layers"] * kind["params"] for kind in kinds)
    assert inner + summary["embedding_params"] + 7168 == 671_026_404_352
    work = sum(kind["layers"] * kind["flops_per_token"] for kind in kinds)
    assert work + 6 * 129280 * 7168 == pytest.approx(summary["flops_per_token"])


def test_model_text_says_what_is_approximate(cli):
    text = cli("model", "qwen3.5-35b-a3b").out
    for part in (
        "34,660,610,688",
        "3,454,988,928",
        "Multi-token prediction",
        "Approximate: Linear attention",
    ):
        assert part in text
    assert "Approximate" not in cli("model", "llama-3-8b").out


def test_model_json_is_read_back(cli, tmp_path):
    summary = cli("model", "kimi-k3", "--json").json
    (tmp_path / "saved.json").write_text(json.dumps(summary))
    assert cli("model", tmp_path / "saved.json", "--json").json == summary


def test_an_edited_preset_does_not_claim_the_source(cli, tmp_path):
    shape = cli("model", "gpt2", "--json").json["model"] | {"layers": 3}
    (tmp_path / "edited.json").write_text(json.dumps(shape))
    assert cli("model", tmp_path / "edited.json", "--json").json["source"] is None


def test_a_name_is_not_markup(cli, tmp_path):
    shape = {"name": "[/bold]:smile:", "layers": 1, "hidden": 8, "ffn": 8, "heads": 1, "vocab": 8}
    (tmp_path / "odd.json").write_text(json.dumps(shape))
    assert cli("model", tmp_path / "odd.json").out.startswith("[/bold]:smile:")


def test_lists(cli):
    assert "llama-3.1-405b" in cli("model").out
    assert len(cli("model", "--json").json["models"]) >= 71
    assert "tpu-v5p" in cli("hardware").out
    assert len(cli("hardware", "--json").json["hardware"]) >= 22


def test_h100_is_dense_and_short_of_80_gib(cli):
    text = cli("hardware", "H100").out
    assert "989 TFLOP/s" in text
    assert "79.65 GiB" in text
    assert "[1] https://" in text


@pytest.mark.parametrize("name", hardware_names())
def test_every_figure_has_a_basis_and_the_json_is_a_hardware_file(cli, tmp_path, name):
    chip = cli("hardware", name, "--json").json
    assert set(chip["sources"]) >= set(chip) - {"version", "name", "vendor", "fabric", "sources"}
    (tmp_path / "chip.json").write_text(json.dumps(chip))
    assert cli("hardware", tmp_path / "chip.json", "--json").json == chip


def test_a_chip_of_ones_own_shows_what_was_given_and_what_was_not(cli, tmp_path):
    (tmp_path / "own.yaml").write_text(
        "bf16_flops: 500T\nhbm_bytes: 96Gi\nhbm_bandwidth: 3T\n"
        "scale_up_bandwidth: 100G\nscale_out_bandwidth: 25G"
    )
    rows = {line.split()[0]: line for line in cli("hardware", tmp_path / "own.yaml").out.splitlines() if line}
    assert "500 TFLOP/s" in rows["bf16_flops"]
    assert "given" in rows["bf16_flops"]
    assert "default" in rows["matmul_efficiency"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("model", "lama-3-8b"), "llama-3-8b"),
        (("model", "gpt2", "--seq-len", "0"), "--seq-len is 0"),
        (("model", "gpt2", "--seq-len", "long"), "is not a number"),
        (("hardware", "h1000"), "Did you mean h100"),
    ],
)
def test_bad_input_exits_2(cli, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_an_estimate_says_that_the_tower_is_left_out(cli):
    flags = ["--hardware", "h100", "--chips", "8", "--seq-len", "1024", "--batch", "8", "--json"]
    notes = cli("estimate", "Qwen/Qwen3-VL-2B-Instruct", *flags).json["notes"]
    assert any("vision tower is left out" in note for note in notes)
