"""Adds an expert for a user's own pairs to a model, through the ordinary training stages."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from ..archs.prior_router_arch import ExtendedRouter
from ..checkpoints.downloads import OFFLINE_HELP
from ..checkpoints.state_dicts import select_prefix
from ..config.base import validate_directory_name
from ..config.data import SetOptions
from ..config.options import Options
from ..config.package_paths import STARTER_PATH
from ..config.reading import read_stages
from ..data.base_dataset import ReflectionDataset
from ..data.builder import build_dataset_entry, try_build_dataset
from ..ensemble.ensemble import INPUT_CHOICE, Ensemble, EnsembleMetadata
from ..inference.remover import Remover
from ..metrics import compute_metrics
from ..photo_io.pixels import from_batch, limit_short_side, to_batch
from ..priors.cache import PriorCache
from ..utils.errors import AdanecError
from ..utils.files import hash_file, hash_value
from ..utils.progress import track_progress
from ..weights.model_file import load_model, read_header, save_model
from ..weights.published import resolve_checkpoint_path
from ..weights.sources import extract_expert, open_model
from .pipeline import run_stages

MIN_PAIRS = 3
MAX_COMPARED_PAIRS = 24
TRAINING_FRACTION = 0.8
# The set of ground-truth images in options/_base_/adapt.yml.
CLEAN_SET_NAME = "without_glass"
# For a model without a working size.
DEFAULT_SHORT_SIDE = 256
CROP_SIZE = 160
BATCH_SIZE = 4


@dataclass
class AdaptationReport:
    """The result of `adapt_model` on the held-out pairs."""

    domain: str
    # Pair name -> the PSNR of the input, of the original model and of the adapted model.
    scores: dict[str, tuple[float, ...]]
    # The number of pairs for which the new expert's weight exceeds 0.5.
    routed_count: int

    @property
    def means(self) -> list[float]:
        return [fmean(column) for column in zip(*self.scores.values())]


def open_pairs(directory: Path, split: tuple[float, float] = (0, 1)) -> ReflectionDataset:
    """Returns the `split` of the pairs in `directory`."""
    entry = build_dataset_entry(directory.resolve().name, SetOptions(root=[directory], split=split), "train")
    dataset = try_build_dataset(entry)
    if isinstance(dataset, AdanecError):
        raise AdanecError(f"{dataset} `adapt` needs pairs, such as input/1.jpg with gt/1.jpg.")
    return dataset


def choose_domain_name(requested_name: str | None, directory: Path, domains: list[str]) -> str:
    """Returns `requested_name`, or else the name of `directory`, numbered if `domains` already has it."""
    used_names = [*domains, INPUT_CHOICE, CLEAN_SET_NAME]
    if requested_name in used_names or "$" in (requested_name or ""):
        raise AdanecError(f"--name '{requested_name}' is taken, or contains a $; choose another.")
    stem = directory.resolve().name.replace("$", "_")
    candidates = (requested_name or stem, *(f"{stem}{number}" for number in range(2, len(used_names) + 2)))
    try:
        return validate_directory_name(next(name for name in candidates if name not in used_names))
    except ValueError as error:
        raise AdanecError(f"{error}; choose another --name.") from None


def compute_psnr(output: np.ndarray, gt: Any) -> float:
    """Returns the PSNR of the H×W×3 `output` against `gt`, in dB."""
    return compute_metrics(output, gt, ["psnr"])["psnr"]


@torch.no_grad()
def find_best_expert(model: Remover, pairs: ReflectionDataset) -> str:
    """Returns the name of the expert with the highest mean PSNR on a sample of `pairs`."""
    expert_count = len(model.ensemble.experts)
    if expert_count == 1:
        return model.domains[0]
    short_side = model.short_side or DEFAULT_SHORT_SIDE
    pair_count = min(len(pairs), MAX_COMPARED_PAIRS)
    psnr_sums = np.zeros(expert_count)
    for number in track_progress(range(pair_count), "Comparing the experts", pair_count):
        sample = pairs[number * len(pairs) // pair_count]
        assert sample.gt is not None
        lq = to_batch(limit_short_side(sample.lq, short_side)).to(model.device)
        gt = limit_short_side(sample.gt, short_side)
        ensemble_pass = model.ensemble.run(lq, is_downsampled=True)
        for index in range(expert_count):
            psnr_sums[index] += compute_psnr(from_batch(ensemble_pass.get_prediction(index).transmission), gt)
    return model.domains[int(psnr_sums.argmax())]


def build_extended_router(
    original: Ensemble, prior_cache: PriorCache
) -> tuple[ExtendedRouter, dict[str, Any]]:
    """Returns an untrained router over the `original` one and one more expert, and its options.

    It normalizes features by the statistics of the starter's router, which cover thousands of photos.
    """
    arguments = {
        "base": original.metadata.router,
        "priors": (read_header(STARTER_PATH).router or {})["priors"],
    }
    router = ExtendedRouter(len(original.experts) + 1, **arguments)
    router.summary.load_state_dict(select_prefix("router.summary.", load_file(STARTER_PATH)))
    router.base.load_state_dict(original.router.state_dict())
    for name, taps in original.router.priors.items():
        router.base.priors[name].assigned_prior = taps.prior
    try:
        # The starter's prior may have adapters, which only the starter's file stores.
        cached_options = [prior.options for prior in prior_cache.priors]
        if any(taps.options not in cached_options for taps in router.summary_priors.values()):
            load_model(STARTER_PATH, prior_cache)
        prior_cache.assign_priors(router.priors.values())
    except AdanecError as error:
        raise AdanecError(
            "`adapt` recognizes your photos by the starter's priors. Run it once with a connection, "
            f"or adapt a model that holds them. {str(error).removesuffix(OFFLINE_HELP)}"
        ) from None
    return router, {"type": ExtendedRouter.__name__, **arguments}


def train_stage(stage_name: str, overrides: dict[str, Any]) -> Path:
    """Runs options/_base_/adapt_`stage_name`.yml with `overrides`, and returns the model file's path."""
    entries = [
        f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in overrides.items()
    ]
    [options] = read_stages(f"$options/_base_/adapt_{stage_name}.yml", entries)
    assert isinstance(options, Options)
    run_stages([options], redo=True)
    return options.directory / options.result_file


