"""User-facing exceptions, and helpers that format their messages."""

import difflib
from collections.abc import Iterable


class AdanecError(Exception):
    """A problem with the user's input. The command line prints it without a traceback."""


class CorruptDataError(AdanecError):
    """An image of a dataset cannot be read. `location` is the dataset's directory, or else its name."""

    def __init__(self, message: str, location: str) -> None:
        super().__init__(message, location)
        self.location = location

    def __str__(self) -> str:
        return self.args[0]


class RunInterrupted(Exception):
    """A signal stopped a run that can be resumed. A `signal_number` of 0 is reported as SIGTERM."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + (signal_number or 15)


def format_names(names: Iterable[object], max_count: int = 8) -> str:
    """Joins the first `max_count` names with commas, and appends the number of omitted ones."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def suggest_name(name: object, known_names: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest match to `name`, or else lists `known_names`."""
    candidates = sorted(known_names)
    matches = difflib.get_close_matches(str(name), candidates, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f"Known: {format_names(candidates, 30) or 'none'}."


def raise_if_any(messages: Iterable[str], heading: str) -> None:
    """Raises one `AdanecError` with all distinct `messages`, under `heading` if there are several."""
    lines = list(dict.fromkeys(messages))
    if len(lines) == 1:
        raise AdanecError(lines[0])
    if lines:
        raise AdanecError("\n".join([heading, *(f"  - {line}" for line in lines)]))


def is_out_of_memory(error: Exception) -> bool:
    """Detect a failed allocation, which PyTorch's allocators and OpenCV report only in the message."""
    phrases = ("can't allocate memory", "Insufficient memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
