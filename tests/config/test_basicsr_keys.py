"""BasicSR's option keys mean what they mean there. Expected values come from BasicSR and PyTorch."""

import numpy as np
import pytest
import torch
from basicsr.models.base_model import BaseModel
from helpers import build_tiny_ensemble, generate_photo, have_same_weights
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from adanec_plugin import AdanecError
from adanec_plugin.config.data import TrainingDataOptions
from adanec_plugin.config.reading import read_stages
from adanec_plugin.config.training import TrainingOptions
from adanec_plugin.data.transforms import augment_images
from adanec_plugin.training.schedulers import LearningRateSchedule

QUICK = "train:gan=null", "train:total_iter=2"
SCHEDULERS = [
    {"type": "MultiStepLR", "milestones": [4, 9], "gamma": 0.5},
    {"type": "MultiStepRestartLR", "milestones": [3], "restarts": [0, 7], "restart_weights": [1, 0.5]},
    {"type": "CosineAnnealingRestartLR", "periods": [8, 12], "restart_weights": [1, 0.5], "eta_min": 1e-3},
]


def build_optimizer():
    return torch.optim.SGD([torch.zeros(1)], 0.1, momentum=0.9)


def list_rates(scheduler_opt, iterations, **train_opt):
    optimizer = build_optimizer()
    schedule = LearningRateSchedule(
        [optimizer], TrainingOptions(total_iter=20, scheduler=scheduler_opt, **train_opt)
    )
    return [schedule.update_rates(iteration) or optimizer.param_groups[0]["lr"] for iteration in iterations]


@pytest.mark.filterwarnings("ignore:Detected call of")
@given(st.sampled_from(SCHEDULERS), st.integers(1, 20))
def test_rates_equal_basicsrs_from_any_resumed_iteration(scheduler_opt, first_iteration):
    model = BaseModel({"num_gpu": 0, "is_train": True, "train": {"scheduler": dict(scheduler_opt)}})
    model.optimizers = [build_optimizer()]
    model.setup_schedulers()
    expected = [model.update_learning_rate(i) or model.get_current_learning_rate()[0] for i in range(1, 21)]
    assert list_rates(scheduler_opt, range(first_iteration, 21)) == expected[first_iteration - 1 :]


def test_a_pytorch_scheduler_follows_the_warmup():
    rates = list_rates({"type": "ExponentialLR", "gamma": 0.5}, range(1, 6), warmup_iter=4)
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1 / 8, 0.1 / 16])


def test_a_scheduled_run_resumes_exactly(project):
    overrides = "train:gan=null", "train:scheduler={type: StepLR, step_size: 2, gamma: 0.3}"
    project.run("train", "joint", *overrides, "train:total_iter=3")
    for name in "joint", "uninterrupted":
        project.run("train", "joint", *overrides, f"name={name}")
    assert have_same_weights(project.get_model_path("joint"), project.get_model_path("uninterrupted"))
    assert "9.000e-05" in (project.get_run_directory("joint") / "train.log").read_text()


def test_basicsrs_keys_replace_inherited_ones_and_the_reverse():
    overrides = [
        "datasets:train={gt_size: 256, use_hflip: false, pin_memory: true}",
        "train={pixel_opt: {type: L1Loss, loss_weight: 2}, scheduler: {type: StepLR, step_size: 5}}",
        "train:pixel_opt:loss_weight=3",
        "scale=1",
    ]
    [stage] = read_stages("joint_errnet.yml", overrides)
    data_opt = stage.datasets.train
    assert (data_opt.crop, data_opt.short_side, data_opt.flip) == (256, (256, 448), False)
    assert stage.train.loss == [{"type": "L1Loss", "loss_weight": 3}]
    assert not stage.train.lr_steps
    assert read_stages("joint_errnet.yml", [*overrides, "train:cosine=false"])[0].train.scheduler
    [stage] = read_stages("joint_errnet.yml", [*overrides, "datasets:train:crop=64", "train:cosine=true"])
    assert (stage.datasets.train.crop, stage.train.scheduler) == (64, None)


def test_use_rot_gives_all_eight_orientations_to_both_layers():
    photo = generate_photo(0, 8, 8)
    data_opt = TrainingDataOptions(mix={"a": 1}, crop=8, short_side=(8, 8), use_rot=True)
    rng = np.random.default_rng(0)
    pairs = [augment_images([photo, photo], data_opt, rng) for _ in range(60)]
    assert all(np.array_equal(*pair) for pair in pairs)
    expected = {np.rot90(image, turns).tobytes() for image in (photo, photo[::-1]) for turns in range(4)}
    assert {(255 * lq).round().astype(np.uint8).tobytes() for lq, _ in pairs} == expected


def test_every_validation_metric_is_logged(project):
    metrics = "{y: {type: calculate_psnr, crop_border: 2, test_y_channel: true}, s: {type: calculate_ssim}}"
    project.run("train", "joint", *QUICK, f"val:metrics={metrics}")
    log = (project.get_run_directory("joint") / "train.log").read_text()
    assert "Validation y at 2" in log and "Validation s at 2" in log


def test_param_key_and_strict_load_select_the_tensors(project, tmp_path, capsys):
    states = [expert.state_dict() for expert in build_tiny_ensemble().experts]
    partial_state = {f"module.{key}": value for key, value in states[1].items() if key != "head.bias"}
    torch.save(
        {"params": partial_state | {"extra": torch.ones(1)}, "params_ema": states[0]}, tmp_path / "g.pth"
    )
    overrides = *QUICK, f"path:pretrain_network_g={tmp_path / 'g.pth'}", "train:optim_g:lr=1e-12"
    project.run("train", "joint", *overrides, "name=ema")
    assert project.get_exit_status("train", "joint", *overrides, "path:param_key_g=params") == 1
    assert "head.bias is missing" in capsys.readouterr().err
    project.run(
        "train", "joint", *overrides, "name=loose", "path={param_key_g: params, strict_load_g: false}"
    )
    for name, state in ("ema", states[0]), ("loose", states[1]):
        actual = load_file(project.get_model_path(name))["experts.0.head.weight"]
        assert torch.allclose(actual, state["head.weight"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train:gan_opt={type: GANLoss}", "use `train.gan`"),
        ("scale=4", "scale=4 is not supported"),
        ("datasets:train={gt_size: 32, crop: 16}", "gt_size=32 and datasets.train.crop=16"),
        ("datasets:train:gt_size=big", "gt_size must be a positive integer, not 'big'"),
        ("train:scheduler={type: ReduceLROnPlateau}", "use MultiStepLR"),
        ("train:scheduler={type: StepLr}", "Did you mean 'StepLR'"),
        ("train:scheduler={type: CosineAnnealingRestartLR, periods: [2]}", "ends before total_iter=6"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(project, capsys, override, message):
    assert project.get_exit_status("train", "joint", override) == 1
    assert message in capsys.readouterr().err


def test_an_override_can_address_one_stage(project):
    path = project.directory / "whole.yml"
    stages = read_stages(path, ["train:total_iter=5", "stages:zhang:train:total_iter=7"])
    assert [stage.train.total_iter for stage in stages[:5]] == [5, 5, 7, 5, 5]
    with pytest.raises(AdanecError, match="Did you mean 'router'"):
        read_stages(path, ["stages:rooter:train:total_iter=7"])
