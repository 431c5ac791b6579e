"""Runs the jobs of a batch, and skips those whose outputs exist. One failure does not stop the others."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ...photo_io.reading import open_image
from ...photo_io.writing import get_format
from ...utils.errors import AdanecError, is_out_of_memory
from ...utils.files import create_partial_file, hash_file, hash_value, reject_existing
from ...utils.progress import track_progress
from ..arrays import ImageInput, Layers
from ..batching import LayersRequest, PendingImage
from .manifest import OutputManifest
from .planning import Job, Mask, MaskSource
from .processing import process_file
from .summary import ImageSummary
from .thread_pool import map_with_main_thread

if TYPE_CHECKING:
    from ..video.reading import VideoInfo

# Runs a request on the main thread.
MainThreadCall = Callable[[LayersRequest], Layers]
MAX_THREADS = 4
# Each thread holds one image, so this is also the largest batch.
MAX_BATCHING_THREADS = 8
# Images with more pixels than this are processed one at a time.
MAX_CONCURRENT_PIXELS = 60_000_000


class BatchModel(Protocol):
    """The part of `Remover` that batch processing uses."""

    short_side: int | None
    is_batching_enabled: bool

    def run_batched_passes(self, images: Sequence[PendingImage], short_side: int | None) -> None: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def layers(self) -> Callable[..., Layers]: ...
    def compute_mean_weights(
        self, images: Sequence[ImageInput], short_side: int | None = None
    ) -> list[float]: ...


@dataclass
class JobResult:
    """The result of one `Job`. `summary` is None if the job failed or was deferred."""

    summary: ImageSummary | None = None
    # True if a previous run wrote all of the job's outputs.
    is_cached: bool = False
    error_message: str = ""
    # True if the job should be retried with no concurrent jobs, which leaves it more memory.
    needs_exclusive_run: bool = False


def describe_failure(input_path: Path, error: Exception) -> str:
    """Returns the error message for an `error` raised while processing `input_path`."""
    if isinstance(error, AdanecError):
        return str(error)
    if is_out_of_memory(error):
        return f"{input_path}: there is not enough memory; try --memory or a smaller --short-side."
    if isinstance(error, ValueError):
        return f"{input_path}: {error}."
    if isinstance(error, OSError):
        return f"{input_path}: {error.strerror or error}."
    return f"{input_path}: {error!r}"


@dataclass
class BatchProcessor:
    """Runs jobs with one model. `settings` are keyword arguments of `Remover.layers`."""

    model: BatchModel
    manifest: OutputManifest
    mask_source: MaskSource
    settings: dict[str, Any]
    strip_private: bool

    @cached_property
    def settings_key(self) -> str:
        """A hash of everything that an output depends on, except the input file and its mask."""
        settings = {name: value for name, value in self.settings.items() if value or name == "strength"}
        # Hashing the weights is as slow as inference on one image, and only a stored manifest uses keys.
        fingerprint = self.model.fingerprint if self.manifest.path else None
        return hash_value([fingerprint, settings, self.strip_private])

    def find_mask(self, job: Job) -> Mask | None:
        return self.mask_source.find_mask(job.relative_path.with_name(job.input_path.name))

    def find_missing_outputs(
        self, job: Job, input_digest: str, mask: Mask | None
    ) -> tuple[dict[str, str], JobResult | None]:
        """Returns output type -> manifest key for the outputs to write, and the result if there are none."""
        # These values, including None and False, are hashed into the keys that manifests store.
        key_parts = [
            self.settings_key,
            input_digest,
            mask.digest if mask else None,
            job.output_paths["clean"].suffix if job.changes_suffix else False,
        ]
        keys = {output_type: hash_value([*key_parts, output_type]) for output_type in job.output_paths}
        summaries = {
            output_type: self.manifest.find_summary(path, keys[output_type])
            for output_type, path in job.output_paths.items()
        }
        missing_keys = {output_type: key for output_type, key in keys.items() if not summaries[output_type]}
        return missing_keys, None if missing_keys else JobResult(
            ImageSummary(**summaries["clean"]), is_cached=True
        )

    def process_job(self, job: Job, run_on_main_thread: MainThreadCall, is_exclusive: bool) -> JobResult:
        """Writes the missing outputs of `job`. A large image is deferred unless `is_exclusive` is true."""
        file = open_image(job.input_path)
        mask = self.find_mask(job)
        missing_keys, cached_result = self.find_missing_outputs(job, sha256(file.data).hexdigest(), mask)
        if cached_result:
            return cached_result
        if not is_exclusive and file.size[0] * file.size[1] > MAX_CONCURRENT_PIXELS:
            return JobResult(needs_exclusive_run=True)

        def separate_layers(pixels: np.ndarray, reflection: bool) -> Layers:
            settings = {"reflection": reflection, "mask": mask.values if mask else None, **self.settings}
            return run_on_main_thread(
                LayersRequest(PendingImage(pixels), partial(self.model.layers, **settings))
            )

        outputs, summary = process_file(
            file,
            job.input_path,
            separate_layers,
            output_types=job.output_paths,
            output_format=get_format(job.output_paths["clean"]) if job.changes_suffix else None,
            strip_private=self.strip_private,
            has_mask=mask is not None,
        )
        for output_type, key in missing_keys.items():
            path = job.output_paths[output_type]
            self.manifest.write_output(path, outputs[output_type], key, asdict(summary), [job.input_path])
        return JobResult(summary)

    def process_video_job(self, job: Job, info: "VideoInfo") -> JobResult:
        """Writes the missing outputs of the video `job`."""
        from ..video.processing import VideoJob, process_video

        mask = self.find_mask(job)
        missing_keys, cached_result = self.find_missing_outputs(job, hash_file(job.input_path), mask)
        if cached_result:
            return cached_result
        settings = self.settings
        with ExitStack() as stack:
            partial_paths = {}
            for output_type, path in job.output_paths.items():
                # A video takes long, so a file that is in the way is reported first.
                reject_existing(path, self.manifest.overwrite or output_type not in missing_keys)
                partial_paths[output_type] = stack.enter_context(create_partial_file(path, [job.input_path]))
            video_job = VideoJob(
                job.input_path,
                info,
                partial_paths,
                job.relative_path.suffix,
                lambda pixels, force: self.model.layers(
                    pixels, **settings | {"strength": 1, "force": force}, reflection=False
                ),
                None if settings.get("native") else settings.get("short_side") or self.model.short_side,
                settings["strength"],
                bool(settings.get("force") or mask),
                mask.values if mask else None,
                self.strip_private,
            )
            summary = process_video(video_job)
            for output_type, key in missing_keys.items():
                self.manifest.publish_output(
                    job.output_paths[output_type], partial_paths[output_type], key, asdict(summary)
                )
        return JobResult(summary)

    def try_video_job(self, job: Job, info: "VideoInfo | Exception") -> JobResult:
        """Runs `process_video_job` unless `info` is an error, and converts any error to a `JobResult`."""
        try:
            if isinstance(info, Exception):
                raise info
            return self.process_video_job(job, info)
        except Exception as error:
            return JobResult(error_message=describe_failure(job.input_path, error))

    def try_job(self, job: Job, run_on_main_thread: MainThreadCall, is_exclusive: bool = False) -> JobResult:
        """Runs `process_job`, and converts any exception to a failed `JobResult`."""
        try:
            return self.process_job(job, run_on_main_thread, is_exclusive)
        except Exception as error:
            return JobResult(
                error_message=describe_failure(job.input_path, error),
                needs_exclusive_run=not is_exclusive and is_out_of_memory(error),
            )

    def batch_requests(self, requests: Sequence[LayersRequest]) -> None:
        """Runs the networks on batches of the images of `requests`."""
        # With these settings, a batch would run networks whose outputs are not used.
        is_wasteful = any(self.settings.get(name) for name in ("native", "weights", "skip_below"))
        if is_wasteful or not self.model.is_batching_enabled:
            return
        try:
            self.model.run_batched_passes(
                [request.image for request in requests], self.settings.get("short_side")
            )
        except Exception as error:
            # An image without a pass runs at batch size 1, where an error fails only its own job.
            if not is_out_of_memory(error):
                warnings.warn(f"Some images run without batching: {error!r}", stacklevel=2)

    def run_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Runs `jobs` concurrently, then the deferred ones serially. Results are in the order of `jobs`."""
        max_threads = MAX_BATCHING_THREADS if self.model.is_batching_enabled else MAX_THREADS
        thread_count = min(max_threads, (os.cpu_count() or 1) + 1)
        indexed_results = map_with_main_thread(self.try_job, jobs, thread_count, self.batch_requests)
        result_by_index = dict(track_progress(indexed_results, "Cleaning", len(jobs)))
        results = [result_by_index[index] for index in range(len(jobs))]
        deferred_indices = [index for index, result in enumerate(results) if result.needs_exclusive_run]
        for index in track_progress(deferred_indices, "Large photos", len(deferred_indices)):
            results[index] = self.try_job(jobs[index], LayersRequest.__call__, is_exclusive=True)
        return results
