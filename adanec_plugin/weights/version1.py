"""Model files of format 1, read as format 2. They had one architecture and scale, and VGG-19 or no prior."""

from typing import Any

from ..checkpoints.state_dicts import StateDict
from ..priors.vgg_prior import FrozenVGG19

OLD_PREFIX = "vgg."
ZERO_RUN_LENGTH = 8


def upgrade_key(key: str) -> str:
    """Returns a tensor's key in format 2."""
    return f"priors.0.{key.removeprefix(OLD_PREFIX)}" if key.startswith(OLD_PREFIX) else key


def upgrade_header(header: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Returns the format 2 equivalent of `header`, for a file with the tensors `keys`."""
    shared = {"network": header["network"], "short_side": header.get("short_side")}
    members = zip(header["domains"], header["origins"], strict=True)
    experts = [{"name": name, "origin": origin, **shared} for name, origin in members]
    has_vgg = any(key.startswith(OLD_PREFIX) for key in keys)
    prior_indices = [0] if has_vgg else []
    return {
        "experts": experts,
        "router": header.get("router"),
        "provenance": header.get("provenance", {}),
        "priors": [{"network": {"type": FrozenVGG19.__name__}}] if has_vgg else [],
        "reads": [*(prior_indices for _ in experts), []],
    }


def has_zeroed_tail(tensors: StateDict) -> bool:
    """Detects an incomplete copy. Format 1 has no checksum, but no trained tensor of ours ends in zeros."""
    for key in sorted(tensors, reverse=True):
        if (values := tensors[key].flatten()).any():
            return (
                ".network." not in key and values.is_floating_point() and not values[-ZERO_RUN_LENGTH:].any()
            )
    return False