def choose_crop_options(model: Ensemble) -> dict[str, Any]:
    """Returns `crop` and `short_side` for fine-tuning the only expert of `model` near its working size."""
    [expert] = model.experts
    short_side = model.metadata.short_side or DEFAULT_SHORT_SIDE
    min_crop = max(min(CROP_SIZE, short_side), expert.smallest_side)
    crop = math.ceil(min_crop / expert.side_multiple) * expert.side_multiple
    return {"crop": crop, "short_side": [max(crop, short_side * 7 // 8), max(crop, short_side * 9 // 8)]}


def compare_models(
    original: Remover, adapted: Remover, pairs: ReflectionDataset, domain: str
) -> AdaptationReport:
    """Scores both models on `pairs`, and counts the pairs that `adapted` routes to `domain`."""
    report = AdaptationReport(domain, {}, 0)
    for index in track_progress(range(len(pairs)), "Scoring", len(pairs)):
        sample = pairs[index]
        layers = adapted.layers(sample.lq, reflection=False)
        outputs = sample.lq, original.remove(sample.lq), layers.transmission
        report.scores[sample.name] = tuple(compute_psnr(output, sample.gt) for output in outputs)
        if layers.weights[domain] > 0.5:
            report.routed_count += 1
    return report


def adapt_model(
    pairs_directory: Path, model_path: Path, output_path: Path, name: str | None, steps: int
) -> AdaptationReport:
    """Fine-tunes the best expert on a user's pairs, and adds it to the model under an extended router.

    Intermediate runs are in a hidden directory beside `output_path`, so the same command resumes.

    Args:
        pairs_directory: The pairs, in any layout.
        model_path: The model to extend. Its experts and its router are not changed.
        output_path: The model file to write.
        name: The new expert's name; by default that of `pairs_directory`.
        steps: The number of fine-tuning iterations.
    """
    pair_count = len(open_pairs(pairs_directory))
    if pair_count < MIN_PAIRS:
        raise AdanecError(
            f"{pairs_directory} has {pair_count} pairs; `adapt` needs {MIN_PAIRS}, and 20 are better."
        )
    training_pairs = open_pairs(pairs_directory, (0, TRAINING_FRACTION))
    held_out_pairs = open_pairs(pairs_directory, (TRAINING_FRACTION, 1))
    prior_cache = PriorCache()
    original = Remover(open_model([model_path], prior_cache), device=None, precision="float32")
    domain = choose_domain_name(name, pairs_directory, original.domains)
    router, router_options = build_extended_router(original.ensemble, prior_cache)

    digest = hash_value([hash_file(resolve_checkpoint_path(model_path)), domain])
    work_directory = output_path.with_name(f".{output_path.name}.{digest[:8]}.adapting")
    initial_path = work_directory / "start.safetensors"
    extended_path = work_directory / "extended.safetensors"
    variables = {"domain": domain, "pairs": pairs_directory, "start": initial_path, "extended": extended_path}
    overrides = {"output_root": work_directory, "variables": variables}
    batch_options = {"batch_size_per_gpu": min(BATCH_SIZE, len(training_pairs))}

    initial = extract_expert(original.ensemble, find_best_expert(original, training_pairs))
    save_model(initial, initial_path)
    data_options = choose_crop_options(initial) | batch_options
    expert_path = train_stage(
        "expert", overrides | {"datasets:train": data_options, "train:total_iter": steps}
    )
    fine_tuned = load_model(expert_path, prior_cache)

    metadata = EnsembleMetadata(
        [*original.ensemble.metadata.experts, *fine_tuned.metadata.experts],
        router_options,
        {"adapted": original.ensemble.metadata.provenance, "expert": fine_tuned.metadata.provenance},
    )
    experts = [*original.ensemble.experts, *fine_tuned.experts]
    save_model(Ensemble(metadata, experts, router, prior_cache), extended_path)
    short_side = metadata.short_side or DEFAULT_SHORT_SIDE
    data_options = {"crop": short_side, "short_side": [short_side, short_side]} | batch_options
    routed_path = train_stage(
        "router", overrides | {"datasets:train": data_options, "router": router_options}
    )

    adapted = Remover(load_model(routed_path, prior_cache), device=None, precision="float32")
    report = compare_models(original, adapted, held_out_pairs, domain)
    save_model(adapted.ensemble, output_path)
    shutil.rmtree(work_directory)
    return report
