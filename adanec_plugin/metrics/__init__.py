"""Image quality metrics. Importing this package adds them to BasicSR's METRIC_REGISTRY."""

from . import learned, reflection
from .reflection import compute_metrics

__all__ = ["compute_metrics", "learned", "reflection"]
