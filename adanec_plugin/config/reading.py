"""Converts an options file and `--force_yml` overrides to validated stages. BasicSR sees only the result."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from pydantic import ValidationError

from ..registry import MODELS
from ..utils.errors import AdanecError, format_names, raise_if_any, suggest_name
from ..utils.files import read_text
from .basicsr_keys import drop_overridden_keys, translate_basicsr_keys
from .options import STAGES, BasicSRStage, Options, PoolStage
from .package_paths import OPTIONS_DIRECTORY
from .yaml_reading import map_strings, parse_yaml

Values = dict[str, Any]
Stage = Options | PoolStage | BasicSRStage
MAX_FILES = 2000
MAX_INCLUDE_DEPTH = 32


def remove_delete_markers(value: Any) -> Any:
    """Returns `value` without the `_delete_` keys of its nested dictionaries."""
    if isinstance(value, dict):
        return {key: remove_delete_markers(item) for key, item in value.items() if key != "_delete_"}
    return value


def merge_options(base: Values, child: Values) -> Values:
    """Merges `child` into `base` as mmengine does.

    Dictionaries are merged unless they contain `_delete_: true`. Lists and scalars are replaced.
    """

    def remove_conflicts(base_block: Values, child_block: Values) -> Values:
        # mmengine cannot merge a dictionary into another type, such as `null`, so drop those base values.
        result = {}
        for key, value in base_block.items():
            if not isinstance(child_block.get(key), dict):
                result[key] = value
            elif isinstance(value, dict):
                result[key] = remove_conflicts(value, child_block[key])
        return result

    config = Config({"all": remove_conflicts(base, child)})
    config.merge_from_dict({"all": map_strings(child, str)}, allow_list_keys=False)
    return remove_delete_markers(config.to_dict()["all"])


class OptionsReader:
    """Reads options files and their `_base_` files. A `chain` is the include stack, outermost file first."""

    def __init__(self) -> None:
        self.files_read = 0
        self.parsed: dict[Path, Any] = {}

    def read_layers(self, entry: Any, chain: tuple[Path, ...]) -> list[tuple[Values, tuple[Path, ...]]]:
        """Returns (values, chain) for each base of `entry`, a file name or a dictionary, and then for it."""
        if isinstance(entry, str):
            name = Path(entry.replace("$options", str(OPTIONS_DIRECTORY))).expanduser()
            path = (chain[-1].parent / name if chain else name).resolve()
            entry = self.read_file(path, chain)
            chain = (*chain, path)
        if not isinstance(entry, dict):
            raise AdanecError(f"{chain[-1]} must contain options, as `key: value` lines.")
        bases = entry.get("_base_") or []
        if not isinstance(bases, list):
            bases = [bases]
        inherited = [layer for base in bases for layer in self.read_layers(base, chain)]
        local_values = {key: value for key, value in entry.items() if key != "_base_"}
        return [*inherited, (local_values, chain)]

    def read_file(self, path: Path, chain: tuple[Path, ...]) -> Any:
        """Parses the YAML file at `path`, and rejects include cycles and excessive includes."""
        self.files_read += 1
        if path in chain:
            raise AdanecError(
                f"These files include each other: {' → '.join(file.name for file in (*chain, path))}."
            )
        if self.files_read > MAX_FILES or len(chain) > MAX_INCLUDE_DEPTH:
            raise AdanecError(
                f"{chain[0]} includes over {MAX_FILES} files, or nests them over {MAX_INCLUDE_DEPTH} deep."
            )
        if not path.is_file():
            referrer = f", named in {chain[-1]}" if chain else ""
            raise AdanecError(f"There is no options file at {path}{referrer}.")
        if path.suffix.lower() == ".py":
            raise AdanecError(f"{path} is Python; options are YAML, so that they cannot run code.")
        if path not in self.parsed:
            self.parsed[path] = parse_yaml(read_text(path), path)
        return self.parsed[path]

    def expand_stages(
        self, entry: Any, chain: tuple[Path, ...], overrides: list[Values]
    ) -> Iterator[tuple[list[Values], Path]]:
        """Yields (blocks to merge, file) for each stage. A pipeline's other keys apply to all its stages."""
        layers = self.read_layers(entry, chain)
        blocks = [{key: value for key, value in values.items() if key != "stages"} for values, _ in layers]
        stage_lists = [(values["stages"], origin) for values, origin in layers if "stages" in values]
        if not stage_lists:
            origin_file = layers[-1][1][-1]
            yield [*blocks, *overrides], origin_file
            return
        entries, origin = stage_lists[-1]
        if not (isinstance(entries, list) and entries):
            raise AdanecError(f"{origin[-1]}: `stages` must be a list of options files.")
        for stage_entry in entries:
            yield from self.expand_stages(stage_entry, origin, [*blocks, *overrides])


def parse_override(entry: str) -> Values:
    """Converts BasicSR's `--force_yml` syntax, such as `train:optim_g:lr=1e-4`, to nested dictionaries."""
    keys, equals, text = entry.partition("=")
    if not (equals and keys):
        raise AdanecError(f"--force_yml takes key:subkey=value, not '{entry}'.")
    value = parse_yaml(text, f"--force_yml {keys}")
    for key in reversed(keys.split(":")):
        value = {key.strip(): value}
    return value


