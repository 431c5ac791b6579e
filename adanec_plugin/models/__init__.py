"""BasicSR models. Importing this package registers the whole plugin."""

import basicsr  # noqa: F401

from .. import archs, losses, metrics  # noqa: F401
from ..data import mixture_dataset  # noqa: F401
from ..registry import import_submodules
from .expert_model import AdanecExpertModel  # noqa: F401
from .router_model import AdanecRouterModel  # noqa: F401

import_submodules(__name__, "_model")
