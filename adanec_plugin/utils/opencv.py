"""Explains the system libraries that OpenCV's wheel needs and does not include."""

from .errors import AdanecError


def import_opencv() -> None:
    """Imports OpenCV, or raises an error that names the packages to install."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        raise AdanecError(
            f"OpenCV cannot load ({error}). Install its system libraries: "
            "`apt install libgl1 libglib2.0-0`, or `dnf install mesa-libGL glib2`."
        ) from None
