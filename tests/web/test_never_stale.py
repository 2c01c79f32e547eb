"""One rule: what is not the answer to the present state is dimmed, says why, and cannot be handed on."""

import json
import os
import random
from urllib.parse import urlsplit

import pytest
from browsing import serving
from playwright.sync_api import expect

from meshplan.web.routes import respond

SMALL = "model=llama-3.2-1b&chips=8&seq_len=2048&batch=32&budget.flops=1e20"
SHARED = {"chips": ["4", "8", "16", "0", "1e"], "seq_len": ["1024", "2Ki", "long"]}
EDITS = {
    "plan": SHARED
    | {"batch": ["16", "64", "6.5"], "plan.tp": ["1", "2", "3", ""], "price": ["$3", "-1", ""]},
    "why": SHARED
    | {"batch": ["16", "64", "6.5"], "why.mfu": ["0.5", "40", ""], "why.guess_bubble": ["0", "99"]},
    "budget": SHARED | {"budget.flops": ["1e19", "1e21", "1,95"], "budget.max_params": ["300M", "1", ""]},
}
HEADLINE = {"plan": "#plan .summary .facts", "why": '#why .value[data-ref="days"]', "budget": "#budget h1"}
HANDS_ON = ("Pin all", "Plan this model →", "Download config.json", "Copy", "Download")

# Read in one go, so that no answer can arrive between two readings.
SNAPSHOT = """async ([headlines, labels]) => {
  const state = (await import("./static/shell/store.js")).current();
  const view = document.querySelector(`#${state.view}`);
  const headline = document.querySelector(headlines[state.view]);
  const buttons = [...(view?.querySelectorAll("button") ?? [])]
    .filter((each) => labels.includes(each.textContent));
  const alert = document.querySelector("#status [role=alert]"), box = alert?.getBoundingClientRect();
  let opacity = 1;
  for (let at = headline; at; at = at.parentElement) opacity *= getComputedStyle(at).opacity;
  return {
    state, opacity,
    text: headline?.checkVisibility() ? headline.textContent : "",
    marked: Boolean(headline?.closest("[data-stale]")),
    enabled: buttons.filter((each) => !each.disabled).map((each) => each.textContent),
    file: view?.querySelector("pre")?.textContent,
    alertInSight: Boolean(box && box.top >= 0 && box.bottom <= innerHeight),
  };
}"""


def right_answer(state):
    """What Python, asked here and now, says of this state. None if it refuses."""
    view = state["view"]
    shared = [
        "hardware",
        "chips",
        "seq_len",
        *(["model", "batch"] * (view != "budget")),
        *(["price"] * (view == "plan")),
    ]
    body = {key: state[key] for key in shared if key in state}
    body |= {key.partition(".")[2]: value for key, value in state.items() if key.startswith(f"{view}.")}
    if "chosen" in body:
        body["chosen"] = json.loads(body["chosen"])
    answer = json.loads(respond(view, json.dumps(body | ({"values": ["days"]} if view == "why" else {}))))
    return None if "error" in answer else answer


def headline_of(view, answer):
    if view == "plan":
        return "".join(fact["label"] + fact["value"] + fact["detail"] for fact in answer["facts"])
    return answer["title"] if view == "budget" else answer["values"]["days"][1]


