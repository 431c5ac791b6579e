"""Compares the fast kernels with PyTorch's."""

import copy
from contextlib import contextmanager

import numba
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad

from adanec_plugin.acceleration import (
    SUPPORTS_FAST_LAYERS,
    accelerate,
    attention,
    convolutions,
    linear,
    loops,
    strips,
    tiles,
    winograd,
)
from adanec_plugin.acceleration.threads import run_in_parallel
from adanec_plugin.archs.arch_util import MultiScaleConv, build_conv, build_instance_norm
from adanec_plugin.archs.dsit_arch import DualAttentionBlock
from adanec_plugin.archs.gated_blocks import MutuallyGatedBlock, NAFBlock
from adanec_plugin.archs.ibcln_arch import UpsampleBlock
from adanec_plugin.archs.ragnet_arch import TransmissionStage
from adanec_plugin.ensemble.expert import PlainExpert
from adanec_plugin.priors.swin_prior import Attention

pytestmark = pytest.mark.skipif(not SUPPORTS_FAST_LAYERS, reason="the fast layers need Linux on x86")
side_lengths = st.integers(1, 40)


def is_close(actual, expected):
    return (actual - expected).abs().max() <= 3e-5 * expected.abs().max()


@pytest.fixture(autouse=True, scope="module")
def enable_all_fast_layers():
    with pytest.MonkeyPatch.context() as patch:
        for module in attention, linear:
            patch.setattr(module, "IS_MKL_SLOW", True)
        yield


@contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@pytest.mark.parametrize("span", tiles.INTERPOLATION_POINTS)
@given(
    batch_size=st.integers(1, 3),
    height=side_lengths,
    width=side_lengths,
    dilation=st.sampled_from([1, 1, 2, 16]),
    in_channels=st.sampled_from([tiles.CHANNEL_MULTIPLE, 3 * tiles.CHANNEL_MULTIPLE, 64]),
    out_channels=st.sampled_from([tiles.CHANNEL_MULTIPLE, 96]),
    bias=st.booleans(),
    thread_count=st.sampled_from([1, 2, 3]),
    min_block_tiles=st.sampled_from([7, 1000]),
)
def test_convolutions_and_their_gradients(
    span, batch_size, height, width, dilation, in_channels, out_channels, bias, thread_count, min_block_tiles
):
    torch.manual_seed(0)
    x = torch.randn(batch_size, in_channels, height, width, requires_grad=True)

    def compute_output_and_gradients(layer):
        output = layer(x)
        grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        return output, *torch.autograd.grad(output, [x, *layer.parameters()], grad_output)

    with pytest.MonkeyPatch.context() as patch, use_threads(thread_count):
        patch.setattr(
            convolutions,
            "find_best_tile",
            lambda shape, out_channels, kernel_size, *_: span - kernel_size + 1,
        )
        patch.setattr(winograd, "BLOCK_FLOATS", 1)
        patch.setattr(winograd, "MIN_BLOCK_TILES", min_block_tiles)
        for reference in (
            nn.Conv2d(in_channels, out_channels, 3, 1, dilation, dilation, bias=bias),
            nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=bias),
        ):
            actual = compute_output_and_gradients(accelerate(copy.deepcopy(reference)))
            assert "Winograd" in actual[0].grad_fn.name()
            assert all(map(is_close, actual, compute_output_and_gradients(reference)))


@given(
    window_count=st.integers(1, 3),
    token_count=st.sampled_from([8, 144, 288]),
    head_count=st.integers(1, 3),
    head_dim=st.sampled_from([8, 48]),
    is_masked=st.booleans(),
    scale=st.sampled_from([1, 4]),
)
def test_attention(window_count, token_count, head_count, head_dim, is_masked, scale):
    torch.manual_seed(0)
    qkv = scale * torch.randn(window_count, token_count, 3, head_count, head_dim)
    bias = torch.randn(1, head_count, token_count, token_count)
    if is_masked:
        bias = bias - 100 * (torch.rand(window_count, 1, token_count, token_count) > 0.5)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad(), use_threads(2):
        expected = Attention()(qkv.double(), bias)
        patch.setattr(attention, "MIN_MULTIPLY_ADDS", 0)
        patch.delattr(F, "scaled_dot_product_attention")
        assert is_close(accelerate(Attention())(qkv, bias), expected)


