"""Reading of image files from cameras, phones and editors. The format is detected from the contents."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..utils.errors import AdanecError, format_names, is_out_of_memory
from .formats import FORMATS, ImageFile
from .picture import Picture

HEADER_BYTES = 64
# These libraries raise on a damaged file as well as logging it. Their other logs concern unparsed records.
for library in ("tifffile", "imagecodecs", "PIL"):
    logging.getLogger(library).addHandler(logging.NullHandler())


def detect_format(header: bytes) -> type[ImageFile] | None:
    """Returns the format whose signature matches `header`, the first `HEADER_BYTES` of a file."""
    for format_class in FORMATS:
        if re.match(format_class.signature, header, re.DOTALL):
            return format_class
    return None


@contextmanager
def wrap_decoder_errors(name: object, verb: str = "read") -> Iterator[None]:
    """Re-raise errors as `AdanecError("<name> cannot be <verb>: <reason>.")`, except out-of-memory ones.

    Decoders raise exceptions of any type on a damaged file.
    """
    try:
        yield
    except AdanecError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = str(getattr(error, "strerror", None) or error or type(error).__name__).strip().rstrip(".")
        raise AdanecError(f"{name} cannot be {verb}: {reason}.") from error


def get_default_name(source: Path | bytes) -> object:
    """Returns the name of `source` for error messages."""
    return source if isinstance(source, Path) else "The image"


def open_image(source: Path | bytes, name: object = None) -> ImageFile:
    """Parses the header of `source`, a path or a file's contents. `name` identifies it in error messages."""
    name = name or get_default_name(source)
    with wrap_decoder_errors(name):
        if isinstance(source, Path):
            with source.open("rb") as file:
                data = file.read(HEADER_BYTES)
                if detect_format(data):
                    data += file.read()
        else:
            data = source
        if data.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        format_class = detect_format(data[:HEADER_BYTES])
        if format_class is None:
            supported = format_names(candidate.__name__.upper() for candidate in FORMATS)
            raise AdanecError(f"{name} is damaged, or is not {supported}.")
        return format_class(data)


def read_image_size(source: Path | bytes, name: object) -> tuple[int, int]:
    """Returns the upright (height, width) of an image without decoding it."""
    return open_image(source, name).size


def read_picture(source: Path | bytes, name: object = None, short_side: int | None = None) -> Picture:
    """Decodes the primary image of a file.

    Args:
        source: A path, or a file's contents.
        name: Identifies the file in error messages.
        short_side: Lets a JPEG be decoded at a reduced scale, with a short side of at least this.
    """
    name = name or get_default_name(source)
    image_file = open_image(source, name)
    with wrap_decoder_errors(name):
        return image_file.decode_picture(short_side)
