"""A real server, a static host and real browsers, for the tests, the benchmark and the screenshot."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from playwright.sync_api import sync_playwright

BUILD_SITE = Path(__file__).parents[1] / "scripts" / "build_site.py"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-gpu"]


@contextmanager
def serving(port=0):
    """The process of `meshplan serve`, and its address."""
    command = [sys.executable, "-m", "meshplan", "serve", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()


class _StaticHost(SimpleHTTPRequestHandler):
    """A plain host: no headers of its own, and it has never heard of WebAssembly."""

    extensions_map = {".js": "text/javascript", ".wasm": "application/octet-stream"}  # noqa: RUF012

    def log_message(self, *arguments):
        pass


@contextmanager
def hosting():
    """The address of the static site, under a path of its own. It is built afresh, unless $SITE names one."""
    with tempfile.TemporaryDirectory() as root:
        site = Path(root, "some", "path")
        site.parent.mkdir()
        if built := os.environ.get("SITE"):
            site.symlink_to(Path(built).resolve())
        else:
            subprocess.run([sys.executable, BUILD_SITE, site], check=True, stdout=subprocess.DEVNULL)
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(_StaticHost, directory=root)) as host:
            Thread(target=host.serve_forever, daemon=True).start()
            try:
                yield f"http://127.0.0.1:{host.server_port}/some/path/"
            finally:
                host.shutdown()


def launch_chromium(playwright):
    path = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "Put chromium on PATH, or set CHROMIUM to it."
    return playwright.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)
