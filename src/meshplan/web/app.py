"""The server: the page, its internal routes, and /api/v1."""

import asyncio
import mimetypes
from functools import partial
from pathlib import Path

from fastapi import FastAPI, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles

from meshplan.charts.page import STYLE, plotly_script
from meshplan.web import api
from meshplan.web.guard import Guard
from meshplan.web.replies import EXPLAINED, explain
from meshplan.web.routes import ROUTES, respond
from meshplan.web.turns import SEARCHES_AT_ONCE, in_turn

STATIC = Path(__file__).with_name("static")
# What the page loads besides /static, by its name there.
PAGE_FILES = {"index.html": STATIC / "index.html", "style.css": STYLE, "plotly.js": plotly_script()}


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
    app.add_api_route("/page/{name:path}", _answer_page, methods=["POST"], include_in_schema=False)
    for name, path in PAGE_FILES.items():
        _serve_file(app, f"/{name.removesuffix('index.html')}", path)
    app.mount("/static", StaticFiles(directory=STATIC))
    return app


async def _answer_page(name: str, request: Request) -> Response:
    """A refusal too has status 200: a browser logs a 4xx as an error, which a half-typed number is not."""
    if name not in ROUTES:
        raise HTTPException(404, "Not Found")
    work = partial(respond, name, await request.body())
    answer = await (in_turn(request, work) if ROUTES[name].searches else run_in_threadpool(work))
    return Response(answer, media_type="application/json")


def _serve_file(app: FastAPI, url: str, path: Path) -> None:
    app.add_api_route(url, lambda: FileResponse(path), include_in_schema=False)
