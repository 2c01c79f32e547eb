"""The Why view, in Chromium. The `explorer` fixture fails on any console error or outside request."""

import re

import pytest
from playwright.sync_api import expect


def result(page, ref):
    return page.locator(f'#why .value[data-ref="{ref}"]:visible').first


def press(explorer, name):
    explorer.page.get_by_role("button", name=name, exact=True).first.click()
    explorer.settle()


def test_a_student_sees_where_tp_stops(explorer):
    page = explorer.open("view=why")
    meter = page.locator('[data-meter="tp"]')
    expect(meter.locator(".badge:visible")).to_have_text("compute-bound")
    page.locator(".ladder").get_by_text("TP 16").click()
    expect(meter.locator(".badge:visible")).to_have_text("communication-bound")
    expect(result(page, "tp_ratio")).to_have_text("0.725×")
    explorer.type("batch", "4096")
    expect(result(page, "tp_ratio")).to_have_text("0.725×")
    explorer.type("why.ffn", "53248")
    expect(meter.locator(".badge:visible")).to_have_text("compute-bound")


def test_a_student_sees_why_experts_need_large_batches(on_server):
    explorer = on_server
    page = explorer.open("view=why")
    expect(page.get_by_text("expert parallelism", exact=True)).to_be_hidden()
    expect(result(page, "all.dp_min_tokens_per_chip")).to_have_text("2,472")
    press(explorer, "Qwen3-30B-A3B on 512 H100")
    expect(result(page, "all.dp_min_tokens_per_chip")).to_have_text("39,560")  # 128 / 8 times as many
    expect(page.get_by_text("expert parallelism", exact=True)).to_be_visible()
    expect(page.get_by_text("the group stays inside one")).to_be_visible()
    explorer.type("why.ep", "16")
    expect(page.get_by_text("the group stays inside one")).to_be_hidden()
    explorer.type("why.active_experts", "200")
    expect(page.locator(".field-problem")).to_contain_text("taken as 128")
    expect(result(page, "all.dp_min_tokens_per_chip")).to_have_text("2,472")


def test_dragging_stepping_history_links_and_reset(on_server):
    explorer = on_server
    page = explorer.open("view=why")
    curve, per_chip = page.locator('[data-chart="roofline"]').first, result(page, "all.tokens_per_chip")
    curve.scroll_into_view_if_needed()
    explorer.settle()
    box = curve.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.7, box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"], box["y"] + 150, steps=5)
    page.mouse.up()
    expect(per_chip).to_have_text("64")
    expect(page.locator('[data-meter="all.dp"] .badge:visible')).to_have_text("communication-bound")
    expect(page.locator('#why [data-field="batch"]').last).to_have_value("4")
    curve.press("ArrowRight")
    expect(per_chip).to_have_text("80")
    curve.blur()
    page.go_back()
    expect(per_chip).to_have_text("64")
    page.go_back()
    expect(per_chip).to_have_text("8,192")

    explorer.drag("why.hidden", 32)
    expect(explorer.field("why.hidden")).to_have_value("10240")
    expect(page.get_by_role("button", name="Model edited")).to_be_visible()
    explorer.type("why.hidden", "")
    expect(explorer.field("why.hidden")).to_have_value("8192")
    press(explorer, "Sustained")
    explorer.type("why.flops_factor", "0.41")
    expect(page.locator('[data-equation="alpha"] b')).to_have_text("1,099")
    press(explorer, "Reset")
    expect(page.locator('[data-equation="alpha"] b')).to_have_text("1,957")
    explorer.type("why.hidden", "4096")
    explorer.field("model").select_option("deepseek-v3")  # an edit belongs to the model that it was made on
    expect(explorer.field("why.hidden")).to_have_value("7168")


def test_a_link_with_a_bad_value_can_be_mended_in_the_text(on_server):
    explorer = on_server
    page = explorer.open("view=why&why.mfu=40")
    page.reload()
    expect(explorer.field("why.mfu")).to_have_attribute("aria-invalid", "true")
    expect(result(page, "days")).to_have_css("opacity", "0.35")
    explorer.type("why.mfu", "0.8")
    expect(result(page, "days")).to_have_text("181 days")
    expect(result(page, "days")).to_have_css("opacity", "1")


def test_formulas_open_pin_follow_and_drill_down(explorer):
    page = explorer.open("view=why&hardware=tpu-v5p")
    limit = result(page, "tp_max")
    limit.hover()
    expect(page.get_by_role("tooltip").locator("math").nth(2)).to_contain_text("28,672")
    limit.focus()
    page.keyboard.press("Enter")
    card = page.get_by_role("dialog")
    expect(card).to_be_focused()
    card.locator('.term[data-key="alpha"]').click()
    expect(card.locator(".working b")).to_have_text("2,550")
    explorer.field("hardware").select_option("tpu-v5e")
    expect(card.locator(".working b")).to_have_text("2,189")
    card.get_by_role("button", name="Back").click()
    expect(card.locator(".working b")).to_have_text("13.1")
    page.keyboard.press("Escape")
    expect(card).to_have_count(0)
    expect(limit).to_be_focused()


