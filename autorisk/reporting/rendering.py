"""Render the Jinja templates, with autoescaping, to self-contained HTML files."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from autorisk.reporting.formatting import (
    format_amount,
    format_differences,
    format_inline_code,
    format_integer,
    format_number,
    format_percent,
)
from autorisk.utils.atomic_io import atomic_write
from autorisk.version import __version__

_FILTERS = {
    "number": format_number,
    "differences": format_differences,
    "percent": format_percent,
    "integer": format_integer,
    "amount": format_amount,
    "inline_code": format_inline_code,
}


def render_page(template_name: str, path: Path, **context: Any) -> None:
    """Render `templates/{template_name}` with the variables in `context`, and write it atomically to `path`."""
    environment = Environment(
        loader=PackageLoader("autorisk.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    html = environment.get_template(template_name).render({"version": __version__} | context)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")
