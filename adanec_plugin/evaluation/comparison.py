"""Computes the output of each row of the main table for one image. The fusion rows share expert outputs."""

from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ..acceleration import accelerate
from ..config.options import Options, get_prior_files
from ..config.testing import Row
from ..ensemble.expert import Expert
from ..ensemble.flips import FLIP_AXES, average_flips
from ..ensemble.interpolation import find_interpolation_error, interpolate_experts
from ..ensemble.prediction import Prediction
from ..ensemble.router import average_weight_maps, drop_small_weights
from ..priors.cache import PriorCache
from ..utils.errors import AdanecError, format_names
from ..weights.sources import hash_experts, open_model

RESERVED_ROW_NAMES = {*get_args(Row), "network", "of_fixed", "ni_fixed", "of_skip"}


def find_oracle_weights(outputs: Sequence[Tensor], gt: Tensor) -> list[list[float]]:
    """Finds the convex combinations of the 1×3×H×W `outputs` that best approximate `gt`.

    Returns:
        The weights with the least squared error, then those with the channels reweighted as in PSNR.
    """
    errors = torch.stack([(output - gt)[0].flatten(1) for output in outputs], 1).cpu().double()
    channel_grams = (errors @ errors.mT).numpy() / errors.shape[2]
    solutions = []
    channel_weights = np.ones(3)
    for _ in range(3):
        gram = np.tensordot(channel_weights, channel_grams, 1)
        eigenvalues, eigenvectors = np.linalg.eigh(gram / max(gram.trace(), 1e-30))
        # Non-negative least squares with a last row for the sum. Its normalized solution is the convex one.
        system = np.vstack([np.sqrt(eigenvalues.clip(0))[:, None] * eigenvectors.T, np.ones(len(gram))])
        weights = nnls(system, np.eye(len(system))[-1])[0]
        weights = weights / weights.sum()
        solutions.append(weights)
        channel_weights = 1 / (channel_grams @ weights @ weights + 1e-6)
    return [solutions[0].tolist(), solutions[-1].tolist()]


