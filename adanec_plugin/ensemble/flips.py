"""The self-ensemble: the mean of a model's outputs over flips of its input."""

from collections.abc import Callable

from torch import Tensor

from .prediction import Prediction, fuse_predictions

# The axes of each flip of an N×C×H×W tensor, other than the identity.
FLIP_AXES: tuple[tuple[int, ...], ...] = ((3,), (2,), (2, 3))


def average_flips(
    lq: Tensor, prediction: Prediction, predict_flipped: Callable[[tuple[int, ...]], Prediction]
) -> Prediction:
    """Averages the `prediction` for `lq` with those for its flips, each clamped and flipped back.

    `predict_flipped(axes)` returns the prediction for `lq.flip(axes)`.
    """

    def restore_layers(flipped: Prediction, axes: tuple[int, ...]) -> Prediction:
        return flipped.map_layers(lambda layer: layer.flip(axes).float().clamp(0, 1))

    predictions = [restore_layers(prediction, ())]
    predictions += [restore_layers(predict_flipped(axes), axes) for axes in FLIP_AXES]
    return fuse_predictions(lq, predictions, lq.new_full((len(lq), len(predictions)), 1 / len(predictions)))
