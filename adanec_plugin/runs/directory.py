"""A run's directory: its lock, its record `run.json`, and its checkpoints."""

import copy
import io
import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from fasteners import InterProcessLock

from ..checkpoints.reading import read_checkpoint
from ..checkpoints.training_states import list_state_paths
from ..config.options import Options
from ..utils.errors import AdanecError, format_names
from ..utils.files import PARTIAL_SUFFIX, read_text, write_bytes, write_json, write_text
from ..utils.version import __version__
from .identity import LIBRARIES, Identity, find_differences

STATE_VERSION = 1
RESULT_SUFFIXES = (".state", ".safetensors", ".csv", ".png")


class RunDirectory:
    """The directory that BasicSR calls `experiments_root` or `results_root`.

    Args:
        options: The stage's options, which determine the path.
        identity: The result of `compute_identity`. An existing run resumes only if its identity is equal.
    """

    def __init__(self, options: Options, identity: Identity) -> None:
        self.options = options
        self.identity = identity
        self.path = options.directory
        self.total_iter = options.training.total_iter if options.is_train else 0

    def get_model_path(self, name: str | int) -> Path:
        """Returns the path of the model file `name`: "best", "final" or an iteration."""
        return self.path / "models" / f"{name}.safetensors"

    def get_state_path(self, iteration: int) -> Path:
        """Returns the path of the training state at `iteration`."""
        return self.path / "training_states" / f"{iteration}.state"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Locks the directory. The operating system releases the lock if the process exits or is killed."""
        lock = InterProcessLock(self.path.parent / ".locks" / self.path.name)
        try:
            is_acquired = lock.acquire(blocking=False)
        except OSError as error:
            raise AdanecError(f"Cannot write {self.path}: {error.strerror}.") from None
        if not is_acquired:
            raise AdanecError(f"Another run is using {self.path}; wait for it, or choose another `name`.")
        try:
            yield
        finally:
            lock.release()

    def read_record(self) -> dict[str, Any]:
        """Returns the contents of `run.json`, or an empty dict if it is missing or invalid."""
        try:
            return dict(json.loads(read_text(self.path / "run.json")))
        except (OSError, ValueError, TypeError):
            return {}

    def find_changed_keys(self, saved_identity: Identity, ignored_keys: Sequence[str]) -> list[str]:
        """Returns the keys, except `ignored_keys`, in which `saved_identity` differs from this run's."""
        return [key for key in find_differences(saved_identity, self.identity) if key not in ignored_keys]

    def read_repaired_keys(self) -> list[str]:
        """Returns the identity keys of the datasets that were repaired during this run."""
        return [key for change in self.read_record().get("changes", []) for key in change["inputs"]]

    def allow_repair(self, dataset_names: Sequence[str]) -> None:
        """Allows the run to resume with changed images in `dataset_names`, which have a corrupt image."""
        keys = [f"sets.{name}.{phase}_images" for name in dataset_names for phase in ("train", "val")]
        write_json(self.path / "run.json", self.read_record() | {"mendable": keys})

    def find_conflict(self) -> str | None:
        """Describes the directory's contents if this run cannot resume from them. Otherwise returns None."""
        suffixes = (path.suffix for path in self.path.rglob("*") if path.is_file())
        record = self.read_record()
        if not record:
            has_unknown_files = any(suffix != PARTIAL_SUFFIX for suffix in suffixes)
            return "files that no run of this plugin recorded" if has_unknown_files else None
        if not any(suffix in RESULT_SUFFIXES for suffix in suffixes):
            return None
        if changed_keys := self.find_changed_keys(record.get("identity", {}), record.get("mendable", [])):
            return f"a run with other options or inputs ({format_names(changed_keys)})"
        last_iteration = max(self.list_saved_iterations(), default=0)
        if last_iteration > self.total_iter:
            return f"a run at iteration {last_iteration}, past train.total_iter={self.total_iter}"
        has_final_model = self.get_model_path("final").exists()
        if has_final_model and record.get("finished") != self.total_iter and not last_iteration:
            return "a finished run without the training state that resuming requires"
        return None

    def is_finished(self) -> bool:
        """Returns True if the directory contains the complete result of an identical run."""
        result_path = self.path / self.options.result_file
        return (
            self.read_record().get("finished") == self.total_iter
            and result_path.is_file()
            and not self.find_conflict()
        )

    def prepare_directory(self, redo: bool) -> str | None:
        """Resolves conflicts with existing contents, and writes `run.json` and `options.yml`.

        Args:
            redo: Archive conflicting contents instead of raising, and archive a finished test.

        Returns:
            A notice for the user if files were renamed or images have changed, otherwise None.
        """
        notice = self.resolve_conflict(redo)
        for partial_file in self.path.glob(f"**/.*{PARTIAL_SUFFIX}"):
            partial_file.unlink()

        record = self.read_record()
        changes = record.get("changes", [])
        saved_identity = record.get("identity", self.identity)
        saved_iterations = self.list_saved_iterations()
        repaired_keys = find_differences(saved_identity, self.identity)
        if saved_iterations and repaired_keys:
            previous_inputs = {key: saved_identity.get(key) for key in repaired_keys}
            changes.append({"after_iteration": saved_iterations[-1], "inputs": previous_inputs})
            notice = f"Continuing with changed images ({format_names(repaired_keys)}); run.json records that."
        self.write_record(None, changes)

        options_yaml = yaml.safe_dump(
            self.options.model_dump(mode="json"), sort_keys=False, allow_unicode=True
        )
        write_text(self.path / "options.yml", options_yaml)
        return notice

    def resolve_conflict(self, redo: bool) -> str | None:
        """Renames the results that this run would overwrite, or raises. See `prepare_directory`."""
        record = self.read_record()
        is_train = self.options.is_train
        finished_iteration = record.get("finished")
        conflict = self.find_conflict()
        if not conflict and redo and not is_train and finished_iteration is not None:
            conflict = "an earlier result"
        if conflict:
            # An outdated test result is archived without --redo.
            if not redo and (is_train or not record):
                raise AdanecError(
                    f"{self.path} contains {conflict}. Choose another `name`, or pass --redo to archive it."
                )
            archive_path = self.archive_directory()
            return f"{self.path} held {conflict}; it is now at {archive_path}."
        final_path = self.get_model_path("final")
        if finished_iteration and final_path.exists():
            archive_path = final_path.rename(self.get_model_path(f"final_at_{finished_iteration}"))
            return f"Continuing a finished run; its result is now {archive_path}."
        return None

    def archive_directory(self) -> Path:
        """Renames the directory to `<name>_earlier_<n>` and returns that, unless it contains an input."""
        options = self.options
        input_paths = [path for paths in options.model_files.values() for path in paths]
        for name in options.set_names:
            input_paths += getattr(options.sets[name], "root", ())
        input_paths += options.prior_options.values()
        if options.path.resume_state:
            input_paths.append(options.path.resume_state)
        for path in input_paths:
            if path.resolve().is_relative_to(self.path.resolve()):
                raise AdanecError(f"{self.path} contains this run's input {path}; choose another `name`.")
        candidates = (self.path.with_name(f"{self.path.name}_earlier_{number}") for number in count(1))
        return self.path.rename(next(path for path in candidates if not path.exists()))

    def write_record(self, finished: int | None, changes: list | None = None) -> None:
        """Writes `run.json`.

        Args:
            finished: The final iteration (0 for a test), or None while the run is incomplete.
            changes: The history of dataset repairs. None keeps the recorded history.
        """
        versions = {"adanec-plugin": __version__, "python": platform.python_version()}
        versions |= {name: version(name) for name in LIBRARIES}
        if changes is None:
            changes = self.read_record().get("changes", [])
        record = {"finished": finished, "versions": versions, "identity": self.identity, "changes": changes}
        write_json(self.path / "run.json", record)

    def list_saved_iterations(self) -> list[int]:
        """Returns the iterations that have a training state, in ascending order."""
        return [int(path.stem) for path in list_state_paths(self.path / "training_states")]

    def read_state(self) -> dict[str, Any] | None:
        """Reads and validates `path.resume_state`, or else the latest state. Returns None without either."""
        path = self.options.path.resume_state
        if path is None:
            saved_iterations = self.list_saved_iterations()
            if not saved_iterations:
                return None
            path = self.get_state_path(saved_iterations[-1])
        # Without the copy, the memory-mapped file would stay open after it has been pruned.
        state = copy.deepcopy(read_checkpoint(path))
        if state.get("format_version") != STATE_VERSION:
            raise AdanecError(f"{path} is not a training state that this version of adanec-plugin can read.")
        if changed_keys := self.find_changed_keys(state["identity"], self.read_repaired_keys()):
            raise AdanecError(
                f"{path} comes from a run with other options or inputs ({format_names(changed_keys)})."
            )
        if state["iter"] > self.total_iter:
            raise AdanecError(
                f"{path} is at iteration {state['iter']}, past train.total_iter={self.total_iter}."
            )
        return state

    def write_state(self, iteration: int, contents: dict[str, Any]) -> None:
        """Writes the training state, and only then prunes checkpoints beyond `logger.keep_checkpoints`."""
        header = {"format_version": STATE_VERSION, "identity": self.identity, "epoch": 0, "iter": iteration}
        # Writing to the file directly, `torch.save` would report a full disk as an obscure internal error.
        buffer = io.BytesIO()
        torch.save(header | contents, buffer)
        write_bytes(self.get_state_path(iteration), buffer.getbuffer())
        saved_iterations = [saved for saved in self.list_saved_iterations() if saved <= iteration]
        for old_iteration in saved_iterations[: -self.options.logger.keep_checkpoints]:
            self.get_model_path(old_iteration).unlink(missing_ok=True)
            self.get_state_path(old_iteration).unlink()
