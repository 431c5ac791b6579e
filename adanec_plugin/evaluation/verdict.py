"""The verdict of a test: whether routing improved PSNR, and whether the weights depend on the input."""

import numpy as np

from .records import ImageResult, Results, bootstrap_gains, list_shared_rows

COLLAPSE_THRESHOLD = 0.95
# A router is effectively constant if every weight's standard deviation across images is below this.
MIN_WEIGHT_DEVIATION = 0.02


def diagnose_router(choices: list[str], min_weights: np.ndarray, deviations: np.ndarray) -> str | None:
    """Returns a warning if the router has collapsed or is constant, otherwise None.

    Args:
        choices: The names of the K routing weights.
        min_weights: For each of the K, the minimum over domains of its mean weight.
        deviations: For each of the K, its standard deviation over all images.
    """
    if len(choices) < 2:
        return None
    if min_weights.max() > COLLAPSE_THRESHOLD:
        name = choices[min_weights.argmax()]
        return f"The router has collapsed: '{name}' weighs over {COLLAPSE_THRESHOLD:.0%} on every domain."
    if deviations.max() < MIN_WEIGHT_DEVIATION:
        return (
            f"The router's weights hardly depend on the image: they vary by {deviations.max():.3f} at most. "
            "Train it longer, or on domains that differ more."
        )
    return None


def describe_routing_gain(image_sets: list[list[ImageResult]]) -> str | None:
    """Compare the PSNR of the row "of" with its baselines. Return None if either is missing."""
    scored_sets = [images for images in image_sets if "psnr" in images[0].scores.get("of", {})]
    if not scored_sets:
        return None
    rows = list_shared_rows(scored_sets)
    baseline_labels = {"avg": "equal weights", "joint": "the joint network"}
    expert_psnr_sums = {
        row: sum(image.scores[row]["psnr"] for images in scored_sets for image in images)
        for row in rows
        if row.startswith("expert_")
    }
    if expert_psnr_sums:
        best_expert = max(expert_psnr_sums, key=expert_psnr_sums.__getitem__)
        baseline_labels[best_expert] = f"the best expert ({best_expert.removeprefix('expert_')})"
    gains = {
        label: bootstrap_gains(scored_sets, ["of"], row)["of"]
        for row, label in baseline_labels.items()
        if row in rows
    }
    if not gains:
        return None
    if all(gain["low"] > 0 for gain in gains.values()):
        conclusion = "Routing helped"
    elif any(gain["high"] < 0 for gain in gains.values()):
        conclusion = "Routing did not help"
    else:
        conclusion = "Routing did not clearly help"
    comparisons = (
        "{mean:+.2f} dB [{low:+.2f}, {high:+.2f}] over ".format(**gain) + label
        for label, gain in gains.items()
    )
    return f"{conclusion}: {'; '.join(comparisons)}."


def build_verdict(results: Results) -> list[str]:
    """Returns the lines of the verdict on `results`: the gain from routing, then any router warning."""
    image_sets = [result.images for result in results.sets.values()]
    lines = []
    if gain_description := describe_routing_gain(image_sets):
        lines.append(gain_description)
    if not results.routed:
        return lines
    if not lines:
        lines.append(
            "Whether routing helped is unknown: that needs truths, PSNR, the row `of` and one to compare."
        )
    set_weights = [np.array([image.weights for image in images]) for images in image_sets]
    all_weights = np.concatenate(set_weights)
    if len(all_weights) > 1:
        min_weights = np.min([weights.mean(0) for weights in set_weights], 0)
        if len(set_weights) == 1:
            # On a single domain, one expert may correctly have all the weight, so collapse is not reported.
            min_weights = np.zeros_like(min_weights)
        if warning := diagnose_router(results.choices, min_weights, all_weights.std(0)):
            lines.append(warning)
    return lines
