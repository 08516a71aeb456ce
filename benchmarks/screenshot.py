"""Regenerate the README's image: `python -m benchmarks.screenshot runs/demo/report.html`."""

import argparse
import io
from pathlib import Path

from PIL import Image

from tests.fixtures.browser import launch_chromium

VIEWPORT_WIDTH = 1180
# Shows only the verdicts, the first target's policy analysis and one 3-D plot.
_EXCERPT_CSS = """
nav, footer, section:not(#target-1, #vectors), #target-1 > :not(.policies), #vectors .card ~ .card { display: none }
h2 { margin-top: 20px; padding-top: 12px } main { padding-bottom: 12px } .embedding-plot svg { height: 360px }
"""


def main() -> None:
    """Save an excerpt of a report as a PNG file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs/report.png"))
    arguments = parser.parse_args()
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 400})
        page.goto(arguments.report.resolve().as_uri())
        page.add_style_tag(content=_EXCERPT_CSS)
        page_height = page.evaluate("document.documentElement.scrollHeight")
        page.set_viewport_size({"width": VIEWPORT_WIDTH, "height": page_height})
        image = Image.open(io.BytesIO(page.screenshot()))
    image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(arguments.out, optimize=True)
    print(f"{arguments.out}: {arguments.out.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    main()
