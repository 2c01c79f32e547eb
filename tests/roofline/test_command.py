import pytest
from roofline.roofline_presets import PUBLISHED

from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.catalog.models import model_named, model_names
from meshplan.roofline.analysis import roofline
from meshplan.roofline.inputs import shape_of
from meshplan.roofline.setting import Setting

USUAL = ("--batch-tokens", "2e6", "--dp", 512, "--tp", 8)
ON_V5P = ("roofline", "llama-3-70b", "--hardware", "tpu-v5p", *USUAL)
ON_H100 = ("roofline", "llama-3-70b", "--hardware", "h100", *USUAL)
DEEPSEEK = ("roofline", "deepseek-v3", "--hardware", "h800", "--batch-tokens", "1M")


def near(value):
    return pytest.approx(value, rel=2e-3)


def test_the_usual_example_on_a_torus(cli):
    result = cli(*ON_V5P, "--pp", 4, "--json").json
    clocks = {key: (each["math_s"], each["comms_s"]) for key, each in result["schemes"].items()}
    assert clocks["dp"] == near((0.01599, 0.00522))
    assert clocks["fsdp"] == near((0.007996, 0.00261))
    assert clocks["tp"] == near((0.5117, 0.3641))
    assert clocks["fsdp_tp"] == near((0.0009995, 0.0007111))
    assert clocks["pp"] == near((10.23, 0.02276))
    assert all(each["compute_bound"] is True for each in result["schemes"].values())
    assert result["dp_opt"] == near(755.9)
    assert result["schemes"]["tp"]["thresholds"] == {"max_tp": near(11.24)}
    assert result["memory"]["dp"] == {"bytes": near(7.389e11), "fits": False}
    assert result["bubble"] == near(0.2727)


def test_the_usual_example_on_gpus(cli):
    mixed = cli(*ON_H100, "--json").json["schemes"]["fsdp_tp"]
    assert (mixed["math_s"], mixed["comms_s"]) == near((0.0004634, 0.002349))
    assert mixed["compute_bound"] is False


def test_expert_parallelism(cli):
    experts = cli(*DEEPSEEK, "--ep", 64, "--json").json["schemes"]["ep"]
    assert (experts["math_s"], experts["comms_s"]) == near((0.008341, 0.06272))


def test_sustained_speeds(cli):
    result = cli(*DEEPSEEK, "--dp", 8, "--sustained", "--explain", "--json").json
    assert {each["key"]: each["value"] for each in result["formulas"]}["dp_min_tokens_per_chip"] / (
        257 / 9
    ) == near(4517)


@pytest.mark.parametrize(("hardware", "axes"), [("tpu-v5p", (2, 1)), ("tpu-v5e", (1, 1))])
def test_axes_default_to_what_the_torus_has(cli, hardware, axes):
    inputs = cli("roofline", "gemma-7b", "--hardware", hardware, *USUAL, "--json").json["inputs"]
    assert (inputs["dp_axes"], inputs["tp_axes"]) == axes


def test_fsdp_alone_may_have_every_axis(cli):
    result = cli(*ON_V5P[:4], "--batch-tokens", "40M", "--dp", 8960, "--dp-axes", 3, "--json").json
    assert result["schemes"]["fsdp"]["thresholds"] == {"min_tokens_per_chip": 850, "max_chips": near(47059)}


def test_an_override_changes_the_chip(cli):
    result = cli(*ON_H100, "--override", "scale_out_bandwidth=100G", "--json").json
    assert result["schemes"]["fsdp_tp"]["comms_s"] == near(0.002349 / 2)


def test_a_profile_changes_the_chip(cli, tmp_path):
    path = tmp_path / "profile.json"
    path.write_text('{"version": 1, "hardware": "h100", "figures": {"scale_out_bandwidth": 25e9}}')
    assert cli(*ON_H100, "--profile", path, "--json").json["schemes"]["fsdp_tp"]["comms_s"] == near(
        0.002349 * 2
    )
    elsewhere = cli(*ON_V5P, "--profile", path)
    assert elsewhere.out == cli(*ON_V5P).out
    assert "not applied to tpu-v5p" in elsewhere.err


def test_text_gives_verdicts_and_working(cli):
    out = cli(*ON_H100, "--explain").out
    assert "waits 1.88 ms" in out
    assert "TP <11.6" in out
    assert "T_math = 4·B·D·k·F / (N·C) = 4 × 2e6 × 8,192 × 1 × 28,672 / (4,096 × 9.89e14) = 464 µs" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*ON_H100, "--ep", 8), "ep is 8, but the model has no routed experts"),
        ((*DEEPSEEK, "--ep", 512), "Use at most 256"),
        ((*DEEPSEEK[:3], "tpu-v5p", *USUAL, "--ep", 8), "switched fabrics"),
        ((*ON_V5P, "--dp-axes", 3), "the torus has 3 axes in all. Use at most 2"),
        ((*ON_H100, "--tp-axes", 2), "only a torus has axes"),
        ((*ON_H100, "--pp", 81), "80 layers"),
        ((*ON_H100, "--mfu", 40), "mfu is"),
        ((*DEEPSEEK, "--dp", 0), "dp is"),
        ((*DEEPSEEK, "--tp", "2.5"), "not a whole number"),
        (DEEPSEEK[:4], "--batch-tokens is missing"),
    ],
)
def test_bad_input_is_refused(cli, arguments, message):
    outcome = cli(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@pytest.mark.parametrize(("name", "shape"), [(name, shape) for name, _, shape in PUBLISHED])
def test_presets_reduce_to_their_published_shapes(name, shape):
    assert shape_of(model_named(name)).values.items() >= shape.items()


def test_latent_experts_keep_their_weights():
    shape = shape_of(model_named("kimi-k3"))
    assert shape.values["hidden"] * shape.values["ffn"] == 3584 * 3072
    assert any("3,584 wide" in note for note in shape.notes)


def test_every_preset_and_chip_has_a_roofline():
    setting = Setting(batch_tokens=4e6, dp=64, tp=4, sustained=True)
    pairs = [(name, "h100") for name in model_names()] + [("gpt2", name) for name in hardware_names()]
    for model, chip in pairs:
        result = roofline(model_named(model), hardware_named(chip), setting)
        assert 1 <= result.dp_opt <= 256
        assert result.schemes["dp"].ratio == pytest.approx(result.schemes["fsdp"].ratio)


def test_memory_says_when_only_the_activations_are_too_much():
    def hinted(batch_tokens, dp):
        result = roofline(
            model_named("llama-3-70b"), hardware_named("h100"), Setting(batch_tokens=batch_tokens, dp=dp)
        )
        return any("whole batch's activations" in note for note in result.notes)

    assert hinted(2**23, 512)  # 170 GB of activations on a chip, beside 1.4 GB of state
    assert not hinted(2**19, 512)  # it fits
    assert not hinted(2**23, 4)  # the state alone is too much


def test_a_roofline_prints_its_verdicts_on_one_line():
    setting = Setting(batch_tokens=2_000_000, dp=512, tp=8)
    text = repr(roofline(model_named("llama-3-70b"), hardware_named("tpu-v5p"), setting))
    assert text.startswith("<Roofline on 4,096 chips: DP compute-bound")
    assert "\n" not in text
