import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.models import model_names
from meshplan.roofline.formulary import SYMBOLS

V5P = {"model": "llama-3-70b", "hardware": "tpu-v5p", "chips": 4096, "seq_len": 4000, "batch": 500}
H100 = {"model": "llama-3-70b", "hardware": "h100", "chips": 512, "seq_len": 8192, "batch": 512}
DEEPSEEK = H100 | {"model": "deepseek-v3", "hardware": "h800"}
CHARTS = ["roofline", "batch", "tp", "split"]


@pytest.fixture(scope="module")
def ask(client):
    def post(body, route="", **more):
        response = client.post(f"/page/why{route}", json=body | more)
        assert response.status_code == 200
        return response.json()

    return post


def near(value):
    return pytest.approx(value, rel=2e-3)


def test_values_come_with_their_text_from_the_scope_that_is_named(ask):
    values = ask(V5P, values=["fsdp_tp_math", "dp_opt", "all.dp_min_tokens_per_chip", "best.tp"])["values"]
    assert values == {
        "fsdp_tp_math": [near(0.0009995), "999 µs"],
        "dp_opt": [near(755.9), "756"],
        "all.dp_min_tokens_per_chip": [850, "850"],
        "best.tp": [4, "4"],
    }


def test_the_page_and_the_command_agree(ask, cli):
    flags = ("--hardware", "h100", "--batch-tokens", "4Mi", "--dp", 64, "--tp", 8, "--sustained", "--json")
    printed = cli("roofline", "llama-3-70b", *flags).json
    values = ask(H100, mode="sustained", values=["fsdp_tp_comms", "days"])["values"]
    assert values["fsdp_tp_comms"][0] == printed["schemes"]["fsdp_tp"]["comms_s"]
    assert values["days"][0] == printed["days"]


def test_words_follow_the_hardware(ask):
    meanings = [
        ask(H100, hardware=chip, formulas=["domain"])["formulas"]["domain"]["meaning"]
        for chip in ("h100", "gb200", "tpu-v5p")
    ]
    assert meanings == ["GPUs in one node", "GPUs in one rack", "chips in one pod"]


def test_edits_are_typed_in_handy_units(ask):
    answer = ask(V5P, peak_tflops=900, link_gbyte_s=300, values=["alpha"])
    assert answer["values"]["alpha"][0] == 3000
    assert answer["inputs"]["link_gbyte_s"] == 300


def test_an_edited_shape_moves_the_parameter_count(ask):
    assert ask(H100)["inputs"]["active_params"] == 70_553_706_496
    assert ask(H100, layers=40)["inputs"]["active_params"] == near(6.979e10 / 2)


@pytest.mark.parametrize(
    ("edit", "used"),
    [
        ({"active_experts": 300}, 257),
        ({"shared_experts": 9}, 8),
        ({"ep": 512}, 256),
        ({"pp": 99}, 61),
        ({"tp": 6}, 4),
    ],
)
def test_inputs_that_limit_each_other_are_clamped_and_say_so(ask, edit, used):
    [(key, wanted)] = edit.items()
    answer = ask(DEEPSEEK | edit)
    assert answer["inputs"][key] == used
    assert f"taken as {used}, not {wanted}" in answer["clamped"][key]


def test_an_edit_that_does_not_apply_raises_no_alarm(ask):
    assert ask(H100, ep=64, dp_axes=3)["clamped"] == {}


@pytest.mark.parametrize("edit", [{"ffn": "wide"}, {"mfu": 40}, {"tp": 0}, {"mode": "fast"}])
def test_a_bad_value_names_its_field(ask, edit):
    assert ask(H100 | edit)["field"] == f"why.{next(iter(edit))}"


def test_an_unknown_formula_is_refused(ask):
    assert "dp_math" in ask(H100, values=["all.dp_mat"])["error"]


def test_curves_have_their_knees_at_the_thresholds(ask):
    charts = ask(V5P, charts=CHARTS)["charts"]
    roofline = dict(zip(charts["roofline"]["x"], charts["roofline"]["lines"]["model"], strict=True))
    assert all(share == near(min(tokens / 850, 1)) for tokens, share in roofline.items())
    assert charts["tp"]["marks"]["limit"] == near(11.24)
    assert charts["split"]["marks"]["optimum"] == near(4096 / 755.9)
    assert charts["split"]["here"] == near({"math": 0.0009995, "fsdp": 0.0003262, "tp": 0.0007111})
    assert charts["batch"]["here"]["fsdp_ratio"] == near(2e6 / 4096 / 850)
    assert charts["batch"]["here"]["mixed"] == near(2 * 0.0003262)  # 1024 x 4
    assert all(tokens == near(batch * 4000) for tokens, batch in charts["batch"]["stops"])


def test_tp_stops_at_8(ask):
    rungs = {each["tp"]: (each["compute_bound"], each["spans_domains"]) for each in ask(H100)["ladder"]}
    assert (rungs[8], rungs[16]) == ((True, False), (False, True))


def test_guesses_are_marked(ask):
    # 69.8e9 parameters at 16 bytes on 85.5 GB; 32 x 989e12 / 400e9; 9 x 11; 16 x 2,472 x 512.
    marks = ask(H100, guess_memory=14, guess_width="79k", guess_bubble=33, guess_experts="40.5M")["marks"]
    assert {name: each["comment"] for name, each in marks.items()} == {
        "memory": "Right",
        "width": "Right",
        "bubble": "3.0× too low",
        "experts": "2.0× too high",
    }


