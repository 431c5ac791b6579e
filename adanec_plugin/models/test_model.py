"""Evaluates a model and its baselines on the test sets."""

from functools import partial
from typing import Any

import numpy as np
import torch
from basicsr.models.base_model import BaseModel

from ..data.base_dataset import ReflectionDataset
from ..data.samples import Sample
from ..ensemble.router import average_weight_maps
from ..evaluation.comparison import Comparison
from ..evaluation.html_report import encode_thumbnail
from ..evaluation.output_directory import OutputDirectory, read_scored_image
from ..evaluation.records import ImageResult, Results, build_set_result
from ..evaluation.results import print_results, write_results
from ..evaluation.sharding import map_samples
from ..inference.files.processing import compute_written_pixels
from ..inference.remover import Remover
from ..metrics import compute_metrics
from ..metrics.builder import build_metrics, compute_scores, get_directions
from ..photo_io.pixels import from_batch, to_batch, to_float
from ..photo_io.protocols import quantize_for_scoring
from ..photo_io.writing import write_image
from ..registry import MODELS
from ..runs import processes
from ..runs.run import Run
from ..utils.devices import configure_kernels
from ..utils.errors import AdanecError, format_names, raise_if_any

THUMBNAIL_ROWS = ("joint", "network", "of", "ni", "remove")


