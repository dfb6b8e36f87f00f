"""Telling text from images and other binary files, and showing what is not plain text."""

import json
import re
from pathlib import Path
from typing import Any

from quire.core.messages import Image
from quire.core.text import KB, MB
from quire.workspace.files import store_blob

SNIFF_BYTES = 8 * KB
MAX_IMAGE_BYTES = 5 * MB

_IMAGES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}
_BINARIES = {
    rb"\x89HDF\r\n": "HDF5 or NetCDF-4 data; try `h5dump -H` or `ncdump -h`",
    rb"CDF[\x01\x02\x05]": "NetCDF data; try `ncdump -h`",
    rb"\x93NUMPY": "a NumPy array; try `numpy.load`",
    rb"SIMPLE  = {20}T": "FITS data; try `fitsheader`",
    rb"\x7fELF": "an ELF program, library or object; try `nm` or `readelf`",
    rb"%PDF-": "a PDF document; try `pdftotext`",
    rb"PK\x03\x04": "a zip archive; try `unzip -l`",
    rb"\x1f\x8b": "gzip data; try `zcat`",
    rb"\xff\xfe|\xfe\xff": "UTF-16 text; try `iconv -f UTF-16 -t UTF-8`",
}


def image_type(start: bytes) -> str | None:
    """Return the media type of an image that models accept, from the start of its file."""
    return _match_magic(_IMAGES, start)


def binary_kind(start: bytes) -> str | None:
    """Describe a file that is not text, from its first `SNIFF_BYTES`, or return None."""
    if media_type := image_type(start):
        return f"an image ({media_type})"
    if kind := _match_magic(_BINARIES, start):
        return kind
    return f"binary data that starts with {start[:16].hex(' ')}" if b"\0" in start else None


def _match_magic(table: dict[bytes, str], start: bytes) -> str | None:
    return next((name for magic, name in table.items() if re.match(magic, start, re.DOTALL)), None)


def store_image(blobs: Path, data: bytes, media_type: str) -> Image:
    return Image(media_type, store_blob(blobs, data, "." + media_type.partition("/")[2]).name)


def notebook_text(data: bytes) -> str | None:
    """Lay out a Jupyter notebook as cells and outputs. Return None if it is not one."""
    try:
        cells = json.loads(data)["cells"]
        return "\n".join(_format_cell(number, cell) for number, cell in enumerate(cells, start=1))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _format_cell(number: int, cell: dict[str, Any]) -> str:
    parts = [f"# %% cell {number} [{cell['cell_type']}]", "".join(cell["source"])]
    for output in cell.get("outputs", ()):
        parts += ["# output:", _format_output(output)]
    return "".join(part.rstrip("\n") + "\n" for part in parts)


def _format_output(output: dict[str, Any]) -> str:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    text = "".join(output.get("text") or data.get("text/plain", ""))
    return " ".join([text, *(f"[{kind}]" for kind in data if kind != "text/plain")]).strip()
