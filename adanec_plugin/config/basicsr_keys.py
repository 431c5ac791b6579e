"""Translates the keys of BasicSR's options files to the plugin's, and refuses those that it cannot honour.

`train.scheduler`, `use_rot`, `path.strict_load_g` and `path.param_key_g` are in the schema under those names.
"""

from collections.abc import Iterator
from typing import Any

from ..utils.errors import AdanecError, raise_if_any
from .base import ensure_list
from .data import TrainingDataOptions

Values = dict[str, Any]
LOSS_KEYS = ("pixel_opt", "perceptual_opt")
# (section, BasicSR's keys, the plugin's keys for the same setting). The later file or override wins.
ALTERNATIVES = [
    ("datasets.train", ["gt_size"], ["crop"]),
    ("datasets.train", ["use_hflip", "use_flip"], ["flip"]),
    ("datasets.train", ["use_rot"], ["turn"]),
    ("train", [*LOSS_KEYS], ["loss"]),
    ("train", ["scheduler"], ["lr_steps", "cosine"]),
    ("val", ["metrics"], ["metric"]),
]
# Keys that change no result, and are dropped.
IGNORED_KEYS = (
    *("dist_params", "find_unused_parameters", "val.pbar"),
    *(f"datasets.train.{key}" for key in ("name", "prefetch_mode", "num_prefetch_queue", "pin_memory")),
)
DATASET_HELP = (
    "describe the dataset under `sets`, as `{type: PairedImageDataset, dataroot_gt: ...}` or by `root`"
)
# Key -> (the value that the plugin behaves as, what to use instead of any other value).
UNSUPPORTED_KEYS: dict[str, tuple[Any, str]] = {
    "scale": (1, "the output has the size of the input; `short_side` sets the working size"),
    "datasets.train.use_shuffle": (True, "samples are always shuffled, by `manual_seed`"),
    "datasets.train.dataset_enlarge_ratio": (1, "use `sets.<name>.repeat` or `datasets.train.mix`"),
    "datasets.train.dataroot_gt": (None, DATASET_HELP),
    "datasets.train.dataroot_lq": (None, DATASET_HELP),
    "datasets.train.io_backend": ({"type": "disk"}, "use `adanec data pack` and `packed_root`"),
    "datasets.train.meta_info_file": (None, "use `sets.<name>.names`"),
    "datasets.train.mean": (None, "images are in [0, 1]; normalize them in `network_g`"),
    "datasets.train.std": (None, "images are in [0, 1]; normalize them in `network_g`"),
    "train.gan_opt": (None, "use `train.gan`, with `type` and `weight`"),
    "train.net_d_iters": (1, "use `train.gan.every`, the interval of the discriminator's updates"),
    "train.net_d_init_iters": (0, "use `train.gan.start_iter`"),
    "path.strict_load_d": (True, "`path.pretrain_network_d` loads a whole discriminator from its run"),
    "path.param_key_d": ("params", "`path.pretrain_network_d` loads a whole discriminator from its run"),
    "path.experiments_root": (None, "use `output_root`"),
    "path.results_root": (None, "use `output_root`"),
    "val.suffix": (None, "outputs have the names of their inputs, in a directory that `name` sets"),
}


def get_section(values: Values, path: str) -> Values:
    """Returns the dictionary at the dotted `path` of `values`, or a new empty one if there is none."""
    section: Any = values
    for key in filter(None, path.split(".")):
        section = section.get(key) if isinstance(section, dict) else None
    return section if isinstance(section, dict) else {}


def drop_overridden_keys(inherited: Values, block: Values) -> None:
    """Deletes from `inherited` the settings that `block` makes under their alternative names."""
    for path, basicsr_keys, plugin_keys in ALTERNATIVES:
        section = get_section(block, path)
        for keys, other_keys in (basicsr_keys, plugin_keys), (plugin_keys, basicsr_keys):
            # `false` disables only its own feature, unless the other keys are synonyms.
            is_synonym = plugin_keys == ["flip"]
            if any(section.get(key) or (is_synonym and key in section) for key in keys):
                for key in other_keys:
                    get_section(inherited, path).pop(key, None)


