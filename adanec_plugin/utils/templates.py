"""HTML rendering with Jinja."""

from pathlib import Path
from typing import Any


def render_template(template_path: str, **values: Any) -> str:
    """Renders the template at `template_path`, relative to the package, with all `values` HTML-escaped."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    loader = FileSystemLoader(Path(__file__).parents[1])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template_path).render(values)
