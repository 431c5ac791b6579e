"""Loads, hashes and converts state dicts, and builds networks without initializing their weights."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..utils.errors import AdanecError, format_names

StateDict = dict[str, Tensor]
RANDOM_INITIALIZERS = {"uniform_", "normal_", "kaiming_uniform_"}
# The in-place operations with which timm converts uniform values to truncated normal ones.
TRUNCATED_NORMAL_OPERATIONS = {"erfinv_", "mul_", "add_", "clamp_"}


def load_weights(
    network: nn.Module, state: Mapping[str, Tensor], source: object, strict: bool = True
) -> None:
    """Assigns the tensors of `state` to `network`, cast to its dtypes.

    A key that is missing, unexpected or of another shape raises an AdanecError that names `source`. If not
    `strict`, it is logged instead, and keeps its current value.
    """
    expected = network.state_dict(keep_vars=True)
    mismatches = {key: "is missing" for key in expected if key not in state}
    mismatches |= {key: "is unexpected" for key in state if key not in expected}
    mismatches |= {
        key: f"is {list(state[key].shape)} instead of {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in state and state[key].shape != tensor.shape
    }
    if mismatches:
        details = format_names((f"{key} {reason}" for key, reason in mismatches.items()), 3 if strict else 20)
        message = f"The weights in {source} do not match {type(network).__name__}: {details}."
        if strict or mismatches.keys() >= expected.keys():
            raise AdanecError(message)
        logging.getLogger("basicsr").warning(f"{message} They are skipped, as path.strict_load_g is false.")
        state = {
            key: tensor.detach() if key in mismatches else state[key] for key, tensor in expected.items()
        }
    # Keyed by the current tensor's id, so that tied weights share one new parameter and stay tied.
    replacements = {id(tensor): state[key].to(tensor.dtype) for key, tensor in expected.items()}
    replacements |= {
        id(tensor): nn.Parameter(replacements[id(tensor)], tensor.requires_grad)
        for tensor in network.parameters()
        if id(tensor) in replacements
    }
    network.load_state_dict({key: replacements[id(tensor)] for key, tensor in expected.items()}, assign=True)


class SkipInitialization(TorchFunctionMode):
    """Skips the random initialization of parameters. Unlike the meta device, it computes other tensors."""

    last_skipped: Tensor | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        name = getattr(function, "__name__", "")
        is_random_init = name in RANDOM_INITIALIZERS or (
            name in TRUNCATED_NORMAL_OPERATIONS and target is self.last_skipped
        )
        self.last_skipped = target if is_random_init and isinstance(target, nn.Parameter) else None
        if self.last_skipped is not None:
            return target
        return function(*args, **kwargs or {})


def build_uninitialized[Network: nn.Module](build: Callable[[], Network]) -> Network:
    """Returns `build()` without the time and memory of random initialization. Load its weights next."""
    with torch.random.fork_rng([]), SkipInitialization():
        return build()


def build_with_weights[Network: nn.Module](
    build: Callable[[], Network], state: Mapping[str, Tensor], source: object
) -> Network:
    """Returns `build()` with the weights `state`. `source` identifies them in error messages."""
    network = build_uninitialized(build)
    load_weights(network, state, source)
    return network


def get_raw_bytes(tensor: Tensor) -> memoryview:
    """Returns the bytes of `tensor` in row-major order."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def hash_weights(network: nn.Module) -> str:
    """Returns the hexadecimal SHA-256 of the sorted keys and tensors of the state dict of `network`."""
    digest = hashlib.sha256()
    for key, tensor in sorted(network.state_dict().items()):
        digest.update(key.encode())
        digest.update(get_raw_bytes(tensor))
    return digest.hexdigest()


def rename_keys(state: Mapping[str, Tensor], rules: Mapping[str, str]) -> StateDict:
    """Returns `state` with each regular expression -> replacement of `rules` applied to its keys in order."""

    def rename_key(key: str) -> str:
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        return key

    # DataParallel adds the prefix `module.` to the keys.
    return {rename_key(key.removeprefix("module.")): tensor for key, tensor in state.items()}


def select_prefix(prefix: str, state: Mapping[str, Tensor]) -> StateDict:
    """Returns the entries of `state` whose keys start with `prefix`, without that prefix."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def find_state_dict(contents: Mapping[str, Any], *keys: str) -> StateDict:
    """Returns the `net_g` of a Lightning checkpoint, else the first of `keys`, else the top-level tensors."""
    if isinstance(contents.get("state_dict"), Mapping):
        return select_prefix("net_g.", contents["state_dict"])
    state = next((contents[key] for key in keys if isinstance(contents.get(key), Mapping)), contents)
    return rename_keys({key: value for key, value in state.items() if isinstance(value, Tensor)}, {})


def split_module_list(state: StateDict) -> list[StateDict]:
    """Splits the state dict of a ModuleList into one per module. Returns `[state]` for any other network."""
    module_states: dict[int, StateDict] = {}
    for key, tensor in state.items():
        index, _, module_key = key.partition(".")
        if not index.isdigit():
            return [state]
        module_states.setdefault(int(index), {})[module_key] = tensor
    return [module_states[index] for index in sorted(module_states)]
