"""JPEG re-encoding with the original block grid and quantization tables, which preserves unchanged blocks."""

import io

import cv2
import numpy as np
from PIL import Image, JpegImagePlugin

# Pillow's subsampling code -> the axes along which chroma is downsampled by 2.
SUBSAMPLED_AXES = {1: [1], 2: [0, 1]}


def invert_chroma_upsampling(chroma: np.ndarray, axis: int) -> np.ndarray:
    """Recover the stored values of (H, W, 2) `chroma` along `axis`, each repeated twice.

    The decoder's 2× upsampling weights the nearest stored line by 3/4 and the next nearest by 1/4.
    """
    length = chroma.shape[axis]
    lines = [
        chroma.take((np.arange(0, length, 2) + shift).clip(0, length - 1), axis).astype(np.int16)
        for shift in (-1, 0, 1, 2)
    ]
    stored_chroma = np.rint((3 * (lines[1] + lines[2]) - lines[0] - lines[3]) / 4).clip(0, 255)
    return stored_chroma.astype(np.uint8).take(np.arange(length) // 2, axis)


def reencode_jpeg(
    image: JpegImagePlugin.JpegImageFile, old_samples: np.ndarray, new_samples: np.ndarray
) -> bytes:
    """Encodes `new_samples` with the quantization tables and the subsampling of `image`.

    Args:
        image: The original file, not yet decoded.
        old_samples: (H, W, 1 or 3) uint8 samples that `image` decodes to, in the stored orientation.
        new_samples: The edited samples, of the same shape.
    """
    mode = "L" if old_samples.shape[2] == 1 else "YCbCr"
    subsampling = max(JpegImagePlugin.get_sampling(image), 0)
    image.draft(mode, None)
    planes = np.atleast_3d(np.array(image.convert(mode)))
    for axis in SUBSAMPLED_AXES.get(subsampling, []):
        planes[..., 1:] = invert_chroma_upsampling(planes[..., 1:], axis)

    changed_mask = (old_samples != new_samples).any(2)
    if mode == "YCbCr":
        new_samples = cv2.cvtColor(new_samples, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    planes[changed_mask] = new_samples[changed_mask]

    output_image = Image.frombytes(mode, image.size, planes.tobytes())
    buffer = io.BytesIO()
    output_image.save(buffer, "JPEG", qtables=image.quantization, subsampling=subsampling)
    return buffer.getvalue()
