"""The explorer in real Chromium. The fixture fails a test on any console error or outside request."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "v=1&view=plan&model=llama-3-8b&hardware=h100&chips=16&seq_len=4096&batch=64"
# Links are a stored format: every later release must open this one.
STORED_LINK = (
    "v=1&view=plan&model=llama-3-8b&hardware=h200&chips=32&seq_len=4096&batch=128&plan.tp=2&plan.pp=2"
    "&plan.trainer=megatron&plan.precision=fp8&plan.tokens=2T&plan.price=3"
    "&plan.versus=%7B%22tp%22%3A4%2C%22pp%22%3A1%2C%22cp%22%3A1%7D&budget.by=flops&budget.flops=1e22"
)


def state(page):
    return {key: values[0] for key, values in parse_qs(urlsplit(page.url).fragment).items()}


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def test_drag_type_step_back_forward_and_reset(explorer):
    page = explorer.open(SMALL)
    title = page.locator("#plan h1")
    expect(title).to_have_text("llama-3-8b on 16 h100")
    explorer.drag("chips", 48)
    expect(title).to_have_text("llama-3-8b on 64 h100")
    explorer.type("batch", "1Ki")
    expect(region(page, "Summary")).to_contain_text("1,024 × 4,096")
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


def test_a_bad_value_is_marked_where_it_was_typed_and_the_result_stays(explorer):
    page = explorer.open(SMALL)
    good = page.locator("#plan .summary .facts").inner_text()
    for key, text, words in [
        ("chips", "lots", "not a number"),
        ("batch", "6.5", "whole"),
        ("plan.tp", "3", "heads"),
    ]:
        before = explorer.field(key).input_value()
        explorer.type(key, text)
        expect(explorer.field(key)).to_have_attribute("aria-invalid", "true")
        expect(page.get_by_role("alert")).to_contain_text(words)
        assert page.locator("#plan .summary .facts").inner_text() == good
        explorer.type(key, before)
        expect(page.locator("[aria-invalid]")).to_have_count(0)


def test_a_slow_answer_never_replaces_a_newer_one(explorer):
    page, held = explorer.open(SMALL), []
    page.route("**/page/plan", lambda route: held.append(route), times=1)
    with page.expect_request("**/page/plan"):
        explorer.field("chips").press("ArrowUp")
    explorer.field("chips").press("ArrowUp")
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 64 h100")
    held[0].fulfill(json={"error": "an old answer"})
    explorer.settle()
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 64 h100")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_pasted_config_stays_text_and_travels_in_the_link(explorer):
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
    colleague = page.context.new_page()
    colleague.goto(page.evaluate("navigator.clipboard.readText()"))
    expect(colleague.locator("#plan h1")).to_have_text(f"{name} on 16 h100")
    assert (
        colleague.locator("#plan tbody").first.inner_text() == page.locator("#plan tbody").first.inner_text()
    )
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
    step_times = region(page, "Side by side").get_by_role("row", name="Step time").get_by_role("cell")
    expect(step_times).to_have_text(["Step time", times[1], times[3]])

    explorer.field("plan.trainer").select_option("megatron")
    explorer.type("plan.tp", "4")
    page.get_by_role("button", name="Pin all", exact=True).click()
    expect(page.locator("#plan .at-ranking tbody tr")).to_have_count(1)
    launch = region(page, "Launch it")
    launch.scroll_into_view_if_needed()
    expect(launch.locator("pre")).to_contain_text(re.compile(r"--tensor-model-parallel-size\W+4"))
    explorer.settle()
    with page.expect_download() as download:
        launch.get_by_role("button", name="Download").click()
    launch.get_by_role("button", name="Copy").click()
    assert download.value.suggested_filename == "launch.sh"
    assert download.value.path().read_text() == page.evaluate("navigator.clipboard.readText()")


def test_a_stored_link_opens_with_every_figure_at_every_width(explorer):
    page = explorer.page
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 1920, "height": 3400})
    explorer.open(STORED_LINK)
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 32 h200")
    expect(region(page, "Summary")).to_contain_text(re.compile("fp8.*2T tokens.*at \\$3.00"))
    expect(region(page, "Side by side")).to_contain_text("dp8 tp4")
    expect(page.locator("#plan .js-plotly-plot")).to_have_count(7)
    explorer.settle()
    shares = page.locator("#plan .js-plotly-plot").evaluate_all(
        "plots => plots.map(plot => plot.querySelector('.nsewdrag').getBBox().width / plot.clientWidth)"
    )
    assert min(shares) > 0.6  # no legend or label squeezes its plot
    point = region(page, "Speed against memory").locator(".trace").nth(1).locator(".point").first
    point.click(force=True)
    expect(region(page, "Fastest layouts")).to_contain_text("values are pinned")
    page.set_viewport_size({"width": 390, "height": 800})
    for view in ("Plan", "Budget"):
        page.get_by_role("link", name=view, exact=True).click()
        explorer.settle()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(explorer.field("budget.flops")).to_have_value("1e22")


def test_a_link_from_a_later_release_says_so(explorer):
    page = explorer.open("v=2&chips=8")
    expect(page.get_by_role("alert")).to_contain_text("version 2")
    expect(explorer.field("chips")).to_have_value("512")


def test_from_a_dropped_loss_table_to_a_plan(explorer):
    page = explorer.open("view=budget&chips=8&seq_len=2048&budget.flops=1e20")
    expect(page.locator("#budget .summary")).to_contain_text("Besiroglu")
    table = page.evaluate_handle(
        "text => { const d = new DataTransfer(); d.items.add(new File([text], 'ours.csv')); return d }",
        (EXAMPLES / "losses.csv").read_text(),
    )
    page.dispatch_event("#budget h1", "drop", {"dataTransfer": table})
    expect(page.locator("#budget .summary")).to_contain_text(re.compile("ours.csv.*95%"))
    expect(region(page, "Residuals")).to_be_visible()
    assert "resamples" not in json.loads(state(page)["budget.law"])

    explorer.field("budget.by").get_by_role("button", name="Days").click()
    expect(page.get_by_role("button", name="Download config.json")).to_be_visible()
    explorer.settle()
    step_time = (
        page.locator("#budget .cluster div", has_text="Step time").locator("dd").inner_text().split("\n")[0]
    )
    page.get_by_role("button", name="Plan this model").click()
    expect(page.locator("#plan .facts dd").first).to_contain_text(step_time)
    expect(page.locator("#plan .facts dd").nth(4)).to_contain_text("30.0")


def test_a_report_draws_with_no_network(explorer, cli, tmp_path):
    flags = ("--hardware", "h100", "--chips", 8, "--seq-len", 2048, "--batch", 32, "--tokens", "1T")
    assert cli("plan", "llama-3.2-1b", *flags, "--report", tmp_path / "plan.html").status == 0
    explorer.page.set_content((tmp_path / "plan.html").read_text(encoding="utf-8"))
    expect(explorer.page.locator(".js-plotly-plot")).to_have_count(6)
    expect(explorer.page.locator("h1")).to_have_text("llama-3.2-1b on 8 h100")
