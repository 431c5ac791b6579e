"""PSNR, SSIM, LMSE and NCC as reflection removal papers compute them, on unrounded images."""

from collections.abc import Callable, Iterable
from typing import Any

import cv2
import numpy as np

from ..registry import METRICS
from ..utils.errors import AdanecError

# One error-free channel would make every mean infinite. Rounding to 8 bits alone gives 58.9 dB.
MAX_PSNR = 60.0
SSIM_WINDOW = 7
LMSE_STRIDE = 10
# Values per strip of rows: a strip fits the CPU cache, and memory use does not grow with the image.
STRIP_VALUE_COUNT = 1 << 16


def to_float32(image: np.ndarray) -> np.ndarray:
    """Converts an (H, W) or (H, W, C) image to contiguous (H, W, C) float32, without scaling."""
    return np.ascontiguousarray(np.atleast_3d(image), np.float32)


def sum_channels(image: np.ndarray) -> np.ndarray:
    """Returns the (C,) per-channel sums of an (H, W, C) image, in float64."""
    return np.array(cv2.sumElems(image)[: np.atleast_3d(image).shape[2]])


def split_rows(image: np.ndarray, overlap: int = 0, multiple: int = 1) -> list[slice]:
    """Returns row slices of strips that overlap by `overlap` rows and start at multiples of `multiple`."""
    step = max(STRIP_VALUE_COUNT // image[0].size // multiple, 1 + 4 * overlap) * multiple
    return [slice(top, top + step + overlap) for top in range(0, len(image) - overlap, step)]


def require_side(image: np.ndarray, min_side: int, metric_name: str) -> None:
    """Raises `AdanecError` if the height or width of `image` is less than `min_side`."""
    height, width = image.shape[:2]
    if min(height, width) < min_side:
        raise AdanecError(
            f"{metric_name} needs an image of at least {min_side}×{min_side} pixels, not {width}×{height}."
        )


@METRICS.register
def calculate_reflection_psnr(img: np.ndarray, img2: np.ndarray, **_: Any) -> float:
    """Calculate PSNR per channel, cap it at 60 dB, and average the channels.

    Args:
        img: (H, W, C) output in [0, 255].
        img2: Ground truth of the same shape and range.
    """
    errors = (cv2.subtract(to_float32(img[rows]), to_float32(img2[rows])) for rows in split_rows(img))
    mse = np.sum([sum_channels(error * error) for error in errors], 0) / (img.shape[0] * img.shape[1])
    return float(np.mean(-10 * np.log10(np.maximum(mse / 255**2, 10 ** (-MAX_PSNR / 10)))))


@METRICS.register
def calculate_reflection_ssim(img: np.ndarray, img2: np.ndarray, **_: Any) -> float:
    """Calculate SSIM with scikit-image's defaults: a uniform 7×7 window and sample covariances.

    Args:
        img: (H, W, C) output in [0, 255].
        img2: Ground truth of the same shape and range.
    """
    require_side(img, SSIM_WINDOW, "SSIM")
    radius = SSIM_WINDOW // 2
    area = SSIM_WINDOW**2
    # In terms of s = x + y and d = x − y, each factor of SSIM is (s² − d² + 2c) / (s² + d² + 2c).
    twice_c1 = 2 * (0.01 * 255) ** 2
    twice_c2 = 2 * (0.03 * 255) ** 2 * (area - 1) / area

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return cv2.blur(values, (SSIM_WINDOW, SSIM_WINDOW))[radius:-radius]

    total = 0.0
    for rows in split_rows(img, 2 * radius):
        x = to_float32(img[rows])
        y = to_float32(img2[rows])
        # Centering s keeps the variances accurate in float32.
        s = x + y - 255
        d = x - y
        s_mean = compute_local_mean(s)
        d_mean_squared = compute_local_mean(d) ** 2
        s_variance_term = compute_local_mean(s * s) - s_mean * s_mean + twice_c2
        d_variance = compute_local_mean(d * d) - d_mean_squared
        s_mean_term = (s_mean + 255) ** 2 + twice_c1
        ssim_map = (s_mean_term - d_mean_squared) * (s_variance_term - d_variance)
        ssim_map /= (s_mean_term + d_mean_squared) * (s_variance_term + d_variance)
        total += sum_channels(ssim_map[:, radius:-radius]).mean()
    return float(total / ((img.shape[0] - 2 * radius) * (img.shape[1] - 2 * radius)))


@METRICS.register
def calculate_reflection_lmse(img: np.ndarray, img2: np.ndarray, **_: Any) -> float:
    """Calculate local MSE: the error after optimal scaling of `img` per 20×20 window, over `img2`'s energy.

    Args:
        img: (H, W, C) output in [0, 255].
        img2: Ground truth of the same shape and range.
    """
    require_side(img, 2 * LMSE_STRIDE, "LMSE")
    height, width = (side // LMSE_STRIDE * LMSE_STRIDE for side in img.shape[:2])
    img = img[:height, :width]
    img2 = img2[:height, :width]
    strip_sums = []
    for rows in split_rows(img, multiple=LMSE_STRIDE):
        output = to_float32(img[rows])
        # Summing the small error instead of the ground truth keeps float32 accurate.
        error = to_float32(img2[rows]) - output
        products = (output * output, output * error, error * error)
        strip_sums.append([product.reshape(-1, LMSE_STRIDE, product[0].size).sum(1) for product in products])
    sums = np.concatenate(strip_sums, 1).reshape(
        3, height // LMSE_STRIDE, width // LMSE_STRIDE, LMSE_STRIDE, -1
    )
    cell_sums = np.einsum("khwxc->khwc", sums).astype(np.float64)
    # A window is 2×2 cells of 10×10 pixels.
    cell_pair_sums = cell_sums[:, 1:] + cell_sums[:, :-1]
    output_energy, cross_term, error_energy = cell_pair_sums[:, :, 1:] + cell_pair_sums[:, :, :-1]
    gt_energy = output_energy + 2 * cross_term + error_energy
    residual = np.where(
        output_energy > 1e-5, error_energy - cross_term**2 / np.maximum(output_energy, 1e-5), gt_energy
    )
    return float(max(residual.sum(), 0) / gt_energy.sum()) if gt_energy.sum() > 0 else 0.0


@METRICS.register
def calculate_reflection_ncc(img: np.ndarray, img2: np.ndarray, **_: Any) -> float:
    """Calculate Pearson's correlation over all values. With a constant image: 1 if both are equal, else 0.

    Args:
        img: (H, W, C) output in [0, 255].
        img2: Ground truth of the same shape and range.
    """
    # Moments about an image's first value are exactly zero if the image is constant.
    x_origin = float(img.flat[0])
    y_origin = float(img2.flat[0])
    sums = np.zeros(5)
    for rows in split_rows(img):
        x = to_float32(img[rows]).ravel() - x_origin
        y = to_float32(img2[rows]).ravel() - y_origin
        sums += [cv2.sumElems(values)[0] for values in (x, y, x * x, y * y, x * y)]
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = sums / img.size
    variance_product = (mean_xx - mean_x * mean_x) * (mean_yy - mean_y * mean_y)
    if variance_product > 0:
        return float(np.clip((mean_xy - mean_x * mean_y) / np.sqrt(variance_product), -1, 1))
    return float(np.array_equal(img, img2))


REFLECTION_METRICS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "psnr": calculate_reflection_psnr,
    "ssim": calculate_reflection_ssim,
    "lmse": calculate_reflection_lmse,
    "ncc": calculate_reflection_ncc,
}


def compute_metrics(
    output: np.ndarray, gt: np.ndarray, names: Iterable[str] = REFLECTION_METRICS
) -> dict[str, float]:
    """Computes the metrics `names` for (H, W, C) `output` and `gt` in [0, 1]. `output` is clipped first."""
    output = output.clip(0, 1)
    output *= 255
    gt = gt * 255
    return {name: REFLECTION_METRICS[name](output, gt) for name in names}
