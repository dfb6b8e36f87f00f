"""Telling text from images and other binary files."""

import re
from functools import cache
from pathlib import Path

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
_DATA_FORMATS = {
    # MATLAB and others put a block of their own first.
    rb"(?:|.{512}|.{1024}|.{2048}|.{4096})\x89HDF\r\n\x1a\n": "HDF5",
    rb"CDF[\x01\x02\x05]": "NetCDF",
    rb"\x93NUMPY": "NumPy",
    rb"%PDF-": "PDF",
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


def data_format(start: bytes, suffix: str) -> str | None:
    """Name the format of a file that `workspace.data` can describe, or return None."""
    if start.startswith(b"PK") and suffix.lower() == ".npz":
        return "NumPy archive"
    return _match_magic(_DATA_FORMATS, start)


def _match_magic(table: dict[bytes, str], start: bytes) -> str | None:
    found = _any_of(*table).match(start)
    return list(table.values())[found.lastindex - 1] if found and found.lastindex else None


@cache
def _any_of(*patterns: bytes) -> re.Pattern[bytes]:
    return re.compile(b"(%s)" % b")|(".join(patterns), re.DOTALL)


def store_image(blobs: Path, data: bytes, media_type: str) -> Image:
    return Image(media_type, store_blob(blobs, data, "." + media_type.partition("/")[2]).name)
