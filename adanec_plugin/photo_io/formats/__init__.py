"""One module per file format. Libraries decode and encode the pixels; these modules preserve the rest."""

from .avif import Avif
from .base import ImageFile
from .heic import Heic
from .jpeg import Jpeg
from .png import Png
from .simple import Bmp, Webp
from .tiff import Tiff

FORMATS: tuple[type[ImageFile], ...] = (Jpeg, Png, Tiff, Webp, Bmp, Avif, Heic)
FORMATS_BY_SUFFIX = {suffix: format_class for format_class in FORMATS for suffix in format_class.suffixes}
