"""Prints the options reference: python tools/document_options.py > docs/options.md"""

import inspect
import json
from collections.abc import Iterator
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import adanec_plugin.archs
import adanec_plugin.losses  # noqa: F401
from adanec_plugin.config import base, data, options, testing, training
from adanec_plugin.registry import ARCHS, LOSSES

INTRODUCTION = """# Options

Generated from `adanec_plugin/config/` by `tools/document_options.py`. [Training](training.md) explains
`_base_`, `--force_yml`, variables and pipelines."""
SECTIONS: dict[str, type[BaseModel]] = {
    "Top level": options.Options,
    "`sets.<name>`": data.SetOptions,
    "`sets.<name>` with a `type`": data.RegisteredSetOptions,
    "`datasets.train`": data.TrainingDataOptions,
    "`datasets.val_<set>`, `datasets.test_<set>`": data.ScoringDataOptions,
    "`path`": training.PathOptions,
    "`train`": training.TrainingOptions,
    "`train.optim_g`, `train.optim_d`": training.OptimizerOptions,
    "`train.gan`": training.GanOptions,
    "`val`": testing.ValidationOptions,
    "`test`": testing.TestOptions,
    "`logger`": training.LoggerOptions,
    "A pipeline's `pool` stage": options.PoolStage,
}


def list_choices(annotation: Any) -> list[Any]:
    """Returns the values of a `Literal` annotation, which may be optional or a list. Otherwise, none."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    parts = [list_choices(part) for part in get_args(annotation) if part is not NoneType]
    return [choice for part in parts for choice in part] if all(parts) else []


def format_value(value: Any) -> str:
    return json.dumps(to_jsonable_python(value)).replace('"', "")


def generate_lines() -> Iterator[str]:
    yield INTRODUCTION
    for title, section in SECTIONS.items():
        yield f"\n## {title}\n\n| Option | Default | Meaning |\n|---|---|---|"
        for name, field in section.model_fields.items():
            default = "required" if field.is_required() else f"`{format_value(field.default)}`"
            choices = ", ".join(f"`{choice}`" for choice in list_choices(field.annotation))
            meaning = " ".join(str(field.description).split())
            if choices:
                meaning += f" Choices: {choices}."
            yield f"| `{name}` | {'' if isinstance(field.default, base.Section) else default} | {meaning} |"
    for title, registry in ("Networks and priors", ARCHS), ("Losses", LOSSES):
        yield f"\n## {title}\n\n| `type` | Arguments | What it is |\n|---|---|---|"
        for name, entry in sorted(registry.entries.items()):
            arguments = ", ".join(
                f"`{p.name}` (required)" if p.default is p.empty else f"`{p.name}: {format_value(p.default)}`"
                for p in inspect.signature(entry).parameters.values()
                # The number of experts is passed by the router's builder.
                if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "experts"
            )
            yield f"| `{name}` | {arguments} | {entry.__doc__.splitlines()[0]} |"


if __name__ == "__main__":
    print(*generate_lines(), sep="\n")
