"""meshplan serve"""

import os
import signal
import socket
import sys
from types import FrameType
from typing import Annotated

import typer

from meshplan.errors import InputError

HOST = "127.0.0.1"


def command(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8765,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser, when run in a terminal.")] = True,
) -> None:
    """Open the explorer: plans, rooflines and budgets in your browser."""
    import webbrowser

    import uvicorn

    from meshplan.web.app import create_app

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            """On Ctrl-C, uvicorn would wait for every search to end. The server has nothing to save."""
            if sig == signal.SIGINT:
                os._exit(130)
            super().handle_exit(sig, frame)

    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
    with listener:
        # Without this, each small reply waits some 40 ms for the browser's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = Server(uvicorn.Config(create_app(), log_level="warning", ws="none"))
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        print(f"The explorer is at {url} (Ctrl-C stops it)", flush=True)
        if browser and sys.stdout.isatty():
            webbrowser.open(url)
        server.run([listener])
