"""Reads PyTorch's non-zip checkpoint format, which `torch.load(weights_only=True)` refuses since 2.16.

A file has five pickles (magic number, protocol version, system information, the object and the storage keys),
then each storage as an 8-byte element count and its raw bytes. `pickletools` decodes the opcodes and this
module evaluates them: `pickle.Unpickler` would allocate whatever a memo index or a length field asks for.
No global is imported or called, and every tensor is checked against its storage.
"""

import math
import mmap
import pickle
import pickletools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
MAGIC_PICKLE = pickle.dumps(MAGIC_NUMBER, protocol=2)
# A tensor takes about 40 operations.
MAX_OPERATIONS = 4_000_000
MAX_DIMENSIONS = 16
STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
DICT_TYPES = ("collections OrderedDict", "collections Counter")
TENSOR_BUILDERS = ("torch._utils _rebuild_tensor", "torch._utils _rebuild_tensor_v2")
# Calls that evaluate to their first argument.
WRAPPERS = ("torch._utils _rebuild_parameter", "torch.nn.parameter Parameter", "torch Size")
LITERAL_OPCODES = {
    *("BININT", "BININT1", "BININT2", "INT", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# Opcode -> the number of values that it pops; None for all since the last mark.
POP_COUNTS = {
    **{"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2},
    **dict.fromkeys(("TUPLE", "APPENDS", "SETITEMS")),
}


@dataclass(frozen=True)
class GlobalName:
    """An allowed global as `module attribute`. It is never imported."""

    name: str


@dataclass(frozen=True)
class StorageReference:
    """A storage that follows the pickles. `offset` is in elements."""

    key: str | int
    dtype: torch.dtype
    offset: int


def parse_global(name: str) -> GlobalName | torch.dtype:
    """Returns the dtype of a storage class, or another allowed global. Raises UnpicklingError otherwise."""
    module, _, attribute = name.partition(" ")
    if module in ("torch", "torch.cuda") and attribute in STORAGE_DTYPES:
        return STORAGE_DTYPES[attribute]
    if name not in (*DICT_TYPES, *TENSOR_BUILDERS, *WRAPPERS):
        raise pickle.UnpicklingError(f"unsupported global {name[:100]!r}")
    return GlobalName(name)


def check_key(key: Any) -> str | int:
    """Returns `key` if it is a str or a 64-bit int.

    Hashing a deeply nested tuple could overflow the stack, and larger ints can all share one hash.
    """
    if not (isinstance(key, str) or (isinstance(key, int) and key.bit_length() <= 64)):
        raise pickle.UnpicklingError(f"unsupported dict key of type {type(key).__name__}")
    return key


class LegacyReader:
    """Evaluates the pickles of one file. Its tensors are empty until `read_storages` has run."""

    def __init__(self, file: mmap.mmap) -> None:
        self.file = file
        self.operation_count = 0
        self.storage_dtypes: dict[str | int, torch.dtype] = {}
        # (tensor, storage key, offset, shape, stride)
        self.pending_tensors: list[tuple[Tensor, str | int, int, tuple, tuple]] = []

    def count_operations(self, count: int) -> None:
        """Adds `count` to `operation_count`, and raises ValueError above MAX_OPERATIONS."""
        self.operation_count += count
        if self.operation_count > MAX_OPERATIONS:
            raise ValueError(f"it has more than {MAX_OPERATIONS} pickle operations")

    def parse_storage(self, persistent_id: tuple) -> StorageReference:
        """Parses a storage's persistent ID, and records its dtype."""
        _, dtype, key, _, _, view = persistent_id
        if (
            not isinstance(dtype, torch.dtype)
            or self.storage_dtypes.setdefault(check_key(key), dtype) != dtype
        ):
            raise ValueError("a storage has an invalid or inconsistent dtype")
        return StorageReference(key, dtype, 0 if view is None else view[1])

    def evaluate_call(self, function: GlobalName, arguments: tuple) -> Any:
        """Evaluates a REDUCE opcode. A tensor is returned empty, and added to `pending_tensors`."""
        if function.name in WRAPPERS:
            return arguments[0]
        if function.name in DICT_TYPES:
            # Python 2 passes the items as a list of pairs.
            source = arguments[0] if arguments else []
            self.count_operations(len(source))
            items = source.items() if isinstance(source, dict) else source
            return {check_key(key): value for key, value in items}
        storage, offset, shape, stride = arguments[:4]
        if not len(shape) == len(stride) <= MAX_DIMENSIONS:
            raise ValueError("a tensor has an invalid number of dimensions")
        if not all(type(value) is int and value >= 0 for value in (storage.offset, offset, *shape, *stride)):
            raise ValueError("a tensor has an invalid offset, shape or stride")
        tensor = torch.empty(0, dtype=storage.dtype)
        self.pending_tensors.append((tensor, storage.key, storage.offset + offset, (*shape,), (*stride,)))
        return tensor

    def read_pickle(self) -> Any:
        """Evaluates the next pickle, of protocol 2."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        argument: Any
        for opcode, argument, _ in pickletools.genops(self.file):  # type: ignore[arg-type]
            self.count_operations(1)
            name = opcode.name
            if name in POP_COUNTS:
                count = POP_COUNTS[name]
                start = marks.pop() if count is None else len(stack) - count
                values = stack[start:]
                del stack[start:]
            match name:
                case _ if name in LITERAL_OPCODES:
                    stack.append(argument)
                case _ if name in CONSTANT_OPCODES:
                    stack.append(CONSTANT_OPCODES[name])
                case "EMPTY_LIST":
                    stack.append([])
                case "EMPTY_DICT":
                    stack.append({})
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(values))
                case "APPEND" | "APPENDS":
                    list.extend(stack[-1], values)
                case "SETITEM" | "SETITEMS":
                    dict.update(stack[-1], zip(map(check_key, values[::2]), values[1::2], strict=True))
                case "BINPUT" | "LONG_BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "GLOBAL":
                    stack.append(parse_global(argument))
                case "BINPERSID":
                    stack.append(self.parse_storage(stack.pop()))
                case "REDUCE":
                    arguments = stack.pop()
                    stack.append(self.evaluate_call(stack.pop(), arguments))
                case "BUILD":
                    # The attributes of a state dict or of a parameter, such as `_metadata`.
                    stack.pop()
                case "PROTO" | "STOP":
                    pass
                case _:
                    raise pickle.UnpicklingError(f"unsupported opcode {name}")
        [result] = stack
        return result

    def read_storages(self, keys: list) -> None:
        """Reads the storages in the order of `keys`, and makes each pending tensor a view of its storage."""
        storages = {}
        for key in keys:
            dtype = self.storage_dtypes[check_key(key)]
            header = self.file.read(8)
            byte_count = int.from_bytes(header, "little") * dtype.itemsize
            if len(header) < 8 or byte_count > len(self.file) - self.file.tell():
                raise ValueError("a storage is truncated")
            storages[key] = torch.empty(byte_count, dtype=torch.uint8)
            memoryview(storages[key].numpy())[:] = self.file.read(byte_count)  # type: ignore[arg-type]
        for tensor, key, offset, shape, stride in self.pending_tensors:
            storage = storages[key].untyped_storage()
            end = offset + 1 + sum((size - 1) * axis_stride for size, axis_stride in zip(shape, stride))
            if 0 in shape:
                end = 0
            # With a stride of zero, a tensor could be far larger than the file.
            if end * tensor.itemsize > storage.nbytes() or math.prod(shape) > len(self.file):
                raise ValueError("a tensor exceeds its storage")
            tensor.set_(storage, offset, shape, stride)  # type: ignore[call-overload]


def read_legacy_checkpoint(path: Path) -> Any:
    """Returns the saved object, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: It contains objects other than tensors and plain values.
        ValueError: It is damaged, or is in another format.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        reader = LegacyReader(contents)
        try:
            if reader.file.read(len(MAGIC_PICKLE)) != MAGIC_PICKLE:
                raise ValueError("it does not start with PyTorch's magic number in pickle protocol 2")
            _version, _system, result, keys = (reader.read_pickle() for _ in range(4))
            reader.read_storages(keys)
        except (LookupError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
            raise ValueError("its pickle data is malformed") from error
    return result
