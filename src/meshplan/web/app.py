"""The server: the page, its internal routes, and /api/v1."""

import asyncio
import mimetypes
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from meshplan.charts.page import STYLE, plotly_script
from meshplan.web import api, budget, inputs, plan, why
from meshplan.web.guard import Guard
from meshplan.web.problems import EXPLAINED, explain
from meshplan.web.turns import SEARCHES_AT_ONCE

STATIC = Path(__file__).with_name("static")


def create_app() -> FastAPI:
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which no browser runs
    # The stock documentation pages load their code from the network, so only the description is served.
    app = FastAPI(
        title="meshplan", version="1", openapi_url="/api/v1/openapi.json", docs_url=None, redoc_url=None
    )
    app.state.search_turns = asyncio.Semaphore(SEARCHES_AT_ONCE)
    app.add_middleware(Guard)
    for kind in EXPLAINED:
        app.add_exception_handler(kind, explain)
    app.include_router(api.router, prefix="/api/v1")
    for view in (inputs, plan, why, budget):
        app.include_router(view.router, prefix="/page", include_in_schema=False)
    for url, path in {"/": STATIC / "index.html", "/style.css": STYLE, "/plotly.js": plotly_script()}.items():
        _serve_file(app, url, path)
    app.mount("/static", StaticFiles(directory=STATIC))
    return app


def _serve_file(app: FastAPI, url: str, path: Path) -> None:
    app.add_api_route(url, lambda: FileResponse(path), include_in_schema=False)
