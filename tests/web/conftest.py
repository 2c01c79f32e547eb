import pytest
from browsing import chromium, serving
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from meshplan.web.app import create_app

expect.set_options(timeout=30_000)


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
def browser():
    with chromium() as browser:
        yield browser


class Explorer:
    """The page, as a user works it."""

    def __init__(self, page, server):
        self.page, self.server = page, server

    def open(self, fragment=""):
        self.page.goto(f"{self.server}#{fragment}")
        self.settle()
        return self.page

    def settle(self):
        """Wait until every answer has been shown."""
        expect(self.page.locator("main")).to_have_attribute("aria-busy", "false")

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


@pytest.fixture
def explorer(browser, server):
    """Fails the test on a console error, or a request to anywhere but the server."""
    context = browser.new_context(
        viewport={"width": 1440, "height": 900}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    own = (server, "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield Explorer(page, server)
    context.close()
    assert faults == []
