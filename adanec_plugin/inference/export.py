"""ONNX export, with dynamic batch, height and width."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from ..ensemble.ensemble import Ensemble
from ..ensemble.resizing import compute_working_size, downsample_images, upsample_residual
from ..ensemble.router import average_weight_maps
from ..utils.errors import AdanecError
from ..utils.files import write_bytes

MAX_PROTOBUF_BYTES = 2**31


class ExportWrapper(nn.Module):
    """Routing, output fusion and residual upsampling in one module, as in `Remover.layers`.

    Nothing is resized if `native` is true or `ensemble` has no `short_side`.
    """

    def __init__(self, ensemble: Ensemble, native: bool) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.native = native
        self.short_side = None if native else ensemble.metadata.short_side

    def forward(self, photos: Tensor) -> tuple[Tensor, Tensor]:
        """Maps N×3×H×W `photos` to the N×3×H×W transmission and the N×K routing weights."""
        lq = photos
        if self.short_side:
            lq = downsample_images(photos, compute_working_size(photos.shape[2:], self.short_side))
        ensemble_pass = self.ensemble.run(lq, is_downsampled=not self.native)
        weights = ensemble_pass.compute_weights()
        output = ensemble_pass.fuse_outputs(weights).transmission.clamp(0, 1)
        if self.short_side:
            output = upsample_residual(photos, lq, output).clamp(0, 1)
        return output, average_weight_maps(weights)


def export_onnx(ensemble: Ensemble, path: Path, native: bool = False) -> None:
    """Writes `ensemble` to `path`, with the input `photos` and the outputs `clean` and `weights`."""
    if not find_spec("onnxscript"):
        raise AdanecError("Export needs the `onnx` extra: pip install onnx onnxscript.")
    if sum(tensor.nbytes for tensor in ensemble.state_dict().values()) > MAX_PROTOBUF_BYTES:
        raise AdanecError(
            "The weights exceed the 2 GB limit of an ONNX file; "
            "`adanec merge` interpolates the experts into one network."
        )
    for logger_name in "torch.onnx", "onnxscript":
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    short_side = ensemble.metadata.short_side or 160
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            ExportWrapper(ensemble, native).eval(),
            (torch.rand(2, 3, 4 * short_side + 64, 5 * short_side + 96),),
            input_names=["photos"],
            output_names=["clean", "weights"],
            dynamic_shapes=[{0: "batch", 2: "height", 3: "width"}],
            verbose=False,
        )
    assert program
    model = program.model_proto
    # The exporter records each node's Python stack trace, which contains local file paths.
    for node in model.graph.node:
        del node.metadata_props[:]
    properties = {"short_side": ensemble.metadata.short_side, "domains": ensemble.choices, "native": native}
    for key, value in properties.items():
        model.metadata_props.add(key=key, value=json.dumps(value))
    write_bytes(path, model.SerializeToString())
