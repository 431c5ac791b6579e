"""Builds a stage's datasets, through option dictionaries in the format of BasicSR's `build_dataset`."""

from typing import Any

from ..config.data import AnySetOptions, SetOptions
from ..config.options import Options
from ..registry import DATASETS
from ..utils.errors import AdanecError
from .base_dataset import ReflectionDataset
from .paired_dataset import PairedReflectionDataset
from .registered_dataset import RegisteredReflectionDataset
from .synthetic_dataset import SyntheticReflectionDataset


def build_dataset_entry(name: str, settings: AnySetOptions, phase: str) -> dict[str, Any]:
    """Converts one entry of `sets` to BasicSR's dataset options. `phase` is train, val or test."""
    dataset_class: type[ReflectionDataset] = RegisteredReflectionDataset
    if isinstance(settings, SetOptions):
        dataset_class = SyntheticReflectionDataset if settings.synthesis else PairedReflectionDataset
    return {
        "name": name,
        "type": dataset_class.__name__,
        "phase": phase,
        "set": settings.model_dump(mode="json"),
    }


def build_dataset_options(options: Options, name: str, phase: str) -> dict[str, Any]:
    """Returns the dataset options of the set `name`, with the `split` or `scoring` options of `phase`."""
    entry = build_dataset_entry(name, options.locate_set(name), phase)
    if phase == "train":
        return entry | {"split": options.training_data.split}
    return entry | {"scoring": options.scored_sets[name].model_dump(mode="json")}


def build_dataset(opt: dict[str, Any]) -> ReflectionDataset:
    """Instantiates the registered dataset class `opt["type"]`."""
    return DATASETS.get(opt["type"])(opt)


def list_dataset_options(options: Options) -> list[dict[str, Any]]:
    """Returns the options of every dataset of a stage, with the training sets first."""
    train_names = options.training_data.set_names if options.is_train else []
    train_entries = [build_dataset_options(options, name, "train") for name in train_names]
    phase = "val" if options.is_train else "test"
    return train_entries + [build_dataset_options(options, name, phase) for name in options.scored_sets]


def try_build_dataset(opt: dict[str, Any]) -> ReflectionDataset | AdanecError:
    """Builds and checks a dataset. Returns an error instead of raising it, so that callers can list all."""
    try:
        dataset = build_dataset(opt)
        dataset.check_images(training=opt["phase"] != "test")
    except AdanecError as error:
        return error
    return dataset
