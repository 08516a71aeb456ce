"""Open a page in Chromium, and read its content."""

import re
from contextlib import contextmanager

PHONE_WIDTH_PIXELS = 390


@contextmanager
def open_page(browser, path, width=1280):
    """Yield the page. On exit, assert that it logged no error, made no request and displays no raw missing value."""
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    errors = []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.message))
    page.on("request", lambda request: request.url != path.as_uri() and errors.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert not re.search(r"\b(nan|inf|undefined|null|None)\b", read_page_text(page))
    page.close()
    assert not errors


def expand_details(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")


def read_page_text(page):
    expand_details(page)
    return " ".join(page.inner_text("main").split())


def read_table(page, section_selector, header):
    """Return the cell texts, by row, of the first table in the section that has `header` in its heading row."""
    table = page.locator(f"{section_selector} table").filter(has=page.locator("thead", has_text=header)).first
    return [
        [" ".join(text.replace("−", "-").split()) for text in row.locator("td:not(.text)").all_text_contents()]
        for row in table.locator("tbody tr").all()
    ]