class Comparison:
    """The tested model and the methods that it is compared with. Each method is a row of the main table.

    Args:
        options: Options with a `test` section.
        device: The device that the models run on.
    """

    def __init__(self, options: Options, device: torch.device) -> None:
        assert options.test
        self.test = test = options.test
        prior_cache = PriorCache(get_prior_files(options))
        self.model = open_model(test.model, prior_cache, options.network_g, path_opt=options.path)
        # Row name -> a directory of precomputed outputs.
        self.directories = {name: paths[0] for name, paths in test.others.items() if paths[0].is_dir()}
        self.other_models = {
            name: open_model(paths, prior_cache)
            for name, paths in test.others.items()
            if name not in self.directories
        }
        reserved_names = [
            name for name in test.others if name in RESERVED_ROW_NAMES or name.startswith("expert_")
        ]
        if reserved_names:
            raise AdanecError(f"test.others uses reserved row names: {format_names(reserved_names)}.")
        if test.joint and (test.rows is None or "joint" in test.rows):
            self.other_models = {"joint": open_model(test.joint, prior_cache)} | self.other_models
        expert_digests = hash_experts(self.model) if self.other_models else []
        self.rows_with_same_experts = {
            name for name, model in self.other_models.items() if hash_experts(model) == expert_digests
        }
        self.fixed_weights = None if test.weights is None else self.model.normalize_weights(test.weights)
        self.interpolation_error = find_interpolation_error(self.model)
        self.rows, self.notes = self.select_rows()
        for model in (self.model, *self.other_models.values()):
            accelerate(model.requires_grad_(False), device)
        # Row name -> (interpolated network, its weights).
        self.interpolated_networks: dict[str, tuple[Expert, list[float]]] = {}

    def select_rows(self) -> tuple[set[str], list[str]]:
        """Returns the rows to compute, and notes on the default rows that the model does not support.

        Raises AdanecError if `test.rows` lists an unsupported row.
        """
        router = self.model.router
        error_by_row = {}
        if self.interpolation_error:
            error_by_row["ni"] = error_by_row["ni_domain"] = self.interpolation_error
        if router.spatial or router.reads_outputs:
            error_by_row["of_domain"] = (
                "This model's router weighs each photo's own outputs, so it has no domain level."
            )
        for row in self.test.rows or ():
            if row in error_by_row:
                raise AdanecError(error_by_row[row])
            if row == "joint" and not self.test.joint:
                raise AdanecError("The row 'joint' needs the option test.joint.")
            if row == "fixed" and not self.fixed_weights:
                raise AdanecError("The row 'fixed' needs the option test.weights.")
        default_rows = set(get_args(Row)) - {"remove"}
        rows = set(self.test.rows or default_rows) - error_by_row.keys()
        if len(self.model.experts) == 1:
            return (rows & {"input", "remove"}) | {"network"}, []
        notes = [] if self.test.rows else list(dict.fromkeys(error_by_row.values()))
        return rows, notes

    @property
    def needs_domain_weights(self) -> bool:
        return bool(self.rows & {"of_domain", "ni_domain"})

    def start_dataset(self, domain_weights: list[float] | None) -> None:
        """Starts a dataset, and interpolates once the networks whose weights are constant within it."""
        self.domain_weights = domain_weights
        self.interpolated_networks = {}
        if domain_weights and "ni_domain" in self.rows:
            net_g = interpolate_experts(self.model.experts, domain_weights)
            self.interpolated_networks["ni_domain"] = (net_g, domain_weights)
        if self.fixed_weights and "fixed" in self.rows and not self.interpolation_error:
            net_g = interpolate_experts(self.model.experts, self.fixed_weights)
            self.interpolated_networks["ni_fixed"] = (net_g, self.fixed_weights)

    def compute_outputs(
        self, lq: Tensor, gt: Tensor | None
    ) -> tuple[Iterator[tuple[str, Tensor]], list[float]]:
        """Returns what `run_rows` does, with each output averaged over the flips if `test.self_ensemble`."""
        outputs, weights = self.run_rows(lq, gt)
        if not self.test.self_ensemble:
            return outputs, weights
        flipped_outputs = {
            axes: self.run_rows(lq.flip(axes), None if gt is None else gt.flip(axes))[0] for axes in FLIP_AXES
        }

        def average_output(output: Tensor) -> Tensor:
            # Each iterator yields the same rows in the same order.
            prediction = average_flips(
                lq, Prediction(output), lambda axes: Prediction(next(flipped_outputs[axes])[1])
            )
            return prediction.transmission

        return ((row, average_output(output)) for row, output in outputs), weights

    def run_rows(self, lq: Tensor, gt: Tensor | None) -> tuple[Iterator[tuple[str, Tensor]], list[float]]:
        """Runs every row on the 1×3×H×W `lq`. Only the row "oracle" uses `gt`.

        Returns:
            A lazy iterator of (row name, 1×3×H×W output), and the router's weights. The iterator yields
            "oracle" once for each candidate, of which the caller keeps the best.
        """
        model = self.model
        rows = self.rows
        ensemble_pass = model.run(lq)
        weight_maps = ensemble_pass.compute_weights()
        image_weights = average_weight_maps(weight_maps)[0].tolist()

        def fuse_outputs(weights: Tensor | list[float]) -> Tensor:
            if not isinstance(weights, Tensor):
                weights = lq.new_tensor([weights])
            return ensemble_pass.fuse_outputs(weights).transmission

        def run_interpolated(net_g: Expert, weights: list[float]) -> Tensor:
            return ensemble_pass.predict_interpolated(net_g, weights).transmission

        def generate_outputs() -> Iterator[tuple[str, Tensor]]:
            if "input" in rows:
                yield "input", lq
            for name, other_model in self.other_models.items():
                other_pass = other_model.run(lq)
                if name in self.rows_with_same_experts:
                    other_pass.predictions = ensemble_pass.predictions
                yield name, other_pass.fuse_outputs().transmission
            if "network" in rows:
                yield "network", ensemble_pass.get_prediction(0).transmission
            if "experts" in rows:
                for index, domain in enumerate(model.metadata.domains):
                    yield f"expert_{domain}", ensemble_pass.get_prediction(index).transmission

            expert_count = len(model.experts)
            equal_weights = [1 / expert_count] * expert_count
            if model.router.keeps_input:
                equal_weights.append(0.0)
            if "avg" in rows:
                yield "avg", fuse_outputs(equal_weights)
            if "of" in rows:
                yield "of", fuse_outputs(weight_maps)
            if "of_domain" in rows and self.domain_weights is not None:
                yield "of_domain", fuse_outputs(self.domain_weights)
            if "fixed" in rows and self.fixed_weights is not None:
                yield "of_fixed", fuse_outputs(self.fixed_weights)
            if self.test.skip_below:
                yield "of_skip", fuse_outputs(drop_small_weights(weight_maps, self.test.skip_below))

            if "ni" in rows:
                yield "ni", run_interpolated(interpolate_experts(model.experts, image_weights), image_weights)
            for row, (net_g, weights) in self.interpolated_networks.items():
                yield row, run_interpolated(net_g, weights)

            if "oracle" in rows and gt is not None:
                outputs = [ensemble_pass.get_prediction(i).transmission for i in range(len(image_weights))]
                oracle_weights = find_oracle_weights(outputs, gt)
                one_hot_weights = torch.eye(len(outputs)).tolist()
                # Clipping can favor weights other than the optimum, so those of other rows are tried too.
                for weights in (*oracle_weights, equal_weights, image_weights, *one_hot_weights):
                    yield "oracle", fuse_outputs(weights)

        return generate_outputs(), image_weights
