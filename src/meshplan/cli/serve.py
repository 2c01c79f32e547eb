"""meshplan serve"""

import socket
import sys
from typing import Annotated

import typer

from meshplan.errors import InputError

HOST = "127.0.0.1"


def command(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = 8765,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser, when run in a terminal.")] = True,
) -> None:
    """Open the explorer: plans, rooflines and budgets that follow as you drag."""
    import webbrowser

    import uvicorn

    from meshplan.web.app import create_app

    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise InputError(f"Cannot listen on port {port}: {cause}. Choose another with --port.") from None
    with listener:
        # Without this, each small reply waits some 40 ms for the browser's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(create_app(), log_level="warning", ws="none")
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        print(f"The explorer is at {url} (Ctrl-C stops it)", flush=True)
        if browser and sys.stdout.isatty():
            webbrowser.open(url)
        uvicorn.Server(config).run([listener])
