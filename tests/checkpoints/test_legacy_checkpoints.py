"""Tests the reader of the non-zip checkpoint format on files that PyTorch writes."""

import io
import os
import pickle
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adanec_plugin import AdanecError
from adanec_plugin.checkpoints.legacy_format import MAGIC_NUMBER, STORAGE_DTYPES
from adanec_plugin.checkpoints.reading import read_checkpoint


def serialize_checkpoint(contents):
    buffer = io.BytesIO()
    torch.save(contents, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def build_checkpoint():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3))
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(2, 2, 2, 2)).sum().backward()
    optimizer.step()
    return {"network": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("legacy") / "checkpoint.pth"


def write_and_read_checkpoint(path, data):
    path.write_bytes(data)
    return read_checkpoint(path)


@st.composite
def draw_tensor_view(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([*STORAGE_DTYPES.values()]))
    tensor = (9 * torch.rand(shape, generator=generator)).to(dtype)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[draw(st.integers(0, 2)) :: draw(st.integers(1, 2))] if shape else tensor


@given(st.dictionaries(st.text(max_size=5), draw_tensor_view(), max_size=5))
def test_tensors_of_any_dtype_and_stride_round_trip(path, expected):
    torch.testing.assert_close(
        write_and_read_checkpoint(path, serialize_checkpoint(expected)), expected, rtol=0, atol=0
    )


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(0, 2**63), inner)
        ),
        max_leaves=10,
    )
)
def test_plain_values_round_trip(path, expected):
    assert write_and_read_checkpoint(path, serialize_checkpoint({"value": expected})) == {"value": expected}


def test_a_training_checkpoint_keeps_its_parameters_and_shared_storage(path):
    weight = torch.nn.Parameter(torch.arange(6.0))
    expected = build_checkpoint() | {"weight": weight, "tail": weight.data[2:]}
    actual = write_and_read_checkpoint(path, serialize_checkpoint(expected))
    assert actual["optimizer"].pop("param_groups") == expected["optimizer"].pop("param_groups")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert actual["tail"].data_ptr() == actual["weight"].data_ptr() + 8


def test_a_python_2_file_with_cuda_storage_loads(path):
    """The opcodes of 2017: byte strings, an OrderedDict built from pairs, and `_rebuild_tensor`."""
    header = b"".join(pickle.dumps(value, 2) for value in (MAGIC_NUMBER, 1001, {}))
    storage = b"(U\x07storagectorch.cuda\nFloatStorage\nU\x011U\x06cuda:0K\x02NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x00K\x02\x85K\x01\x85tR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](U\x04bias" + tensor + b"ea\x85R."
    data = (2).to_bytes(8, "little") + torch.tensor([1.5, -2.0]).numpy().tobytes()
    assert write_and_read_checkpoint(path, header + state + b"\x80\x02]U\x011a." + data)["bias"].tolist() == [
        1.5,
        -2,
    ]


def test_a_pickled_call_is_rejected_and_never_runs(path, tmp_path):
    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(AdanecError, match=r"checkpoint\.pth.*can run code"):
        write_and_read_checkpoint(path, serialize_checkpoint(OrderedDict(value=MkdirPayload())))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        pytest.param(b"K\x07\x85", b"K\x08\x85", id="shape beyond the storage"),
        pytest.param(b"QK\x00", b"QK\x01", id="offset beyond the storage"),
        pytest.param(b"K\x01\x85", b"J\xff\xff\xff\xff\x85", id="negative stride"),
        pytest.param((7).to_bytes(8, "little"), (2**50).to_bytes(8, "little"), id="huge storage"),
    ],
)
def test_a_tensor_outside_its_storage_is_rejected(path, original, replacement):
    data = serialize_checkpoint({"weight": torch.ones(7)})
    assert data.count(original) == 1
    with pytest.raises(AdanecError, match=r"checkpoint\.pth is damaged"):
        write_and_read_checkpoint(path, data.replace(original, replacement))


def test_keys_with_colliding_hashes_and_text_files_are_refused(path):
    with pytest.raises(AdanecError, match="unsupported dict key"):
        write_and_read_checkpoint(
            path, serialize_checkpoint({index * (2**61 - 1): None for index in range(100)})
        )
    with pytest.raises(AdanecError, match=r"is not a checkpoint\.$"):
        write_and_read_checkpoint(path, b"Not Found")


@settings(max_examples=100)
@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_raises_an_error_with_its_path(path, fraction):
    data = serialize_checkpoint(build_checkpoint())
    with pytest.raises(AdanecError, match=r"checkpoint\.pth"):
        write_and_read_checkpoint(path, data[: int(fraction * len(data))])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_mutated_file_loads_or_raises_an_error_with_its_path(path, mutations):
    data = bytearray(serialize_checkpoint(build_checkpoint()))
    for offset, value in mutations:
        data[offset] = value
    try:
        assert isinstance(write_and_read_checkpoint(path, data), dict)
    except AdanecError as error:
        assert str(path) in str(error)