def substitute_variables(values: Values) -> Values:
    """Replaces `$name` and `${name}` in all strings of `values`. Unknown names are left unchanged."""
    variables = {"options": OPTIONS_DIRECTORY, "data_root": "datasets", "output_root": "."}
    variables |= {key: values[key] for key in ("data_root", "output_root") if key in values}

    def substitute(text: str) -> str:
        return re.sub(
            r"\$(?:\{(\w+)\}|(\w+))", lambda match: str(variables.get(match[1] or match[2], match[0])), text
        )

    if isinstance(values.get("variables"), dict):
        variables |= map_strings(values["variables"], substitute)
    return map_strings(values, substitute)


def select_stage_class(values: Values) -> type[Stage]:
    """Returns the schema for `values`. A subclass of one of the plugin's models has that model's schema."""
    model_type = values.get("model_type")
    if "pool" in values:
        return PoolStage
    if not isinstance(model_type, str):
        return Options
    if model_type in STAGES:
        return STAGES[model_type]
    for base_class in MODELS.get(model_type).__mro__:
        if base_class.__name__ in STAGES:
            return STAGES[base_class.__name__]
    if "sets" in values:
        raise AdanecError(f"model_type {model_type} cannot read `sets`; use one of {format_names(STAGES)}.")
    return BasicSRStage


def merge_blocks(blocks: Sequence[Values], resolves_alternatives: bool = False) -> Values:
    """Merges `blocks` in order. With `resolves_alternatives`, BasicSR's keys and ours replace each other."""
    values: Values = {}
    for block in blocks:
        if resolves_alternatives:
            drop_overridden_keys(values, block)
        values = merge_options(values, block)
    return substitute_variables(values)


def validate_stage(blocks: Sequence[Values], source: object) -> Stage:
    """Merges `blocks`, and validates them against their stage's schema. `source` names the file in errors."""
    values = merge_blocks(blocks)
    stage_class = select_stage_class(values)
    if stage_class is not BasicSRStage:
        values = merge_blocks(blocks, resolves_alternatives=True)
        translate_basicsr_keys(values, getattr(stage_class, "is_train", True))
    # A pipeline's overrides reach all its stages, so drop those that do not apply to this stage type.
    if stage_class is PoolStage:
        values = {
            key: item
            for key, item in values.items()
            if key in PoolStage.model_fields or key not in Options.model_fields
        }
    elif issubclass(stage_class, Options) and not stage_class.is_train:
        values["train"] = None
        if isinstance(values.get("datasets"), dict):
            values["datasets"]["train"] = None
    elif stage_class is not BasicSRStage:
        values["test"] = None
    try:
        return stage_class.model_validate(values)
    except ValidationError as error:
        raise_if_any(
            (format_validation_error(details, source) for details in error.errors()),
            "The options are invalid:",
        )
        raise


def format_validation_error(details: Any, source: object) -> str:
    """Formats one entry of pydantic's `ValidationError.errors()` as `source: option: message`."""
    location = ".".join(str(part) for part in details["loc"] if "[" not in str(part))
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        message = "this option is required"
    elif details["type"] != "value_error":
        message += f", not {str(details['input'])[:60]!r}"
    if message[-1] not in ".?":
        message += "."
    return f"{source}: {location}: {message}" if location else f"{source}: {message}"


def apply_overrides(
    entries: Sequence[tuple[list[Values], Path]], overrides: Sequence[Values]
) -> list[tuple[list[Values], Path]]:
    """Appends `overrides` to each stage's blocks. One under `stages:NAME` goes to that stage only."""
    stage_values = [merge_blocks(blocks) for blocks, _ in entries]
    names = [str(values.get("name")) for values in stage_values]
    results = [(list(blocks), source) for blocks, source in entries]
    for override in overrides:
        block_by_name = override.get("stages", dict.fromkeys(names, override))
        if not (isinstance(block_by_name, dict) and all(isinstance(x, dict) for x in block_by_name.values())):
            raise AdanecError(f"--force_yml takes stages:NAME:key=value for one stage, not {override}.")
        for name in block_by_name.keys() - names:
            raise AdanecError(
                f"--force_yml stages:{name}: no stage has that name. {suggest_name(name, names)}"
            )
        for name, values, (blocks, _) in zip(names, stage_values, results):
            if name not in block_by_name:
                continue
            blocks.append(block_by_name[name])
            if "stages" in override and issubclass(stage_class := select_stage_class(values), Options):
                unused_key = "test" if stage_class.is_train else "train"
                if unused_key in block_by_name[name]:
                    raise AdanecError(
                        f"--force_yml stages:{name}:{unused_key}: that stage has no `{unused_key}`."
                    )
    return results


def read_stages(path: str | Path, overrides: Sequence[str] = ()) -> list[Stage]:
    """Returns the single stage of an options file, or all stages of a pipeline.

    Args:
        path: The YAML file. For a bundled options file, the name is sufficient.
        overrides: `--force_yml` entries. They apply to every stage, unless they start with `stages:NAME:`.
    """
    bundled_path = OPTIONS_DIRECTORY / Path(path).as_posix().removeprefix("options/")
    if not Path(path).expanduser().exists() and bundled_path.is_file():
        path = bundled_path
    entries = list(OptionsReader().expand_stages(str(path), (), []))
    entries = apply_overrides(entries, [parse_override(entry) for entry in overrides])
    stages = [validate_stage(blocks, source.name) for blocks, source in entries]
    directories = [stage.directory for stage in stages]
    for directory in directories:
        if directories.count(directory) > 1:
            raise AdanecError(f"Two stages would share {directory}; give each a unique `name`.")
    return stages