@MODELS.register
class AdanecTestModel(BaseModel):
    """Scores `net_g` and its baselines, and writes the report. Each compared method is a row of its table.

    Args:
        opt: BasicSR's options dict. `test.model` is the model file of `net_g`, `test.metrics` lists the
            metrics, and each `datasets.test_<set>` is a test set.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        super().__init__(opt)
        self.run = Run.from_basicsr_options(opt)
        self.device = self.run.device
        configure_kernels(self.device, deterministic=True)
        self.comparison = Comparison(self.run.options, self.device)
        self.test_opt = self.comparison.test
        self.net_g = self.comparison.model
        self.metrics = build_metrics(self.test_opt.metrics, self.run.device)
        self.remover = (
            Remover(self.net_g, device=self.device, precision="float32")
            if "remove" in self.comparison.rows
            else None
        )
        self.results = Results(self.run.options.name, self.net_g.choices, {}, self.comparison.notes)
        self.results.quotes = self.test_opt.quote
        self.results.better = get_directions(self.metrics)
        self.results.routed = bool(self.net_g.metadata.router)
        self.output_directories = {
            dataset.name: self.open_output_directories(dataset) for dataset in self.run.scored_sets
        }

    def open_output_directories(self, dataset: ReflectionDataset) -> dict[str, OutputDirectory]:
        """Opens other methods' precomputed outputs for `dataset`, by row. Raises if an image is missing."""
        sample_names = [dataset.get_sample_name(index) for index in range(len(dataset))]
        output_directories = {}
        for row, root in self.comparison.directories.items():
            path = root / dataset.name
            # With a single test set, the subdirectory is optional.
            if len(self.run.scored_sets) == 1 and not path.is_dir():
                path = root
            output_directories[row] = OutputDirectory(path, set(sample_names))
        errors: list[str] = []
        for output_directory in output_directories.values():
            errors += output_directory.find_errors(sample_names)
        raise_if_any(errors, "Outputs are missing:")
        return output_directories

    def compute_router_weights(self, sample: Sample, _index: int) -> list[float]:
        """Returns the router's weight for each choice on `sample`, averaged over the image."""
        lq = to_batch(sample.lq).to(self.device)
        return average_weight_maps(self.net_g.run(lq).compute_weights())[0].tolist()

    def compute_outputs(self, sample: Sample) -> tuple[dict[str, np.ndarray], list[float]]:
        """Returns the (H, W, 3) output for `sample` of each computed row, and the router's weights."""
        gt = None if sample.gt is None else to_batch(sample.gt).to(self.device)
        lq = to_batch(sample.lq).to(self.device)
        outputs, weights = self.comparison.compute_outputs(lq, gt)
        images: dict[str, np.ndarray] = {}
        best_psnr = -np.inf
        for row, output in outputs:
            image = from_batch(output)
            if not np.isfinite(image).all():
                raise AdanecError(f"The output '{row}' is not finite.")
            # The oracle row has several candidates, and keeps the one with the highest PSNR.
            if row == "oracle" and sample.gt is not None:
                psnr = compute_metrics(image, sample.gt, ["psnr"])["psnr"]
                if psnr <= best_psnr:
                    continue
                best_psnr = psnr
            images[row] = image
        return images, weights

    def score_sample(self, dataset: ReflectionDataset, sample: Sample, index: int) -> ImageResult:
        """Scores every row on `sample`, which is `dataset[index]`, and saves the outputs if required."""
        resized_rows = []
        scores = {}
        try:
            images, weights = self.compute_outputs(sample)
            if self.remover:
                pixels = compute_written_pixels(
                    dataset.open_file(index),
                    self.remover.bind_settings(self_ensemble=self.test_opt.self_ensemble),
                )
                images["remove"] = to_float(pixels)
            for row, directory in self.output_directories[dataset.name].items():
                images[row], was_resized = read_scored_image(
                    directory.get_path(sample.name), sample.lq, dataset.scoring
                )
                if was_resized:
                    resized_rows.append(row)
            for row, image in images.items():
                output = quantize_for_scoring(image, dataset.scoring)
                if row_scores := compute_scores(self.metrics, output, sample.gt):
                    scores[row] = row_scores
        except AdanecError as error:
            raise AdanecError(f"{dataset.name}/{sample.name}: {error}") from None

        # Without ground truth, the output images are the main result.
        if self.run.options.val.save_img or sample.gt is None:
            visualization_directory = self.run.directory.path / "visualization" / dataset.name
            for row in images.keys() - {"input"}:
                write_image(visualization_directory / row / f"{sample.name}.png", images[row])

        result = ImageResult(
            sample.name,
            list(sample.lq.shape[:2]),
            weights,
            scores,
            photo=dataset.get_source_id(index),
            resized=resized_rows,
        )
        thumbnail_indices = np.linspace(0, len(dataset) - 1, self.test_opt.pictures).round()
        if index in thumbnail_indices:
            outputs = {row: images.get(row) for row in (*THUMBNAIL_ROWS, *self.test_opt.others)}
            report_images = {"input": sample.lq, **outputs, "truth": sample.gt}
            result.pictures = {
                row: encode_thumbnail(image) for row, image in report_images.items() if image is not None
            }
        return result

    @torch.no_grad()
    def validation(
        self, dataloader: Any, current_iter: object, tb_logger: Any, save_img: bool = False
    ) -> None:
        """Scores one test set, and writes the report after the last.

        It indexes `dataloader.dataset` directly, so that the samples can be sharded over the ranks.
        """
        dataset: ReflectionDataset = dataloader.dataset
        domain_weights = None
        if self.comparison.needs_domain_weights:
            sample_weights = map_samples(dataset, self.compute_router_weights)
            domain_weights = np.mean(sample_weights, 0).tolist() if sample_weights else None
        self.comparison.start_dataset(domain_weights)
        image_results = map_samples(dataset, partial(self.score_sample, dataset))
        self.results.sets[dataset.name] = build_set_result(image_results, dataset.scoring)
        computed_metrics = next(iter(image_results[0].scores.values()), {}) if image_results else self.metrics
        if skipped_metrics := [name for name in self.metrics if name not in computed_metrics]:
            self.results.notes.append(
                f"{dataset.name} has no ground truth, so it has no {format_names(skipped_metrics)}. "
                "test.metrics also takes metrics that need none, such as niqe."
            )
        if len(self.results.sets) == len(self.run.scored_sets):
            processes.run_on_rank_zero(lambda: write_results(self.results, self.run.directory.path))
            processes.run_on_rank_zero(lambda: print_results(self.run.directory.path))