def find_key_errors(values: Values) -> Iterator[str]:
    """Removes `IGNORED_KEYS` and `UNSUPPORTED_KEYS` from `values`, and yields the errors in them."""
    for dotted_key in (*IGNORED_KEYS, *UNSUPPORTED_KEYS):
        path, _, key = dotted_key.rpartition(".")
        value = get_section(values, path).pop(key, None)
        if dotted_key in UNSUPPORTED_KEYS and value not in (None, UNSUPPORTED_KEYS[dotted_key][0]):
            yield f"BasicSR's {dotted_key}={value!r} is not supported: {UNSUPPORTED_KEYS[dotted_key][1]}."
    for path, basicsr_keys, plugin_keys in ALTERNATIVES:
        section = get_section(values, path)
        given_keys = [[key for key in keys if section.get(key)] for keys in (basicsr_keys, plugin_keys)]
        if all(given_keys):
            first, second = (f"{path}.{keys[0]}={section[keys[0]]!r}" for keys in given_keys)
            yield f"{first} and {second} set the same thing; remove one."


def translate_training_data(data_opt: Values) -> None:
    """Translates `gt_size` and the flip keys of `datasets.train`."""
    for key in ("use_flip", "use_hflip"):
        if (flip := data_opt.pop(key, None)) is not None:
            if not isinstance(flip, bool):
                raise AdanecError(f"datasets.train.{key} must be true or false, not {flip!r}.")
            data_opt["flip"] = flip
    if (gt_size := data_opt.pop("gt_size", None)) is None:
        return
    if type(gt_size) is not int or gt_size < 1:
        raise AdanecError(f"datasets.train.gt_size must be a positive integer, not {gt_size!r}.")
    data_opt["crop"] = gt_size
    # Any size that fits the images is valid in BasicSR, so the range of the random scale must include it.
    short_sides = data_opt.get("short_side", TrainingDataOptions.model_fields["short_side"].default)
    data_opt["short_side"] = [
        max(side, gt_size) if isinstance(side, int) else side for side in ensure_list(short_sides)
    ]


def translate_losses(train_opt: Values, batch_size: Any) -> None:
    """Translates `LOSS_KEYS` to `train.loss`, which averages each loss over the `batch_size` samples."""
    losses = []
    for key in LOSS_KEYS:
        if not (loss_opt := train_opt.pop(key, None)):
            continue
        if not (isinstance(loss_opt, dict) and "type" in loss_opt):
            raise AdanecError(f"train.{key} needs a `type`, such as L1Loss, but is {loss_opt!r}.")
        reduction = loss_opt.get("reduction", "mean")
        if reduction not in ("mean", "sum"):
            raise AdanecError(f"train.{key}.reduction must be mean or sum, not {reduction!r}.")
        losses.append(loss_opt | ({"weight": batch_size} if reduction == "sum" else {}))
    if losses:
        train_opt["loss"] = losses


def translate_test(values: Values, metrics: Any) -> None:
    """Fills in `test` from the keys that BasicSR's tests read: the pretrained network and `val.metrics`."""
    defaults = {"metrics": metrics}
    # In options that also train, the pretrained network is only the starting point.
    if not values.get("train"):
        defaults["model"] = get_section(values, "path").get("pretrain_network_g")
    if given_defaults := {key: value for key, value in defaults.items() if value}:
        values["test"] = given_defaults | get_section(values, "test")


def translate_basicsr_keys(values: Values, is_train: bool) -> None:
    """Translates the merged options `values` of one stage in place."""
    raise_if_any(find_key_errors(values), "The options are invalid:")
    data_opt = get_section(values, "datasets.train")
    translate_training_data(data_opt)
    translate_losses(get_section(values, "train"), data_opt.get("batch_size_per_gpu", 1))
    logger_opt = get_section(values, "logger")
    if not get_section(logger_opt, "wandb").get("project", True):
        logger_opt["wandb"] = None
    val_opt = get_section(values, "val")
    metrics = val_opt.pop("metrics", None)
    if not is_train:
        translate_test(values, metrics)
    elif metrics:
        val_opt["metric"] = metrics
