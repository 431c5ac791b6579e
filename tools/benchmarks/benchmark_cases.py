"""What the benchmark times. Each function builds one workload, from a directory of seeded checkpoints."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from baseline import Baseline
from torch import Tensor

from adanec_plugin import acceleration
from adanec_plugin.config.reading import read_stages
from adanec_plugin.data.samples import Batch, Sample
from adanec_plugin.ensemble.ensemble import Ensemble
from adanec_plugin.inference.remover import Remover
from adanec_plugin.metrics import compute_metrics
from adanec_plugin.photo_io.pixels import from_batch
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.registry import MODELS
from adanec_plugin.runs.run import Run
from adanec_plugin.weights.sources import extract_expert, open_model

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/reference"))
seeded: Any = __import__("seeded")
Workload = Callable[[], Any]
ADANEC = "adanec_errnet.pt"


@dataclass
class BenchmarkSetting:
    files: Path
    device: torch.device
    size: tuple[int, int]

    def load_model(self, *names: str) -> Ensemble:
        return open_model(
            [self.files / name for name in names], PriorCache({"vgg19": self.files / "vgg19.pth"})
        )

    def generate_image(self, name: str = "input") -> Tensor:
        return seeded.image(name, *self.size).to(self.device)


def build_large_convolution(setting: BenchmarkSetting) -> Workload:
    layer = torch.nn.Conv2d(512, 512, 3, padding=1, device=setting.device).requires_grad_(False)
    layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return partial(layer, torch.rand(1, *setting.size, 512, device=setting.device).permute(0, 3, 1, 2))


def build_baseline(job: str, setting: BenchmarkSetting) -> Workload:
    """On a GPU, it has cuDNN's autotuning and PyTorch's default TF32, as the authors' program does."""
    torch.backends.cudnn.benchmark = True
    images = (
        [setting.generate_image(), setting.generate_image("transmission")]
        if job == "step"
        else [setting.generate_image()]
    )
    return partial(getattr(Baseline(setting.load_model(ADANEC).to(setting.device)), f"run_{job}"), *images)


def build_inference(files: list[str], setting: BenchmarkSetting, **settings: Any) -> Workload:
    return partial(
        Remover(setting.load_model(*files), device=setting.device, **settings), setting.generate_image()
    )


def build_image_level_ni(setting: BenchmarkSetting) -> Workload:
    """As for a new photo, the experts are merged afresh each time."""
    model, photo = Remover(setting.load_model(ADANEC), "ni", setting.device), setting.generate_image()
    return lambda: (model.merged.clear(), model(photo))[1]  # type: ignore[func-returns-value]


def build_merged_ni(setting: BenchmarkSetting) -> Workload:
    model = setting.load_model(ADANEC)
    return partial(
        Remover(extract_expert(model, model.choices[0]), device=setting.device), setting.generate_image()
    )


def build_training_step(
    options: str, overrides: list[str], setting: BenchmarkSetting, tuned: bool = True
) -> Workload:
    """One update, without the loading of its batch. `overrides` may name the directory of `{files}`."""
    __import__("basicsr")
    if not tuned:
        acceleration.FAST_LAYERS.clear()
    overrides = [override.replace("{files}", str(setting.files)) for override in overrides]
    [stage] = read_stages(options, overrides)
    run = Run(stage, None, setting.device, [], [])  # type: ignore[arg-type]
    model = MODELS.get(run.options.model_type)({"run": run, "num_gpu": 0, "is_train": True})
    sample = Sample(
        "seeded",
        from_batch(setting.generate_image()),
        from_batch(setting.generate_image("transmission")),
        domain="syn_ceil",
    )
    batch = Batch.from_samples([sample] * run.options.training_data.batch_size_per_gpu)
    return lambda: (model.feed_data(batch), model.optimize_parameters(model.iteration + 1))


def build_metrics(setting: BenchmarkSetting, tuned: bool = True) -> Workload:
    output, gt = from_batch(setting.generate_image()), from_batch(setting.generate_image("transmission"))
    if tuned:
        return partial(compute_metrics, output, gt)
    return partial(__import__("plain_metrics").plain_metrics, output * 255, gt * 255)
