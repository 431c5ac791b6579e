"""BasicSR's registries, usable without importing BasicSR: cleaning a photo shouldn't wait for it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar, overload

from pydantic import ConfigDict, ValidationError, create_model
from pydantic_core import to_jsonable_python
from wrapt import register_post_import_hook

from .utils.errors import AdanecError, suggest_name
from .utils.extensions import import_installed_extensions

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry:
    """Maps the `type` names of options files to classes and functions.

    Args:
        basicsr_name: The registry in `basicsr.utils.registry` that shares its entries, if there is one.
    """

    def __init__(self, basicsr_name: str | None = None) -> None:
        self.basicsr_name = basicsr_name
        self.entries: dict[str, Any] = {}

    @property
    def basicsr_registry(self) -> Any:
        if self.basicsr_name is None:
            return self.entries
        return getattr(import_module("basicsr.utils.registry"), self.basicsr_name)

    @overload
    def register(self, entry: Entry) -> Entry: ...
    @overload
    def register(self, *, name: str | None = None) -> Callable[[Entry], Entry]: ...

    def register(self, entry: Any = None, *, name: str | None = None) -> Any:
        """A decorator, with or without the parentheses that BasicSR's needs.

        Args:
            entry: The class or function.
            name: Its name in options files; by default its `__name__`.
        """
        if entry is None:
            return partial(self.register, name=name)
        name = name or entry.__name__
        if name in self.entries:
            raise AdanecError(f"The name {name} is registered already; choose another.")
        self.entries[name] = entry
        if self.basicsr_name:
            register_post_import_hook(lambda _: self.register_with_basicsr(name, entry), "basicsr")
        return entry

    def register_with_basicsr(self, name: str, entry: Any) -> None:
        if name in self.basicsr_registry:
            raise AdanecError(f"BasicSR has a {name} of its own; choose another name.")
        self.basicsr_registry._do_register(name, entry)

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        if name not in self.entries:
            import_installed_extensions()
        return name in self.entries or name in self.basicsr_registry

    def get(self, name: Any) -> Any:
        """Returns the entry `name`: the plugin's, an extension's or BasicSR's."""
        if name not in self:
            raise AdanecError(
                f"Unknown type '{name}'. {suggest_name(name, self.basicsr_registry.keys())} "
                "Code of your own is loaded by --import FILE_OR_MODULE."
            )
        return self.entries.get(name) or self.basicsr_registry.get(name)

    def find_type_names(self, value: Any) -> Iterator[str]:
        """Yields the registered names that the nested options `value` use as a `type`."""
        if isinstance(value, Mapping) and value.get("type") in self:
            yield value["type"]
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                yield from self.find_type_names(item)

    def get_parameters(self, name: Any) -> Mapping[str, inspect.Parameter]:
        """Returns the signature of the entry `name`."""
        return inspect.signature(self.get(name), eval_str=name in self.entries).parameters

    def fill_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `options` with its defaults filled in, so that equivalent options compare equal."""
        parameters = self.get_parameters(options.get("type")).values()
        defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
        return to_jsonable_python({**defaults, **options}, fallback=repr)

    def validate_arguments(self, options: Mapping[str, Any], **extra_arguments: Any) -> dict[str, Any]:
        """Returns the keyword arguments for `options['type']`, validated against its signature."""
        name = options.get("type")
        arguments = {key: value for key, value in options.items() if key != "type"} | extra_arguments
        signature = self.get_parameters(name)
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.values()):
            return arguments
        if unknown_keys := arguments.keys() - signature.keys():
            key = min(unknown_keys)
            raise AdanecError(f"{name} has no option '{key}'. {suggest_name(key, signature)}")
        fields: dict[str, Any] = {}
        for key, parameter in signature.items():
            # BasicSR's annotations are not reliable enough to validate against.
            is_typed = name in self.entries and parameter.annotation is not parameter.empty
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[key] = (parameter.annotation if is_typed else Any, default)
        config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())
        try:
            return dict(create_model(str(name), __config__=config, **fields)(**arguments))
        except ValidationError as error:
            first_error = error.errors()[0]
            raise AdanecError(f"{name} option '{first_error['loc'][0]}': {first_error['msg']}.") from None

    def build(self, options: Mapping[str, Any], **extra_arguments: Any) -> Any:
        """Calls `options['type']` with the other keys and with `extra_arguments`."""
        return self.get(options.get("type"))(**self.validate_arguments(options, **extra_arguments))


def import_submodules(package: str, suffix: str) -> None:
    """Imports the modules of `package` whose names end in `suffix`, so that their entries are registered."""
    for module in iter_modules(import_module(package).__path__):
        if module.name.endswith(suffix):
            import_module(f"{package}.{module.name}")


ARCHS = Registry("ARCH_REGISTRY")
DATASETS = Registry("DATASET_REGISTRY")
LOSSES = Registry("LOSS_REGISTRY")
METRICS = Registry("METRIC_REGISTRY")
MODELS = Registry("MODEL_REGISTRY")
# BasicSR has no counterpart of these.
BATCHED_SYNTHESES = Registry()
OPTIMIZERS = Registry()
SYNTHESES = Registry()
