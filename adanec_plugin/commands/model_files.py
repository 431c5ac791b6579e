"""The commands that turn model files into others."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from ..config.options import get_prior_files
from ..config.yaml_reading import parse_yaml
from ..ensemble.ensemble import INPUT_CHOICE, Ensemble, EnsembleMetadata
from ..ensemble.expert import SIZE_CONSTRAINTS
from ..ensemble.interpolation import interpolate_experts, require_interpolation
from ..inference.export import export_onnx
from ..inference.files.batch import compute_domain_weights
from ..inference.files.planning import find_photos, get_file_id
from ..inference.remover import Remover
from ..priors.cache import PriorCache
from ..utils.errors import AdanecError, raise_if_any
from ..utils.files import hash_file, reject_existing
from ..weights.basicsr_checkpoint import export_checkpoint
from ..weights.model_file import load_model, save_model
from ..weights.published import find_download
from ..weights.sources import open_model


def check_output(args: Namespace, *inputs: Path | None) -> None:
    """Raises if `args.out` is one of `inputs`, or exists without `args.overwrite`."""
    if args.out.exists() and get_file_id(args.out) in map(get_file_id, filter(None, inputs)):
        raise AdanecError(f"{args.out} is an input; choose another output file.")
    reject_existing(args.out, args.overwrite)


def run_import(args: Namespace) -> None:
    """Writes one model file from checkpoints, downloads and other model files."""
    check_output(args, *args.files, args.vgg)
    network = args.network and parse_yaml(args.network, "--network")
    if not isinstance(network, dict | None):
        raise AdanecError("--network takes a mapping of options, as in '{type: ERRNet, width: 64}'.")
    model = open_model(args.files, PriorCache(get_prior_files(args)), network)
    experts = model.metadata.experts
    if args.domains and not len(args.domains) == len(set(args.domains) - {INPUT_CHOICE}) == len(experts):
        raise AdanecError(
            f"There are {len(experts)} networks, so --domains needs {len(experts)} different names, "
            f"other than '{INPUT_CHOICE}'."
        )
    for expert, name in zip(experts, args.domains or model.metadata.domains):
        expert.name = name
        expert.short_side = args.short_side or expert.short_side
    save_model(model, args.out, args.half, embed_priors=not args.name_priors)
    expert_list = ", ".join(f"{expert.name} ({expert.network['type']})" for expert in experts)
    routing = ""
    if model.metadata.router:
        routing = " and their router"
    elif len(experts) > 1:
        routing = ", equally weighted"
    print(f"Wrote {args.out}: {expert_list}{routing}.")
    for name in args.files:
        if download := find_download(name):
            print(f"{name} is {download.terms}")


def run_merge(args: Namespace) -> None:
    """Interpolates the experts once, and writes the result as a single network."""
    check_output(args, args.model)
    model = load_model(args.model)
    require_interpolation(model)
    if args.images:
        errors: list[str] = []
        photos = [photo for photo, _ in find_photos([args.images], [], errors)]
        args.weights = compute_domain_weights(Remover(model), photos, errors)
        raise_if_any(errors, "Nothing was written, as some photos can't be read:")
    # A plain network has no gate, so the weight of the unchanged input is optional and is dropped.
    if model.router.keeps_input:
        expert_weights = args.weights[:-1] if len(args.weights) == len(model.choices) else args.weights
        model = Ensemble(replace(model.metadata, router=None), model.experts)
        args.weights = expert_weights
    weights = model.normalize_weights(args.weights)
    named_weights = dict(zip(model.choices, weights))
    provenance = {
        "merged_from": hash_file(args.model),
        "weights": named_weights,
        "started_from": model.metadata.provenance,
    }
    metadata = EnsembleMetadata([replace(model.metadata.experts[0], name="merged")], None, provenance)
    save_model(Ensemble(metadata, [interpolate_experts(model.experts, weights)]), args.out)
    print(
        f"Wrote {args.out}: "
        + ", ".join(f"{name} {weight:.3f}" for name, weight in named_weights.items())
        + "."
    )


def run_export(args: Namespace) -> None:
    """Writes a model as ONNX, or a single network as a BasicSR checkpoint."""
    suffix = args.out.suffix.lower()
    if suffix not in (".onnx", ".pth"):
        raise AdanecError(f"-o {args.out} must end in .onnx, or in .pth for a BasicSR checkpoint.")
    if suffix == ".pth" and args.native:
        raise AdanecError(f"--native applies to ONNX only, but -o is {args.out}.")
    check_output(args, args.model)
    model = load_model(args.model)
    if suffix == ".onnx":
        export_onnx(model, args.out, args.native)
        print(f"Wrote {args.out}: `photos` (N×3×H×W, RGB from 0 to 1) → `clean`, `weights`.")
        return
    export_checkpoint(model, args.out)
    network = {
        key: value for key, value in model.metadata.experts[0].network.items() if key not in SIZE_CONSTRAINTS
    }
    print(f"Wrote {args.out}, for BasicSR's path.pretrain_network_g with:\nnetwork_g: {json.dumps(network)}")
