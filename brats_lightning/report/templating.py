"""Render the pages, which escape all values and load nothing from the network."""

import base64
import hashlib
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from brats_lightning import __version__


def render_template(name: str, **values: Any) -> bytes:
    loader = PackageLoader(__package__, "templates")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"data_uri": _create_data_uri, "csp_hash": _compute_csp_hash}
    directory = resources.files(__package__) / "templates"
    style, script = ((directory / file).read_text(encoding="utf-8") for file in ("style.css", "tables.js"))
    page = environment.get_template(name).render(version=__version__, style=style, script=script, **values)
    return page.encode(errors="replace")  # A file name need not be valid Unicode.


def has_title(path: Path, title: str) -> bool:
    """Whether `path` is a page of ours whose title starts with `title`."""
    try:
        with path.open("rb") as stream:
            return f"<title>{title}".encode() in stream.read(2048)
    except OSError:
        return False


def _create_data_uri(content: bytes, image_type: str) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def _compute_csp_hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"
