"""Provides a module that BasicSR imports and that current torchvision has removed."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

REMOVED_MODULE = "torchvision.transforms.functional_tensor"


def rgb_to_grayscale(*args: Any, **kwargs: Any) -> Any:
    """Calls torchvision's function of the same name, which is imported on first use."""
    return import_module("torchvision.transforms.functional").rgb_to_grayscale(*args, **kwargs)


def provide_removed_modules() -> None:
    """Registers a stub of `REMOVED_MODULE` with the one function that BasicSR imports from it."""
    stub = ModuleType(REMOVED_MODULE)
    vars(stub).update(rgb_to_grayscale=rgb_to_grayscale)
    sys.modules.setdefault(REMOVED_MODULE, stub)
