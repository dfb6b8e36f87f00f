"""Files that the user sends with a prompt."""

from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import IO

from quire.context.tokens import BYTES_PER_TOKEN
from quire.core.errors import ToolError, UsageError, describe_error
from quire.core.messages import Block, Text
from quire.core.model import ModelInfo
from quire.core.records import Record
from quire.core.text import format_size
from quire.workspace import formats
from quire.workspace.files import display_path, open_regular, resolve


class UnsavedFile(Record, frozen=True):
    """Content that need not be on disk, such as an editor's buffer."""

    name: str
    data: bytes


Attachment = str | Path | UnsavedFile


def attachment_blocks(
    given: Iterable[Attachment], root: Path, start: Path, blobs: Path, model: ModelInfo
) -> list[Block]:
    """Return a block for each file, or raise `UsageError`. Paths are relative to `start`."""

    def block(each: Attachment) -> Block:
        if isinstance(each, UnsavedFile):
            return _block(each.name, BytesIO(each.data), blobs, model)
        with open_regular(path := resolve(start, str(each))) as file:
            return _block(display_path(root, path), file, blobs, model)

    try:
        return list(map(block, given))
    except OSError as error:
        raise UsageError(f"Cannot attach {describe_error(error)}.") from None
    except ToolError:
        raise UsageError("Only regular files can be attached. Name others in the task.") from None


def _block(name: str, file: IO[bytes], blobs: Path, model: ModelInfo) -> Block:
    start = file.read(formats.SNIFF_BYTES)
    media_type = formats.image_type(start)
    most = formats.MAX_IMAGE_BYTES if media_type else model.window * BYTES_PER_TOKEN // 2
    data = start + file.read(most)
    if media_type and not model.vision:
        raise UsageError(
            f"Cannot attach {name}: target `{model.target}` is not set up for images. "
            "If its model can see, set capabilities.vision to true."
        )
    if not media_type and (kind := formats.binary_kind(start)):
        raise UsageError(f"Cannot attach {name}: it is {kind}.")
    if len(data) > most:
        raise UsageError(
            f"Cannot attach {name}: it is over {format_size(most)}, the most for this model. "
            "Name it in the task instead, and the agent reads what it needs."
        )
    if media_type:
        return formats.store_image(blobs, data, media_type)
    text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").removesuffix("\n")
    return Text(f'<file path="{name}">\n{text}\n</file>')
