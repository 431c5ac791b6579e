"""Frozen, pretrained feature networks. Every `*_prior.py` file is imported, which registers its priors."""

from ..registry import import_submodules

import_submodules(__name__, "_prior")