def test_figures_answer_to_pointer_and_keyboard(on_site):
    explorer = on_site
    page = explorer.open("view=why")
    page.locator('.side[data-key="ffn"] text').first.hover()
    in_a_formula = page.locator('[data-equation="layer_flops"] mi[data-key="ffn"]')
    expect(in_a_formula).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")

    expect(page.locator("rect.sum.weights")).to_have_count(0)
    page.get_by_label("Progress of the collective").fill("120")
    expect(page.locator("rect.sum.weights")).to_have_count(4)  # each chip has one whole chunk
    press(explorer, "Play")
    expect(page.locator("rect.sum.weights")).to_have_count(16)

    shards = page.locator("figure", has_text="What a GPU holds").first
    shards.get_by_role("button", name="FSDP + TP").click()
    mixed = shards.locator('[data-scheme="fsdp_tp"]')
    expect(mixed.locator(".arrays small")).to_have_text(["65,536 × 1,024", "128 × 3,584", "3,584 × 128"])
    mixed.get_by_role("button", name="GPU 3").hover()
    expect(mixed.locator(".arrays .held:nth-child(4)")).to_have_count(3)

    press(explorer, "Times")
    expect(page.locator('[data-chart="batch"] .line')).to_have_count(4)
    press(explorer, "16 stages, 64 microbatches")
    expect(page.locator('[data-schedule="1f1b"]')).to_contain_text("19% idle · holds 16")
    press(explorer, "From ideal to real")
    expect(page.locator("#why nav [aria-current]")).to_have_text("From ideal to real")
    expect(page.locator(".waterfall .sum")).to_have_text(
        [re.compile("Roofline1.87 s"), re.compile("Full estimate")]
    )


def test_exercises_and_tables(on_site):
    explorer = on_site
    page = explorer.open("view=why")
    exercise = page.locator('[data-exercise="bubble"]')
    expect(exercise.locator(".equation")).to_be_hidden()
    explorer.type("why.guess_bubble", "0")
    expect(page.locator("#why")).not_to_have_attribute("data-stale")
    explorer.type("why.guess_bubble", "100")
    expect(exercise.get_by_role("status")).to_have_text("Right")
    exercise.get_by_text("Show the answer").click()
    expect(exercise.locator(".working b")).to_have_text("99")

    press(explorer, "Models and hardware")
    models = page.locator('[data-table="model"]')
    models.get_by_role("button", name="Layers").click()
    expect(models.locator("tbody th").first).to_have_text("gpt2")
    page.locator('[data-table="hardware"] tr', has_text="tpu-v5p").get_by_text("459 TFLOP/s").click()
    expect(page.locator(".citation a")).to_have_attribute("href", re.compile("^https://"))
    press(explorer, "tpu-v5p")
    expect(page.locator("#why-pods")).to_have_text("Across pods")
    expect(page.locator("#why article")).not_to_contain_text(re.compile("NVLink|GPUs"), use_inner_text=True)


SCENARIOS = {
    "A full pod on one axis": ("all.dp_min_tokens_per_chip", "2,550"),
    "A full pod on three axes": ("all.dp_min_tokens_per_chip", "850"),
    "A batch of 40M tokens": ("all.dp_max_chips", "47,059"),
    "70B at 16M tokens a step": ("days", "16.9 days"),
    "A 4 × 4 × 4 cube": ("dp_best", "16"),
    "One pod": ("fsdp_tp_ratio", "0.766×"),
    "Two pods": ("fsdp_tp_ratio", "0.700×"),
    "DeepSeek-V3 on 2,048 H800": ("tokens_per_chip", "30,720"),
    "Llama 3.1 405B on 16,384 H100": ("tokens_per_chip", "1,024"),
}


def test_scenarios_give_their_known_results(on_server):
    explorer = on_server
    page = explorer.open("view=why")
    for name, (ref, expected) in SCENARIOS.items():
        press(explorer, name)
        expect(result(page, ref)).to_have_text(expected)
        expect(page.locator("#status .fault").locator("visible=true")).to_have_count(0)


FOUR_FRAMES = "async () => { for (let i = 0; i < 4; i++) await new Promise(requestAnimationFrame) }"
SPILLING = """() => {
  const right = (box) => box.getBoundingClientRect().right;
  return [...document.querySelectorAll("#why .beat *")]
    .filter((each) => !each.closest(".sheet *, .working *, .track *, svg *") && each.checkVisibility())
    .filter((each) => right(each) > Math.min(right(each.closest(".card, .beat")), innerWidth) + 1)
    .map((each) => each.outerHTML.slice(0, 80));
}"""


@pytest.mark.parametrize(
    "state", ["model=deepseek-v3&why.ep=64", "chips=1&batch=1&why.pp=1&why.microbatches=1&hardware=tpu-v5e"]
)
def test_nothing_spills_sideways_or_reads_wrongly(on_server, state):
    explorer = on_server
    page = explorer.open(f"view=why&{state}")
    for width in (360, 900, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate(FOUR_FRAMES)  # drawings follow a new width a frame after it
        assert page.evaluate(SPILLING) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert not re.search("NaN|undefined|Infinity|null", page.locator("#why").inner_html())
    page.locator("#why-pipeline").scroll_into_view_if_needed()
    explorer.settle()
    odd = r"\[object|∞ the|(?<![\d.,])1 (microbatches|chips|GPUs|stages|layers|groups)|\b0\.\d+ (GPU|chip)s"
    assert not re.search(odd, page.locator("#why").inner_text())
    page.locator("#why-reference").scroll_into_view_if_needed()
    explorer.settle()
    clipped = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("#why aside, #why .sheet").evaluate_all(clipped) == 0
