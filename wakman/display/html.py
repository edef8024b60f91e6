"""Pages of one file each, which need no network and run no script."""

import base64
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("wakman", ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()


def render_html(template: str, **values: Any) -> str:
    """Render a template, which is named by its path within the package."""
    return _TEMPLATES.get_template(template).render(values)
