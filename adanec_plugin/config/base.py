"""The value types of options, and the base class of option sections."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from ..utils.errors import suggest_name
from .package_paths import resolve_model_path


def validate_directory_name(name: str) -> str:
    """Returns `name` if it is usable as one path component."""
    if name in ("", ".", "..") or any(char in "/\\" or char < " " for char in name):
        raise ValueError(f"'{name}' is used as a file name, so it cannot be empty or contain a slash")
    return name


def validate_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    """Returns the (lower, upper) `bounds` if they are in that order."""
    if bounds[0] > bounds[1]:
        raise ValueError(f"the lower bound {bounds[0]} exceeds the upper bound {bounds[1]}")
    return bounds


def ensure_list(value: Any) -> Any:
    """Wraps `value` in a list, unless it is a list or a tuple."""
    return value if isinstance(value, list | tuple) else [value]


Name = Annotated[str, AfterValidator(validate_directory_name)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
UserPaths = Annotated[list[UserPath], BeforeValidator(ensure_list), Field(min_length=1)]
ModelPath = Annotated[
    Path, BeforeValidator(lambda name: resolve_model_path(name) if isinstance(name, str) else name)
]
ModelPaths = Annotated[list[ModelPath], BeforeValidator(ensure_list), Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Split = Annotated[tuple[Fraction, Fraction], AfterValidator(validate_ascending)]
Side = Annotated[int, Field(ge=1, le=16384)]
Mix = dict[Name, Annotated[int, Field(ge=0, le=1000)]]
# BasicSR's form: `type` names a registry entry, and the other keys are its arguments.
TypedOptions = dict[str, Any]


class Section(BaseModel):
    """A block of options. Its attribute docstrings are the source of docs/options.md."""

    model_config = ConfigDict(use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict) and cls.model_config.get("extra") != "allow":
            for key in values:
                if key not in cls.model_fields:
                    raise ValueError(f"there is no option '{key}'. {suggest_name(key, cls.model_fields)}")
        return values
