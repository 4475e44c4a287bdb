"""Rendering of self-contained HTML pages, with all user data escaped."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image

from zoo import __version__
from zoo.utils.formatting import format_number


def render_template(name: str, **variables: Any) -> str:
    """Return the HTML of the template `name` in templates/."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_number, "data_url": _to_data_url, "thumbnail": _encode_thumbnail}
    page = environment.get_template(name).render(version=__version__, **variables)
    return page.encode(errors="backslashreplace").decode()  # a file name may contain lone surrogates


def _to_data_url(image: bytes, mime_subtype: str) -> str:
    return f"data:image/{mime_subtype};base64,{b64encode(image).decode()}"


def _encode_thumbnail(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((224, 224))
    file = BytesIO()
    image.save(file, "png")
    return file.getvalue()
