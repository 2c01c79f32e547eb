"""Only this machine's own page and programs may use the server, and only with requests of a sane size."""

import json
import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshplan.readers.text import MIB
from meshplan.web.replies import refusal

MAX_BODY = 8 * MIB
MAX_DEPTH = 32

_LOCAL_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
# The page loads nothing from another host. Plotly writes inline styles.
PAGE_POLICY = (
    "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; connect-src 'self' blob:; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'"
)
_HEADERS = {
    "Content-Security-Policy": f"{PAGE_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if reason := _why_forbidden(Headers(scope=scope)):
            return await refusal(403, reason)(scope, receive, send_with_headers)
        body = await _body(receive)
        if len(body) > MAX_BODY:
            too_large = f"The request is over the limit of {MAX_BODY // MIB} MiB. Send less."
            return await refusal(413, too_large)(scope, receive, send_with_headers)
        if _too_deep(body):
            too_deep = f"The request is nested more than {MAX_DEPTH} deep. Flatten it."
            return await refusal(400, too_deep)(scope, receive, send_with_headers)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self.app(scope, replay, send_with_headers)


def _why_forbidden(headers: Headers) -> str | None:
    """Another site can point its own name at 127.0.0.1, or post here from its page."""
    host = headers.get("host", "")
    if not _LOCAL_HOST.fullmatch(host):
        return "This server answers only to 127.0.0.1 and localhost. Use one of those names."
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return "This server answers only its own page. Open the address that `meshplan serve` printed."
    return None


async def _body(receive: Receive) -> bytes:
    """The body, or enough of it to tell that it is too large."""
    body = bytearray()
    while len(body) <= MAX_BODY:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    return bytes(body)


def _too_deep(body: bytes) -> bool:
    try:
        level = [json.loads(body)]
    except RecursionError:
        return True
    except ValueError:  # the route says that it is not JSON
        return False
    for _ in range(MAX_DEPTH):
        groups = (each.values() if isinstance(each, dict) else each for each in level if _nests(each))
        level = [inner for group in groups for inner in group if _nests(inner)]
    return bool(level)


def _nests(value: object) -> bool:
    return isinstance(value, dict | list)