@pytest.mark.parametrize("is_mkl_slow", [False, True])
def test_a_linear_layer_uses_onednn_only_if_mkl_is_slow(monkeypatch, is_mkl_slow):
    torch.manual_seed(0)
    monkeypatch.setattr(linear, "IS_MKL_SLOW", is_mkl_slow)
    layer = nn.Linear(96, 200)
    x = torch.randn(3, 96, 150).mT
    with torch.no_grad(), torch.profiler.profile() as profile:
        actual = accelerate(layer)(x)
    assert is_close(actual, x.double() @ layer.weight.double().T + layer.bias)
    assert any(event.name.startswith("mkldnn::") for event in profile.events()) == is_mkl_slow


def test_attention_uses_pytorch_unless_mkl_is_slow(monkeypatch):
    monkeypatch.setattr(attention, "IS_MKL_SLOW", False)
    qkv = torch.randn(8, 144, 3, 4, 32)
    bias = torch.randn(1, 4, 144, 144)
    with torch.no_grad():
        assert torch.equal(accelerate(Attention())(qkv, bias), Attention()(qkv, bias))


class FlatteningNetwork(nn.Module):
    def __init__(self, flatten):
        super().__init__()
        self.flatten = flatten
        self.head = build_conv(3, 8)
        self.norm = nn.BatchNorm2d(8)
        self.tail = build_conv(8, 3)

    def forward(self, lq):
        x = self.norm(self.head(lq))
        return self.tail(x * self.flatten(self, x).mean(1)[:, None, None, None].exp())


@pytest.mark.parametrize(
    ("flatten", "is_accelerated"),
    [
        (lambda _, x: x.reshape(len(x), -1), True),
        (lambda _, x: x.view(len(x), -1), False),
        (lambda net, _: net.head.weight.view(1, -1), False),
        (lambda net, x: x.view(len(x), -1) if net.training else x.flatten(1), False),
    ],
)
def test_a_network_that_needs_the_default_memory_format_is_not_accelerated(flatten, is_accelerated):
    torch.manual_seed(0)
    reference = PlainExpert(FlatteningNetwork(flatten), 1, 1)
    x = torch.rand(2, 3, 9, 11)
    rng_state = torch.get_rng_state()
    fast = accelerate(copy.deepcopy(reference))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not fast.network.norm.num_batches_tracked
    assert is_close(fast(x), reference(x))
    assert isinstance(fast.network.head, convolutions.FastConv2d) == is_accelerated


WIDE_LAYER_BUILDERS = [lambda: build_conv(128, 128), lambda: nn.ConvTranspose2d(256, 128, 4, 2, 1)]


