"""One look for every figure. A figure is a plain dict that Plotly takes, so drawing needs no import."""

import html
from typing import Any

Figure = dict[str, Any]

# Mid tones, which stand out from a white page and from a near-black one alike.
BLUE = "#3d7be0"
ORANGE = "#e07b26"
GREEN = "#23a06c"
PURPLE = "#9468d9"
TEAL = "#1fa3b8"
PINK = "#d95f9c"
GOLD = "#c49a14"
RED = "#dc4c4c"
GREY = "#8a919e"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, TEAL, PINK, GOLD, RED, GREY)

INK = "#737b89"
GRID = "rgba(128,136,150,0.18)"
CLEAR = "rgba(0,0,0,0)"
FONT = 'Inter, system-ui, -apple-system, "Segoe UI", sans-serif'


def faded(colour: str, opacity: float) -> str:
    """A palette colour that lets the page show through, for bands and backgrounds."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity})"


def label(text: str) -> str:
    """Users' text in a figure, where Plotly would otherwise read tags and templates."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def axis(title: str = "", *, log: bool = False, **settings: Any) -> dict[str, Any]:
    return {
        "title": {"text": title, "standoff": 8, "font": {"size": 12}},
        "gridcolor": GRID,
        "linecolor": GRID,
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 4,
        **({"type": "log"} if log else {}),
        **settings,
    }


def figure(
    traces: list[dict[str, Any]],
    *,
    x: dict[str, Any] | None = None,
    y: dict[str, Any] | None = None,
    height: int = 320,
    **layout: Any,
) -> Figure:
    """Traces hold lists, not arrays. A figure has no title: the page that shows it gives one."""
    base = {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "font": {"family": FONT, "size": 12, "color": INK},
        "colorway": list(PALETTE),
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1,
            "yanchor": "bottom",
            "traceorder": "normal",
        },
        "hoverlabel": {"bgcolor": "#20242c", "bordercolor": "#20242c", "font": {"color": "#fff", "size": 12}},
        "hovermode": "closest",
        "xaxis": x or axis(),
        "yaxis": y or axis(),
    }
    return {"data": traces, "layout": base | layout}


def blank() -> Figure:
    """In place of a figure, under a caption that says why there is none."""
    return figure([], x=axis(visible=False), y=axis(visible=False), height=20)
