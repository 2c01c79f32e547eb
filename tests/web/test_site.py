"""What only the static site has. The page's other tests run against it too."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect


def test_the_default_answer_is_painted_without_python_and_is_the_commands(browser, site, cli):
    with browser.new_context() as context:
        held = []
        context.route("**/*.wasm", lambda route: held.append(route))
        page = context.new_page()
        page.goto(site)
        flags = ("--hardware", "h100", "--chips", 512, "--seq-len", 8192, "--batch", 512, "--json")
        step_s = cli("plan", "llama-3-70b", *flags).json["plans"][0]["estimate"]["step_time_s"]
        expect(page.locator("#plan .facts dd").first).to_contain_text(f"{step_s:#.3g} s")
        expect(page.get_by_role("progressbar")).to_be_visible()
        page.locator('[data-field="chips"]').fill("256")
        expect(page.locator("#plan .facts")).to_have_css("opacity", "0.35")


@contextmanager
def firefox(profile):
    """A function that sends a command by Marionette, since Playwright cannot drive the system's Firefox."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "Put firefox on PATH."
    # With no name look-ups and no proxy, it reaches nothing but the site's loopback address.
    settings = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}
    lines = (f'user_pref("{key}", {json.dumps(value)});' for key, value in settings.items())
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port = profile / "MarionetteActivePort"
            while not (port.exists() and port.read_text()):
                assert process.poll() is None, "Firefox did not start."
                time.sleep(0.2)
            with socket.create_connection(("127.0.0.1", int(port.read_text())), timeout=300) as link:
                yield _sender(link, link.makefile("rb"))
        finally:
            process.terminate()


def _sender(link, replies):
    def receive():
        return json.loads(replies.read(int(b"".join(iter(lambda: replies.read(1), b":")))))

    def send(name, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        link.sendall(b"%d:%s" % (len(message), message))
        _, _, error, result = receive()
        assert error is None, error
        return result

    receive()  # the greeting
    return send


IN_FIREFOX = """return (async () => {
  const $ = (selector) => document.querySelector(selector);
  const until = async (holds) => { while (!holds()) await new Promise((go) => setTimeout(go, 100)); };
  await until(() => $('[data-equation="alpha"] mfrac'));
  const [top, bottom] = [...$('[data-equation="alpha"] mfrac').children]
    .map((each) => each.getBoundingClientRect());
  const sizes = [...$(".equation msub").children].map((each) => parseFloat(getComputedStyle(each).fontSize));
  const ridge = $('[data-equation="alpha"] b').textContent;
  location.hash = "model=llama-3.2-1b&chips=8&seq_len=2048&batch=32";
  await until(() => $("#plan .js-plotly-plot"));
  const stacked = top.height > 0 && top.bottom <= bottom.top + 2;
  return { ridge, stacked, smallSubscript: sizes[1] < 0.9 * sizes[0], title: $("#plan h1").textContent };
})()"""


@pytest.mark.browser
def test_formulas_and_a_plan_in_firefox(site, tmp_path):
    with firefox(tmp_path) as send:
        send("NewSession", timeouts={"script": 240_000})
        send("Navigate", url=f"{site}#view=why&hardware=tpu-v5p")
        seen = send("ExecuteScript", script=IN_FIREFOX, args=[])["value"]
    assert seen == {
        "ridge": "2,550",
        "stacked": True,
        "smallSubscript": True,
        "title": "llama-3.2-1b on 8 h100",
    }