def build_accelerated_case(layer):
    """Returns `layer`, an accelerated copy, and an input that is large enough to select Winograd."""
    fast = accelerate(copy.deepcopy(layer))
    x = torch.randn(1, layer.in_channels, 64, 64, requires_grad=True)
    assert "Winograd" in fast(x).grad_fn.name()
    return layer, fast, x


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("build_layer", WIDE_LAYER_BUILDERS)
def test_double_backward_matches_for_weights_and_input(build_layer, is_frozen):
    torch.manual_seed(0)
    reference, fast, x = build_accelerated_case(build_layer().requires_grad_(not is_frozen))

    def compute_penalty_gradients(layer):
        inputs = [x] if is_frozen else [x, *layer.parameters()]
        gradients = torch.autograd.grad(layer(x).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    assert all(map(is_close, compute_penalty_gradients(fast), compute_penalty_gradients(reference)))


def test_fast_layers_support_function_transforms():
    torch.manual_seed(0)
    reference = nn.Sequential(build_conv(128, 128), build_instance_norm(128), nn.Linear(64, 64))
    fast = accelerate(copy.deepcopy(reference))
    x, tangent = torch.randn(2, 1, 128, 64, 64)

    def apply_transforms(network):
        with torch.no_grad():
            with forward_ad.dual_level():
                yield forward_ad.unpack_dual(network[2](forward_ad.make_dual(x, tangent))).tangent
            yield torch.func.vmap(network)(x[None])
        yield torch.func.grad(lambda x: network(x).square().sum())(x)

    assert all(map(is_close, list(apply_transforms(fast)), list(apply_transforms(reference))))


@pytest.mark.parametrize("out_channels", [96, 100])
def test_a_pruned_layer_uses_its_weight_shape(out_channels):
    torch.manual_seed(0)
    *layers, x = build_accelerated_case(build_conv(128, 128))
    for layer in layers:
        layer.weight = nn.Parameter(layer.weight[:out_channels].clone())
        with pytest.raises(RuntimeError, match="bias"):
            layer(x)
        layer.bias = nn.Parameter(layer.bias[:out_channels].clone())
    assert is_close(*(layer(x) for layer in layers))


def test_a_corrupt_or_unwritable_cache_falls_back_to_compiling(tmp_path, monkeypatch):
    def double_values(values):
        values *= 2

    def compile_and_run():
        loop = loops.compile_loop(double_values)
        values = np.ones(1)
        loop(values)
        return values[0], sum(loop.stats.cache_hits.values())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [compile_and_run(), compile_and_run()] == [(2, 0), (2, 1)]
    [index_path] = tmp_path.rglob("*.nbi")
    index_path.write_bytes(b"")
    assert [compile_and_run(), compile_and_run()] == [(2, 0), (2, 1)]
    index_path.unlink()
    index_path.mkdir()
    assert compile_and_run() == (2, 0)


def test_a_convolution_rejects_a_wrong_channel_count():
    with pytest.raises(RuntimeError, match="channels"):
        accelerate(build_conv(128, 128))(torch.zeros(1, 256, 64, 64))


def test_an_exception_on_any_thread_propagates_to_the_caller():
    def run_job(job):
        if job == 5:
            raise KeyboardInterrupt

    with use_threads(2), pytest.raises(KeyboardInterrupt):
        run_in_parallel(run_job, [(job,) for job in range(9)])


@given(height=st.integers(1, 40), width=st.integers(1, 15))
def test_strip_layers_match_the_reference_layers(height, width):
    torch.manual_seed(0)
    small = torch.randn(2, 8, height, width)
    x = torch.randn(2, 8, 2 * height, 2 * width)
    cases = [(block, [x]) for block in (MutuallyGatedBlock(8), NAFBlock(8, 16), DualAttentionBlock(8, 1))]
    cases += [(UpsampleBlock(8, 8), [small, x]), (TransmissionStage(8, 8, 2), [small, x, x.flip(0)])]
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(strips, "STRIP_FLOATS", 1)
        patch.setattr(strips, "MIN_STRIP_PIXELS", 1)
        for block, inputs in cases:
            for parameter in block.parameters():
                nn.init.normal_(parameter, 0, 0.3)
            actual = accelerate(copy.deepcopy(block))(*inputs)
            expected = block(*inputs)
            assert all(map(is_close, actual, expected))


@given(height=side_lengths, width=side_lengths, mode=st.sampled_from(["bilinear", "nearest"]))
def test_multi_scale_conv_equals_a_convolution_of_the_concatenation(height, width, mode):
    torch.manual_seed(0)
    maps = [torch.randn(2, 3, max(height >> level, 1), max(width >> level, 1)) for level in range(4)]
    layer = MultiScaleConv(12, 5, mode)
    concatenated = torch.cat([F.interpolate(x, (height, width), mode=mode) for x in maps], 1)
    with torch.no_grad():
        expected = F.conv2d(concatenated, layer.weight, layer.bias)
        assert is_close(layer(maps, 0), expected)
        assert is_close(accelerate(layer)(maps, 0), expected)


@given(height=st.integers(2, 40), width=st.integers(2, 40))
def test_instance_norm_matches_the_reference(height, width):
    torch.manual_seed(0)
    x = torch.randn(2, 6, height, width) + 3
    norm = build_instance_norm(6)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    with torch.no_grad():
        assert is_close(accelerate(copy.deepcopy(norm))(x), norm(x))


def test_winograd_is_selected_only_if_supported_and_cheaper():
    assert tiles.find_best_tile(torch.Size([1, 256, 112, 112]), 256, 3)
    assert tiles.find_best_tile(torch.Size([1, 3, 224, 224]), 64, 3) is None
    assert tiles.find_best_tile(torch.Size([1, 100, 224, 224]), 64, 3) is None
    assert tiles.find_best_tile(torch.Size([1, 512, 2, 2]), 512, 3) is None
