"""The explorer in real Chromium. The fixture fails a test on any console error or outside request."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from meshplan.formatting import seconds

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "v=1&view=plan&model=llama-3-8b&hardware=h100&chips=16&seq_len=4096&batch=64"
# Links are a stored format: every later release must open this one.
STORED_LINK = (
    "v=1&view=plan&model=llama-3-8b&hardware=h200&chips=32&seq_len=4096&batch=128&plan.tp=2&plan.pp=2"
    "&plan.trainer=megatron&plan.precision=fp8&plan.tokens=2T&plan.price=3"
    "&plan.versus=%7B%22tp%22%3A4%2C%22pp%22%3A1%2C%22cp%22%3A1%7D&budget.by=flops&budget.flops=1e22"
)
STORED_LINK_V2 = (
    "v=2&view=plan&model=llama-3-8b&hardware=rtx-4090&chips=2&seq_len=2048&batch=16&price=0.5"
    "&plan.recipe.lora.rank=32&plan.recipe.lora.base=4bit&plan.recipe.optimizer_state=8bit"
    "&plan.micro_batch=2&plan.tokens=1B&end"
)


def test_drag_type_step_back_forward_and_reset(on_server):
    explorer = on_server
    page = explorer.open(SMALL)
    title = page.locator("#plan h1")
    expect(title).to_have_text("llama-3-8b on 16 h100")
    explorer.drag("chips", 48)
    expect(title).to_have_text("llama-3-8b on 64 h100")
    explorer.type("batch", "1Ki")
    expect(explorer.region("Summary")).to_contain_text("1,024 × 4,096")
    explorer.field("chips").press("ArrowDown")
    expect(title).to_have_text("llama-3-8b on 32 h100")

    page.go_back()
    page.go_back()
    expect(explorer.field("batch")).to_have_value("64")
    expect(title).to_have_text("llama-3-8b on 64 h100")
    page.go_back()  # the whole drag was one step
    expect(title).to_have_text("llama-3-8b on 16 h100")
    page.go_forward()
    expect(explorer.field("chips")).to_have_value("64")
    page.get_by_role("button", name="Reset").click()
    expect(title).to_have_text("llama-3-8b on 512 h100")
    expect(page.get_by_role("button", name="Reset")).to_be_disabled()


def test_a_pasted_config_stays_text_and_travels_in_the_link(on_site):
    explorer = on_site
    page, name = explorer.open(SMALL), "<img src=x onerror=alert(1)>"
    shape = {"name": name, "layers": 8, "hidden": 1024, "ffn": 4096, "heads": 8, "vocab": 32000}
    page.get_by_role("button", name="Open…").click()
    page.get_by_label("Pasted file").fill("{ not json")
    page.get_by_role("button", name="Use this text").click()
    expect(page.locator("dialog [role=alert]")).to_contain_text("pasted text")
    page.get_by_label("Pasted file").fill(json.dumps(shape | {"kv_heads": 8, "head_dim": 128}))
    page.get_by_role("button", name="Use this text").click()
    expect(page.locator("#plan h1")).to_have_text(f"{name} on 16 h100")
    explorer.settle()
    page.get_by_role("button", name="Copy link").click()
    copied, ranked = (
        page.evaluate("navigator.clipboard.readText()"),
        page.locator("#plan tbody").first.inner_text(),
    )
    colleague = explorer.open(SMALL)
    colleague.goto(copied)
    expect(colleague.locator("#plan h1")).to_have_text(f"{name} on 16 h100")
    assert colleague.locator("#plan tbody").first.inner_text() == ranked
    expect(colleague.locator("main img")).to_have_count(0)


def test_choose_compare_edit_and_export(explorer):
    page = explorer.open(SMALL)
    page.locator("#pick-1").press("ArrowDown")
    expect(page.locator("#pick-2")).to_be_checked()
    explorer.settle()
    expect(page.locator("#pick-2")).to_be_focused()
    times = page.locator("#plan .at-ranking tbody td:nth-child(3)").all_inner_texts()
    expect(page.locator("#plan .facts dd").first).to_contain_text(times[1])
    page.get_by_role("button", name="Compare layout 4").click()
    step_times = explorer.region("Side by side").get_by_role("row", name="Step time").get_by_role("cell")
    expect(step_times).to_have_text(["Step time", times[1], times[3]])

    explorer.field("plan.trainer").select_option("megatron")
    explorer.type("plan.tp", "4")
    page.get_by_role("button", name="Pin all", exact=True).click()
    expect(page.locator("#plan .at-ranking tbody tr")).to_have_count(1)
    launch = explorer.region("Launch it")
    launch.scroll_into_view_if_needed()
    expect(launch.locator("pre")).to_contain_text(re.compile(r"--tensor-model-parallel-size\W+4"))
    explorer.settle()
    with page.expect_download() as download:
        launch.get_by_role("button", name="Download").click()
    launch.get_by_role("button", name="Copy").click()
    assert download.value.suggested_filename == "launch.sh"
    assert download.value.path().read_text() == page.evaluate("navigator.clipboard.readText()")


def test_a_stored_link_of_version_2_opens_with_its_recipe(on_server):
    page = on_server.open(STORED_LINK_V2)
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 2 rtx-4090")
    expect(on_server.region("Summary")).to_contain_text(re.compile("1B tokens.*at \\$0.50"))
    expect(on_server.region("Fastest layouts")).to_contain_text("microbatch 2")
    for key, value in {"lora.rank": "32", "lora.base": "4bit", "optimizer_state": "8bit"}.items():
        expect(page.locator(f'[data-field="plan.recipe.{key}"]').first).to_have_value(value)


def test_a_stored_link_opens_with_every_figure_at_every_width(on_site):
    explorer = on_site
    page = explorer.page
    page.set_viewport_size({"width": 1920, "height": 3400})
    explorer.open(STORED_LINK)
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 32 h200")
    expect(explorer.region("Summary")).to_contain_text(re.compile("fp8.*2T tokens.*at \\$3.00"))
    expect(explorer.region("Side by side")).to_contain_text("dp8 tp4")
    expect(page.locator("#plan .js-plotly-plot")).to_have_count(7)
    explorer.settle()
    shares = page.locator("#plan .js-plotly-plot").evaluate_all(
        "plots => plots.map(plot => plot.querySelector('.nsewdrag').getBBox().width / plot.clientWidth)"
    )
    assert min(shares) > 0.6  # no legend or label squeezes its plot
    point = explorer.region("Speed against memory").locator(".trace").nth(1).locator(".point").first
    point.click(force=True)
    expect(explorer.region("Fastest layouts")).to_contain_text("values are pinned")
    page.set_viewport_size({"width": 360, "height": 800})
    for view in ("Plan", "Budget"):
        page.get_by_role("link", name=view, exact=True).click()
        explorer.settle()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#bar nav").evaluate("nav => nav.scrollWidth <= nav.clientWidth")
    expect(explorer.field("budget.flops")).to_have_value("1e22")


@pytest.mark.parametrize(
    ("fragment", "words", "chips"),
    [
        ("v=3&chips=8", "version 3", "512"),
        ("v=2&view=plan&model=gpt2&seq_len=1024&chips=8&batch=6", "cut short", "8"),
        ("v=1&view=plan&chips=64&model=%7B%22name%22%3A%22ou", "cut short", "64"),
        ("v=1&view=budget&chips=8&plan.price=3&budget.price=4", "this link’s 4, not its 3", "8"),
    ],
)
def test_a_link_that_cannot_open_whole_says_so(on_site, fragment, words, chips):
    page = on_site.open(fragment)
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(on_site.field("chips")).to_have_value(chips)


def test_a_field_of_the_bar_does_not_scroll_the_page(on_site):
    page = on_site.open(SMALL)
    page.evaluate("scrollTo(0, 600)")
    box = on_site.field("chips").bounding_box()
    page.mouse.click(box["x"] + 10, box["y"] + 10)
    page.keyboard.type("16")
    assert page.evaluate("scrollY") == 600


def test_from_a_dropped_loss_table_to_a_plan(explorer):
    page = explorer.open("chips=8&seq_len=2048&budget.flops=1e20&plan.hbm_gib=40&plan.price=3")
    explorer.drop("ours.csv", (EXAMPLES / "losses.csv").read_text().replace("loss", "outcome"))
    expect(page.get_by_role("alert")).to_contain_text("name it with “Column of losses”")
    explorer.field("budget.loss_column").select_option(
        index=explorer.field("budget.loss_column").evaluate(
            "list => [...list.options].findIndex(option => option.value.includes('outcome'))"
        )
    )
    expect(page.locator("#budget .summary")).to_contain_text(re.compile("ours.csv.*95%"))
    expect(explorer.region("Residuals")).to_be_visible()
    assert "resamples" not in json.loads(explorer.state()["budget.law"])

    explorer.field("budget.by").get_by_role("button", name="Days").click()
    expect(page.get_by_role("button", name="Download config.json")).to_be_enabled()
    explorer.settle()
    step_time = (
        page.locator("#budget .cluster div", has_text="Step time").locator("dd").inner_text().split("\n")[0]
    )
    page.get_by_role("button", name="Plan this model").click()
    expect(page.locator("#plan .facts dd").first).to_contain_text(step_time)
    expect(page.locator("#plan .facts dd").nth(4)).to_contain_text("30.0")
    expect(explorer.region("Summary")).to_contain_text("at $3.00")
    expect(explorer.field("hbm_gib")).to_have_value("40")
    expect(explorer.field("plan.tokens")).to_have_value(re.compile(r"^[\d.]{1,4}[BT]$"))


def test_a_launch_file_becomes_the_job_and_its_log_is_diagnosed(explorer, cli):
    script = EXAMPLES / "megatron-qwen3-30b-a3b.sh"
    checked = cli("check", script, "--hardware", "h100", "--json").json
    page = explorer.open(f"{SMALL}&plan.tp=8&plan.recipe.optimizer=lion")
    explorer.drop(script.name, f"{script.read_text()}\nexport HF_TOKEN=private")
    step = seconds(checked["estimate"]["step_time_s"])
    expect(page.locator("#plan .facts dd").first).to_contain_text(step)
    launch = explorer.region("Your launch file")
    expect(launch.locator("tbody td:first-child")).to_have_text(
        [each["option"] for each in checked["better"]["changes"]]
    )
    assert "private" not in page.url
    launch.get_by_role("button", name="Try the advice").click()
    expect(page.locator("#plan .facts dd").first).to_contain_text(
        seconds(checked["better"]["estimate"]["step_time_s"])
    )
    page.get_by_role("button", name="Open…").click()
    page.get_by_label("Pasted file").fill(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
    )
    page.get_by_role("button", name="Use this text").click()
    expect(explorer.region("Diagnosis")).to_contain_text(re.compile("out of memory.*Fix:", re.DOTALL))


def test_fine_tuning_on_one_card(on_site, cli):
    page = on_site.open("model=llama-3-8b&hardware=rtx-4090&chips=1&seq_len=2048&batch=16")
    on_site.field("plan.recipe.lora").select_option("QLoRA")
    flags = ("--hardware", "rtx-4090", "--chips", 1, "--seq-len", 2048, "--batch", 16, "--json")
    best = cli("plan", "llama-3-8b", *flags, "--lora", 16, "--lora-base", "4bit").json["plans"][0]
    expect(page.locator("#plan .facts dd").first).to_contain_text(seconds(best["estimate"]["step_time_s"]))
    on_site.region("Launch it").scroll_into_view_if_needed()
    expect(on_site.region("Launch it")).to_contain_text("For transformers")


def test_a_report_draws_with_no_network(on_server, cli, tmp_path):
    explorer = on_server
    flags = ("--hardware", "h100", "--chips", 8, "--seq-len", 2048, "--batch", 32, "--tokens", "1T")
    assert cli("plan", "llama-3.2-1b", *flags, "--report", tmp_path / "plan.html").status == 0
    page = explorer.context.new_page()
    page.set_content((tmp_path / "plan.html").read_text(encoding="utf-8"))
    expect(page.locator(".js-plotly-plot")).to_have_count(6)
    expect(page.locator("h1")).to_have_text("llama-3.2-1b on 8 h100")
    page.close()
