"""Losses, with one value per sample. Every `*_loss.py` file is imported, which registers its losses."""

from ..registry import import_submodules

import_submodules(__name__, "_loss")
