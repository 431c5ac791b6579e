"""Backbones, routers and discriminators. Every `*_arch.py` file is imported, which registers its networks."""

from ..registry import import_submodules

import_submodules(__name__, "_arch")
