"""Take the pictures again: python docs/images/screenshot.py"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from browsing import chromium, serving

from meshplan.charts.accuracy import accuracy_report
from meshplan.evidence.left_out import left_out

with serving() as (_, url), chromium() as browser:
    page = browser.new_page(viewport={"width": 1360, "height": 790}, device_scale_factor=1.5)
    page.goto(url)
    page.wait_for_selector(".at-breakdown .js-plotly-plot")
    page.wait_for_selector("main[aria-busy=false]")
    page.screenshot(path=Path(__file__).with_name("explorer.png"))

    plot = browser.new_page(viewport={"width": 820, "height": 900}, device_scale_factor=1.5)
    plot.set_content(accuracy_report(left_out().scores))
    plot.wait_for_selector(".scatterlayer .point")
    plot.locator(".js-plotly-plot").screenshot(path=Path(__file__).with_name("accuracy.png"))