@pytest.mark.parametrize("guess", [0, "-1", "many"])
def test_a_bad_guess_spoils_nothing_else(ask, guess):
    answer = ask(H100, guess_bubble=guess, values=["bubble"])
    assert (answer["marks"]["bubble"]["right"], answer["values"]["bubble"][1]) == (False, "27.3%")


def test_an_exercise_is_marked_by_the_link_that_it_quotes(ask):
    answer = ask(
        H100, chips=8, guess_chips=1908, values=["all.dp_link", "exercise_chips.dp_chips_at_this_link"]
    )
    assert [value for value, _ in answer["values"].values()] == [450e9, near(512 * 8192 * 450e9 / 989e12)]
    assert answer["marks"]["chips"]["right"]


@pytest.mark.parametrize("hardware", hardware_names())
def test_the_conclusion_on_tp_agrees_with_the_rungs_on_every_chip(ask, hardware):
    answer = ask(H100, hardware=hardware, values=["tp_usable"])
    hidden = [rung["tp"] for rung in answer["ladder"] if rung["compute_bound"]]
    assert min(answer["values"]["tp_usable"][0], 64) == max(hidden, default=1)


def test_one_least_width_for_one_degree_of_ep(ask):
    # While a token reaches every node, it takes F > (C / W_dom)·(EP − G) / k, shared expert counted.
    values = ask(DEEPSEEK, ep=64, values=["ep_min_ffn", "ep_narrow_min_ffn"])["values"]
    assert [value for value, _ in values.values()] == near([989e12 / 400e9 * 56 / 9] * 2)


def test_an_argmin_shows_the_time_of_the_split_that_it_found(ask):
    answer = ask(H100, tp=64, formulas=["tp_best"], values=["best.fsdp_tp_comms", "fsdp_tp_comms"])
    [term] = answer["formulas"]["tp_best"]["terms"]
    assert term["shown"] == answer["values"][term["key"]][1] != answer["values"]["fsdp_tp_comms"][1]


def test_no_limit_is_a_fraction_of_a_chip(ask):
    assert (
        ask(DEEPSEEK, batch=1, seq_len=512, values=["all.dp_max_chips"])["values"]["all.dp_max_chips"][0] == 1
    )


def test_the_shared_cluster_reaches_the_formulas(ask):
    values = ask(H100, scale_out_gbit_per_chip=100, hbm_gib=40, values=["network", "hbm_bytes"])["values"]
    assert [value for value, _ in values.values()] == [12.5e9, 40 * 2**30]


def test_schedules_come_from_the_simulator(ask):
    charts = ask({"pp": 4, "microbatches": 8}, "/pipeline")
    found = {name: (each["slots"], each["bubble"], each["in_flight"]) for name, each in charts.items()}
    assert found == {"gpipe": (33, "27.3%", 8), "1f1b": (33, "27.3%", 4), "zero-bubble": (27, "11.1%", 4)}
    assert "too many to draw" in ask({"pp": 64, "microbatches": 1000}, "/pipeline")["error"]


def test_the_gap_runs_from_the_roofline_to_the_estimate(ask):
    gap = ask(H100, "/gap")
    rows = {key: seconds for key, seconds, _ in gap["rows"]}
    two_matmuls = 12 * 512 * 8192 * 8192 * 28672 * 80 / (512 * 989e12)
    assert rows["ideal_math"] == near(two_matmuls)
    but_the_embedding = 70.55e9 - 128256 * 8192
    assert rows["ideal_math"] + rows["other_matmuls"] == near(6 * but_the_embedding * 8192 / 989e12)
    assert sum(rows.values()) == pytest.approx(float(gap["estimate"].removesuffix(" s")), rel=5e-3)


def test_the_gap_says_when_it_changes_the_batch(ask):
    assert "512 of 8,192 tokens" in " ".join(ask(H100, "/gap", batch=500)["notes"])
    assert "512 of 3,968 tokens" in " ".join(ask(V5P, "/gap")["notes"])
    assert "heads" in ask(H100, "/gap", tp=128)["error"]


def test_tables_hold_every_preset_and_a_source_for_each_figure(client):
    tables = client.post("/page/why/tables").json()
    assert [row["name"] for row in tables["models"]] == model_names()
    assert all(row["url"].startswith("https://") for row in tables["models"])
    assert [row["name"] for row in tables["hardware"]] == hardware_names()
    cells = [cell for row in tables["hardware"] for key, cell in row["cells"].items() if key != "alpha"]
    assert all(cell["source"].get("url") or cell["source"].get("note") for cell in cells)


sizes = st.sampled_from([1, 2, 3, 24, 4096, 2**20])
rates = st.sampled_from([0.001, 1, 1e6])


@given(
    st.fixed_dictionaries(
        {"model": st.sampled_from(model_names()), "hardware": st.sampled_from(hardware_names())}
        | dict.fromkeys(("chips", "seq_len", "batch"), sizes),
        optional=dict.fromkeys(
            ("tp", "ep", "ffn", "hidden", "experts", "active_experts", "shared_experts", "domain"), sizes
        )
        | dict.fromkeys(("peak_tflops", "link_gbyte_s", "network_gbyte_s", "guess_chips"), rates),
    )
)
def test_any_state_gets_a_whole_answer(ask, state):
    answer = ask(state, values=list(SYMBOLS), formulas=["dp_opt", "tp_max", "ep_comms"], charts=CHARTS)
    assert all("nan" not in text for _, text in answer["values"].values())
    assert all(curves["x"][0] < curves["x"][-1] for curves in answer["charts"].values())
