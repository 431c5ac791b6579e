"""The four metrics by scikit-image and plain loops: what ours are checked and timed against."""

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity


def lmse(output, truth):
    error = energy = 0.0
    for channel in range(3):
        for top in range(0, truth.shape[0] - 19, 10):
            for left in range(0, truth.shape[1] - 19, 10):
                x, y = (image[top : top + 20, left : left + 20, channel] for image in (output, truth))
                power = (x * x).sum()
                error += ((y - ((x * y).sum() / power if power > 1e-5 else 0) * x) ** 2).sum()
                energy += (y * y).sum()
    return error / energy


def plain_metrics(output, truth):
    output, truth = output.astype(np.float64), truth.astype(np.float64)
    channels = [(truth[..., channel], output[..., channel]) for channel in range(3)]
    return {
        "psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=255) for pair in channels]),
        "ssim": np.mean([structural_similarity(*pair, data_range=255) for pair in channels]),
        "lmse": lmse(output, truth),
        "ncc": np.corrcoef(output.ravel(), truth.ravel())[0, 1],
    }
