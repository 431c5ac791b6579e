"""Properties that training on several GPUs needs, checked on the CPU."""

import subprocess
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, TINY, TINY_LORA_PRIOR, generate_photo, seeded
from torch.nn.functional import cosine_similarity
from torch.utils._python_dispatch import TorchDispatchMode

from adanec_plugin.basicsr_compat import data_loader
from adanec_plugin.config.training import OptimizerOptions
from adanec_plugin.ensemble.expert import build_expert
from adanec_plugin.models.base_training_model import TrainingModel
from adanec_plugin.photo_io.pixels import to_batch
from adanec_plugin.priors.cache import PriorCache
from adanec_plugin.training import gradient_reducer, objective
from adanec_plugin.training.network_trainer import NetworkTrainer
from adanec_plugin.weights.sources import open_model

# These operations copy a value, or a size that depends on values, from the device to the host.
SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "is_nonzero",
    "_unique2",
}


class SynchronizationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.locations = set()
        self.operation_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operation_count += 1
        if function.overloadpacket.__name__ in SYNCHRONIZING_OPERATIONS:
            callers = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
            self.locations.add(f"{callers[-2].filename}:{callers[-2].lineno}")
        return function(*args, **kwargs or {})


def test_the_recorder_detects_a_synchronization():
    with SynchronizationRecorder() as recorder:
        bool(torch.ones(()))
    assert recorder.locations


@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        ("joint", ["train:optim_g:type=Muon", "train:ema_decay=0.9", "train:optim_g:clip_norm=1"]),
        ("router", ["sets:real:aligned=false", "train:loss:type=ERRNetLoss"]),
    ],
)
def test_a_step_never_synchronizes_with_the_host(trained, published, tmp_path, monkeypatch, stage, overrides):
    recorder = SynchronizationRecorder()
    # Muon and the monitor of skipped steps read a flag at once if it is on the CPU, where that is free.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    optimize_parameters = TrainingModel.optimize_parameters

    def record_step(model, iteration):
        with recorder:
            optimize_parameters(model, iteration)

    monkeypatch.setattr(TrainingModel, "optimize_parameters", record_step)
    shared_overrides = "train:total_iter=3", f"vgg={published / 'vgg19.pth'}", f"output_root={tmp_path}"
    trained.run("train", stage, *shared_overrides, *overrides)
    assert recorder.operation_count > 1000
    assert not recorder.locations


@pytest.mark.parametrize(
    "file_name",
    [
        "ragnet.pth",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "errnet.pt",
                "final_net_G",
                "dsrnet_l_epoch18.pt",
                "dsit-26.6959.ckpt",
                "rdnet-26.4849.ckpt",
            )
        ),
    ],
)
def test_the_bfloat16_gradient_is_aligned_with_the_float32_gradient(
    published, tmp_path, monkeypatch, file_name
):
    monkeypatch.setattr(objective, "has_bfloat16", lambda _: True)
    paths = sorted(published.glob(f"{file_name}*")) or [tmp_path / file_name]
    if not paths[0].exists():
        torch.save(seeded.LATER[file_name](0), paths[0])
    lq, gt = (to_batch(generate_photo(seed, 64, 64)) for seed in (0, 1))
    gradients = []
    for bf16 in (False, "always"):
        options = SimpleNamespace(training=SimpleNamespace(bf16=bf16))
        ensemble = open_model(paths, PriorCache({"vgg19": published / "vgg19.pth"})).eval()
        objective.prepare_for_training(ensemble, options, lq.device)
        expert = ensemble.experts[0].requires_grad_(True)
        with objective.build_autocast(options, lq.device)():
            output = ensemble.run(lq).get_prediction(0).transmission
        (output.float() - gt).square().mean().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in expert.parameters() if p.grad is not None]))
    (tmp_path / file_name).unlink(missing_ok=True)
    cosine = cosine_similarity(*(gradient.double() for gradient in gradients), dim=0)
    print(f"{file_name}: {cosine:.4f}")
    assert 0.99 <= cosine < 1


def test_ranks_start_from_the_parameters_and_buffers_of_rank_zero(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text("""
import torch
from adanec_plugin.config.training import OptimizerOptions
from adanec_plugin.runs import processes
from adanec_plugin.training.network_trainer import NetworkTrainer

processes.initialize_processes(use_gpu=False, require_gpu=False)
network = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.BatchNorm2d(2))
network.to(memory_format=torch.channels_last)
for tensor in network.state_dict().values():
    tensor.fill_(processes.get_rank() + 1)
NetworkTrainer(network, OptimizerOptions())
assert processes.get_world_size() == 2
assert all((tensor == 1).all() for tensor in network.state_dict().values())
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2", script]
    subprocess.run(command, check=True, timeout=120, cwd=ROOT)


def test_a_replica_on_another_device_does_not_move_the_shared_prior():
    expert = build_expert(TINY["CompactUNet"] | {"priors": [TINY_LORA_PRIOR["base"]]})
    [taps] = expert.priors.values()
    device = torch.device("meta")
    output = expert.to(device)(torch.rand(1, 3, 32, 32, device=device))
    assert output.shape == (1, 3, 32, 32)
    assert {parameter.device.type for parameter in taps.prior.parameters()} == {"cpu"}
    assert taps.prior.get_replica(device) is taps.prior.get_replica(device)


@pytest.mark.parametrize(
    ("option", "on_device", "device", "core_count", "rank_count", "expected"),
    [
        (5, False, "cuda", 64, 1, 5),
        ("auto", False, "cpu", 64, 1, 2),
        ("auto", True, "cuda", 64, 1, 0),
        ("auto", False, "cuda", 64, 1, 8),
        ("auto", False, "cuda", 16, 4, 3),
        ("auto", False, "cuda", 2, 2, 2),
    ],
)
def test_the_worker_count(monkeypatch, option, on_device, device, core_count, rank_count, expected):
    monkeypatch.setattr(data_loader.cv2, "getNumberOfCPUs", lambda: core_count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    data_opt = SimpleNamespace(num_worker_per_gpu=option, on_device=on_device)
    assert data_loader.resolve_worker_count(data_opt, torch.device(device)) == expected


def test_buckets_are_reduced_during_the_backward_pass_in_a_fixed_order(monkeypatch):
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2, bias=False) for _ in range(4))
    trainer = NetworkTrainer(layers, OptimizerOptions())
    offsets = []

    def record_bucket(bucket, async_op):
        offsets.append(bucket.storage_offset())
        return Mock()

    monkeypatch.setattr(gradient_reducer, "BUCKET_ELEMENT_COUNT", 4)
    monkeypatch.setattr(gradient_reducer.dist, "all_reduce", record_bucket)
    reducer = gradient_reducer.GradientReducer(trainer.parameters, trainer.flat_gradient)
    with reducer.reduce_gradient():
        # Layer 1 is unused, so it and layer 0 wait for the end of the pass.
        layers[3](layers[2](layers[0](torch.ones(2)))).sum().backward()
        assert offsets == [12, 8]
    assert offsets == [12, 8, 4, 0]
    assert sum(map(len, reducer.buckets)) == len(trainer.flat_gradient)