def check_the_rule(page, *, at_rest, connected):
    seen = page.evaluate(SNAPSHOT, [HEADLINE, HANDS_ON])
    view, answer = seen["state"]["view"], right_answer(seen["state"])
    is_right = answer is not None and seen["text"] == headline_of(view, answer)
    if not is_right:
        assert not seen["enabled"], seen
        lags_out_of_sight = view == "why" and answer and not at_rest  # Why draws what is in sight first
        assert seen["marked"] or not seen["text"] or lags_out_of_sight, seen
    if "Download" in seen["enabled"]:
        files = json.loads(respond("plan/export", json.dumps({"job": answer["job"]})))["files"]
        assert seen["file"] == next(iter(files.values())), seen
    if at_rest and answer and connected:
        assert (is_right, seen["marked"], seen["opacity"]) == (True, False, 1), seen
    elif at_rest and not is_right:
        assert seen["alertInSight"], seen
        assert seen["opacity"] < 0.5 or not seen["text"], seen
    return is_right


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCES", 1))))
@pytest.mark.parametrize("view", ["plan", "why", "budget"])
def test_random_edits_bad_values_reloads_and_cuts(explorer, view, seed):
    draw = random.Random(f"{view} {explorer.is_static} {seed}")
    page, connected = explorer.open(f"view={view}&{SMALL}"), True
    assert check_the_rule(page, at_rest=True, connected=True)
    first_entry = page.evaluate("navigation.currentEntry.index")
    # Starting Python again is slow, and the static site needs no connection once it has started.
    acts = ["edit"] * 9 + ["mend"] * 4 + ["row", "back"] + ["cut", "cut", "reload"] * (not explorer.is_static)
    for act in draw.sample(acts, len(acts)):
        if act == "edit":
            key = draw.choice(sorted(EDITS[view]))
            explorer.field(key).fill(draw.choice(EDITS[view][key]))
        elif act == "mend" and (restore := page.locator("#status").get_by_text("Restore")).count():
            restore.first.dispatch_event("click")
            explorer.field("chips").fill("8")
        elif act == "row" and view == "plan" and page.locator("#pick-2").count():
            page.locator("#pick-2").dispatch_event("click")
            explorer.region("Launch it").evaluate("card => card.scrollIntoView()")
        elif act == "back" and page.evaluate("navigation.currentEntry.index") > first_entry:
            page.go_back()
        elif act == "cut" or (act == "reload" and not connected):
            connected = not connected
            explorer.context.set_offline(not connected)
            if connected:
                expect(page.get_by_text("does not answer")).to_have_count(0)
        elif act == "reload":
            page.reload()
            explorer.settle()
        check_the_rule(page, at_rest=False, connected=connected)
        if draw.random() < 0.6:
            explorer.settle()
            check_the_rule(page, at_rest=True, connected=connected)
    explorer.type("chips", "none")
    assert not check_the_rule(page, at_rest=True, connected=connected)
    explorer.faults[:] = [fault for fault in explorer.faults if "ERR_INTERNET_DISCONNECTED" not in fault]


def test_a_refused_pin_hands_over_no_file_and_is_mended_after_a_reload(on_server):
    explorer, page = on_server, on_server.open(SMALL)
    launch = explorer.region("Launch it")
    launch.scroll_into_view_if_needed()
    expect(launch.get_by_role("button", name="Download")).to_be_enabled()
    explorer.type("plan.tp", "3")
    explorer.field("model").select_option("llama-3-8b")
    explorer.settle()
    expect(launch.get_by_role("button", name="Download")).to_be_disabled()
    expect(page.get_by_role("alert")).to_contain_text("“Tensor (TP)” is 3")
    page.evaluate("navigator.clipboard.writeText('untouched')")
    page.evaluate(
        "document.activeElement.blur(), getSelection().selectAllChildren(document.querySelector('pre'))"
    )
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == "untouched"
    page.reload()
    expect(explorer.field("plan.tp")).to_have_attribute("aria-invalid", "true")
    explorer.type("plan.tp", "2")
    expect(page.locator("#plan h1")).to_have_text("llama-3-8b on 8 h100")


def test_a_newer_question_cancels_an_older_search(explorer):
    page = explorer.open(f"view=budget&{SMALL}&budget.days=1,95")  # the bad value is in a hidden field
    hand_on = page.get_by_role("button", name="Plan this model")
    expect(hand_on).to_be_enabled()
    page.evaluate("location.hash = 'view=budget&chips=4096&budget.by=days&budget.moe=true'")  # many searches
    expect(hand_on).to_be_disabled()
    expect(page.locator("#status")).to_contain_text("Working out")
    page.wait_for_timeout(500)
    explorer.open(f"view=budget&{SMALL}&budget.max_params=100M")
    assert check_the_rule(page, at_rest=True, connected=True)


def test_the_page_recovers_when_the_server_is_started_again(on_server):
    with serving() as (_, url):
        page = on_server.context.new_page()
        page.goto(f"{url}#{SMALL}")
        expect(page.locator("#plan h1")).to_be_visible()
    page.get_by_role("link", name="Budget").click()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    with serving(urlsplit(url).port):
        expect(page.get_by_role("button", name="Plan this model")).to_be_enabled()
        expect(page.get_by_role("alert")).to_have_count(0)
    page.close()
