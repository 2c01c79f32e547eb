from functools import cache

import pytest
from browsing import hosting, launch_chromium, serving
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from meshplan.web.app import create_app

expect.set_options(timeout=90_000)
DESK = {"width": 1280, "height": 720}


@pytest.fixture(scope="session")
def client():
    """The app in this process."""
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture(scope="session")
def server():
    """The address of a real `meshplan serve`."""
    with serving() as (_, url):
        yield url


@pytest.fixture(scope="session")
def site():
    """The address of the static site."""
    with hosting() as url:
        yield url


@pytest.fixture(scope="session")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="session")
def browser(playwright):
    with launch_chromium(playwright) as browser:
        yield browser


class Explorer:
    """The page, as a user works it. `faults` collects console errors and requests to any other host."""

    def __init__(self, browser, url, is_static=False):
        self.context = browser.new_context(viewport=DESK, permissions=["clipboard-read", "clipboard-write"])
        self.page, self.url, self.is_static, self.faults = self.context.new_page(), url, is_static, []
        own = (url, "data:", "blob:")
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        self.page.on(
            "request", lambda request: request.url.startswith(own) or self.faults.append(request.url)
        )

    def open(self, fragment=""):
        self.page.goto(f"{self.url}#{fragment}")
        self.page.evaluate("scrollTo(0, 0)")
        self.settle()
        return self.page

    def settle(self):
        """Wait until every answer has been shown. What has come into sight is noticed a frame later."""
        for _ in range(2):
            self.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
            expect(self.page.locator("main")).to_have_attribute("aria-busy", "false")

    def state(self):
        return self.page.evaluate("import('./static/shell/store.js').then(store => store.current())")

    def region(self, name):
        return self.page.get_by_role("region", name=name, exact=True)

    def drop(self, name, text):
        files = self.page.evaluate_handle(
            "([n, t]) => { const d = new DataTransfer(); d.items.add(new File([t], n)); return d }",
            [name, text],
        )
        self.page.dispatch_event("#bar", "drop", {"dataTransfer": files})
        self.settle()

    def field(self, key):
        return self.page.locator(f'[data-field="{key}"]:visible').first

    def type(self, key, text):
        self.field(key).fill(text)
        self.field(key).press("Enter")
        self.field(key).blur()
        self.settle()

    def drag(self, key, pixels):
        self.field(key).hover()
        box = self.field(key).bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(box["x"] + box["width"] / 2 + pixels, box["y"], steps=4)
        self.page.mouse.up()
        self.settle()


@pytest.fixture(scope="session")
def pages(browser):
    """A page for each address, which its tests share: starting one takes seconds, above all on the site."""
    return cache(lambda url, is_static: Explorer(browser, url, is_static))


def _without_faults(explorer):
    explorer.faults.clear()
    yield explorer
    explorer.context.set_offline(False)
    explorer.page.set_viewport_size(DESK)
    assert explorer.faults == []


@pytest.fixture
def on_server(pages, server):
    yield from _without_faults(pages(server, False))


@pytest.fixture
def on_site(pages, site):
    yield from _without_faults(pages(site, True))


@pytest.fixture(params=["server", "site"])
def explorer(request, browser):
    """Each way of running in turn. A test of nothing but the page's own behaviour takes one of them."""
    return request.getfixturevalue(f"on_{request.param}")
