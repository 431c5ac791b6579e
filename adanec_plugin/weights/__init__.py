"""Model files, published checkpoints, and ensembles assembled from several files."""

# A file names its networks by their registered types.
from .. import archs  # noqa: F401
