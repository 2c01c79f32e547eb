"""The explorer's speed and memory, in real Chromium: python benchmarks/explorer.py [LOAD_SECONDS]

Targets for the server: first useful paint within 1.5 s; from a drag to painted numbers, at the 95th
percentile, 50 ms in Why and 300 ms in Plan; under 300 MB; and 32 clients at once for a minute with no error.
For the static site: paint within 1 s, Python live within 10 s, 100 ms in Why, and the README's plan in 1.5 s.
"""

import itertools
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browsing import chromium, hosting, serving

CLIENTS = 32
SCENE = {"model": "llama-3-70b", "hardware": "h100", "chips": 512, "seq_len": 8192, "batch": 512}
WHY_NUMBER = '#why [data-ref="tokens_per_chip"]'
WHY_SWEEP = [24 * step for step in (1, 2, 3, 2, 1, 0, -1, -2, -1, 0)] * 10
NETWORK, PLAN_NUMBERS = "scale_out_gbit_per_chip", "#plan .summary .facts"
PLAN_SWEEP = [-6 * step for step in range(1, 21)]  # twenty new values, so none is remembered
LARGE = {"model": "deepseek-v3", "hardware": "h800", "chips": 2048, "seq_len": 4096, "batch": 15360}

# Resolves with the time at which the frame that follows a change to `selector` has been painted.
PAINTED = """selector => new Promise((resolve, reject) => {
  setTimeout(() => reject(new Error(`${selector} did not change in two minutes`)), 120_000);
  const text = () => document.querySelector(selector)?.textContent, before = text();
  const watcher = new MutationObserver(() => {
    if (text() === before) return;
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  });
  watcher.observe(document, { childList: true, characterData: true, subtree: true });
})"""
ARM = f"""selector => {{
  addEventListener("pointermove", move => (window.moved = move.timeStamp), {{ once: true, capture: true }});
  window.painted = ({PAINTED})(selector);
}}"""


def spread(times_ms):
    median, high = np.percentile(times_ms, [50, 95])
    return f"median {median:.0f} ms, 95th percentile {high:.0f} ms, of {len(times_ms):,}"


def first_paint_ms(browser, url):
    """From navigation, with an empty browser cache, to the ranked layouts."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.add_init_script(f"window.painted = ({PAINTED})('#plan tbody')")
        page.goto(url)
        return page.evaluate("window.painted")


def drag_ms(browser, url, key, selector, moves, *, rest_every=1, pin_all=False):
    """The time from a move of the pointer to the painted result. `moves` are pixels from the press.

    The pointer rests, and the answer is timed, at every `rest_every`th move. The others are 50 ms apart.
    """
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, times = context.new_page(), []
        page.goto(url)
        if pin_all:
            page.get_by_role("button", name="Pin all", exact=True).click(timeout=300_000)
        control = page.locator(f'[data-field="{key}"]:visible').first
        control.hover()
        page.wait_for_timeout(1500)
        page.wait_for_selector("main[aria-busy=false]", timeout=300_000)
        box = control.bounding_box()
        page.mouse.down()
        for number, pixels in enumerate(moves, 1):
            if rests := number % rest_every == 0:
                page.evaluate(ARM, selector)
            page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"] + box["height"] / 2)
            if rests:
                times.append(page.evaluate("window.painted.then(at => at - window.moved)"))
            else:
                page.wait_for_timeout(50)
        return times


def measure_site(browser, url):
    """Each visit is cold: a new context has no cache, and so compiles the WebAssembly again."""
    print("Static site, first paint:", spread([first_paint_ms(browser, url) for _ in range(3)]))
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.goto(f"{url}#view=why")
        page.wait_for_selector("#why.ready", timeout=300_000)
        print(f"Static site, Python's first answer: {page.evaluate('performance.now()') / 1e3:.1f} s")
        # The README's plan. Its 15T tokens make it another question than the built-in one.
        page.evaluate(f"() => {{ window.painted = ({PAINTED})('#plan tbody') }}")
        asked = page.evaluate("location.hash = 'plan.tokens=15T', performance.now()")
        print(f"Static site, README's plan, with imports: {page.evaluate('window.painted') - asked:.0f} ms")
    print(
        "Static site, drag in Why:",
        spread(drag_ms(browser, f"{url}#view=why", "batch", WHY_NUMBER, WHY_SWEEP)),
    )


def timed_post(client, path, body):
    start = time.perf_counter()
    response = client.post(path, json=body)
    return (time.perf_counter() - start) * 1e3, response.status_code == 200 and "error" not in response.json()


def during_a_long_search_ms(url):
    with httpx.Client(base_url=url, timeout=120) as client, ThreadPoolExecutor(1) as pool:
        search, times = pool.submit(timed_post, client, "/page/plan", LARGE), []
        while not search.done():
            times.append(timed_post(client, "/page/why", SCENE)[0])
            time.sleep(0.05)
        return search.result()[0], times


def one_client(url, number, until):
    job = {
        "model": "llama-3-8b",
        "cluster": {"hardware": "h100", "chips": 64},
        "workload": {"seq_len": 8192, "global_batch": 64 * (1 + number % 4)},
    }
    mix = [
        ("/api/v1/estimate", job),
        ("/page/why", SCENE),
        ("/api/v1/plan", job),
        ("/api/v1/budget", {"flops": (number + 1) * 1e22}),
        ("/page/plan", SCENE | {"scale_out_gbit_per_chip": 100 + number}),
    ]
    requests = itertools.islice(itertools.cycle(mix), number, None)
    with httpx.Client(base_url=url, timeout=60) as client:
        return [
            timed_post(client, *each) for each in itertools.takewhile(lambda _: time.time() < until, requests)
        ]


def peak_mb(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def measure(server, url, load_s):
    with chromium() as browser:
        print(f"First useful paint, on a server just started: {first_paint_ms(browser, url):.0f} ms")
        later = [first_paint_ms(browser, f"{url}#batch={batch}") for batch in (256, 768, 1024, 1536, 2048)]
        print(f"First useful paint, later, each with a new search: {spread(later)}")
        print("Drag in Why:", spread(drag_ms(browser, f"{url}#view=why", "batch", WHY_NUMBER, WHY_SWEEP)))
        for title, batch, how in (
            ("after Pin all", 512, {"pin_all": True}),
            ("a whole search at each value", 512, {}),
            ("past four values to the fifth", 1024, {"rest_every": 5}),
        ):
            address = f"{url}#{NETWORK}=100&batch={batch}"
            times = drag_ms(browser, address, NETWORK, PLAN_NUMBERS, PLAN_SWEEP, **how)
            print(f"Drag in Plan, {title}: {spread(times)}")
    print(f"Server's peak memory: {peak_mb(server):.0f} MB")
    search_ms, others = during_a_long_search_ms(url)
    print(f"Why, during a search of {search_ms / 1e3:.1f} s for DeepSeek-V3: {spread(others)}")
    until = time.time() + load_s
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = pool.map(lambda number: one_client(url, number, until), range(CLIENTS))
        times, good = zip(*itertools.chain.from_iterable(clients), strict=True)
    print(f"{CLIENTS} clients for {load_s:g} s: {good.count(False)} errors; {spread(times)}")
    print(f"Server's peak memory after both: {peak_mb(server):.0f} MB")
    return all(good)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with hosting() as site, chromium() as browser:
        measure_site(browser, site)
    with serving() as (server, url):
        sys.exit(0 if measure(server, url, float(sys.argv[1]) if sys.argv[1:] else 60) else 1)
