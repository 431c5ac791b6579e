"""A safe YAML parser with the scalar types of YAML 1.2, and limits on input size."""

import os
import re
from collections import Counter
from typing import Any, ClassVar

import yaml

from ..utils.errors import AdanecError

MAX_CHARACTERS = 1 << 20
MAX_VALUES = 100_000
# Close to YAML 1.2: `1e-4` is a number, while `007`, `no` and `2024-01-31` are strings.
SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}
ENVIRONMENT_PATTERN = re.compile(r"\{\{\s*\$(\w+)\s*:\s*(.*?)\s*\}\}")


class OptionsLoader(yaml.SafeLoader):
    """A `SafeLoader` that resolves unquoted scalars by `SCALAR_PATTERNS`."""

    yaml_implicit_resolvers: ClassVar[dict] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"))
            for tag, pattern in SCALAR_PATTERNS.items()
        ]
    }


def count_expanded_values(node: yaml.Node, sizes: dict[int, int]) -> int:
    """Counts the values under `node` with aliases expanded, memoized in `sizes`. Rejects duplicate keys."""
    if id(node) not in sizes:
        # A recursive alias reads this placeholder, and so exceeds the limit.
        sizes[id(node)] = MAX_VALUES
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            for key, count in key_counts.items():
                if count > 1:
                    line = node.start_mark.line + 1
                    raise ValueError(f"'{key}' is given twice in the block at line {line}")
        sizes[id(node)] = 1 + sum(count_expanded_values(child, sizes) for child in children)
    return sizes[id(node)]


def map_strings(value: Any, transform: Any) -> Any:
    """Returns a copy of the nested `value` with `transform` applied to every string and key."""
    if isinstance(value, dict):
        return {transform(str(key)): map_strings(item, transform) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    return transform(value) if isinstance(value, str) else value


def parse_yaml(text: str, source: object) -> Any:
    """Parses `text`. `source` names it in error messages.

    mmengine's `{{$VARIABLE:default}}` is substituted as a string, and never parsed as YAML.
    """
    substitutions = [os.environ.get(name, default) for name, default in ENVIRONMENT_PATTERN.findall(text)]
    indices = iter(range(len(substitutions)))

    def replace_placeholders(string: str) -> str:
        return re.sub("\ue000(\\d+)\ue000", lambda match: substitutions[int(match[1])], string)

    try:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has over {MAX_CHARACTERS:,} characters")
        # Text pasted from a web page has no-break spaces in its indents and after its colons.
        text = re.sub(r"(?m)^[ \xa0]+|:\xa0", lambda match: match[0].replace("\xa0", " "), text)
        # Numbered placeholders, delimited by a private-use character, replace variables during parsing.
        loader = OptionsLoader(ENVIRONMENT_PATTERN.sub(lambda _: f"\ue000{next(indices)}\ue000", text))
        node = loader.get_single_node()
        if node and count_expanded_values(node, {}) > MAX_VALUES:
            raise ValueError(f"its aliases expand to over {MAX_VALUES:,} values")
        values = loader.construct_document(node) if node else None
        return map_strings(values, replace_placeholders)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AdanecError(f"{source}{line}: {error.problem}.") from None
    except RecursionError:
        raise AdanecError(f"{source} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise AdanecError(f"{source}: {error}.") from None
