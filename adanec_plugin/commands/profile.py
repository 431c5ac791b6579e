"""`adanec profile`: the cost of one forward pass, as challenges and papers report it."""

import json
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..ensemble.interpolation import find_interpolation_error
from ..inference.memory_budget import PeakMemoryMeter
from ..inference.remover import Remover
from ..utils.errors import AdanecError
from ..utils.tables import Table
from ..weights.model_file import load_model

# Timing stops after this many runs or seconds.
MAX_RUNS = 20
MAX_SECONDS = 3
# A GPU captures its graph on the third call.
WARMUP_RUNS = {"cuda": 4}


def count_parameters(networks: Iterable[nn.Module]) -> int:
    """Counts the parameters of `networks`, each once."""
    return sum(parameter.numel() for parameter in nn.ModuleList(networks).parameters())


def measure_latency(run: Callable[[], object], device: torch.device) -> float:
    """Returns the median seconds of `run`, after a warmup."""
    for _ in range(WARMUP_RUNS.get(device.type, 1)):
        run()
    durations: list[float] = []
    while len(durations) < MAX_RUNS and sum(durations) < MAX_SECONDS:
        start_time = time.perf_counter()
        run()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def profile_model(model: Remover, height: int, width: int) -> dict[str, float]:
    """Profiles the router and the experts on one `height`×`width` image that is not judged clean."""
    ensemble = model.ensemble
    if model.get_max_pixels(height * width) < height * width:
        raise AdanecError(f"--size {height}x{width} does not fit in the memory of {model.device}.")
    lq = torch.rand(1, 3, height, width, generator=torch.Generator().manual_seed(0)).to(model.device)
    weights = model.build_fixed_weights([float(name in ensemble.metadata.domains) for name in model.domains])

    def run_networks() -> float:
        # Each photo has its own interpolated network.
        model.merged.clear()
        ensemble_pass = model.run_ensemble(lq)
        ensemble_pass.compute_weights()
        # Reading a value waits for the device.
        return model.combine_experts(ensemble_pass, weights).transmission[0, 0, 0, 0].item()

    seconds = measure_latency(lambda: model.infer(run_networks), model.device)
    # The counters see neither a graph nor fused attention.
    model.graphs = None
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flop_counter:
        model.infer(run_networks)
    with PeakMemoryMeter() as memory_meter:
        model.infer(run_networks)
    experts = ensemble.experts[:1] if model.use_interpolation else ensemble.experts
    weight_bytes = sum(parameter.nbytes for parameter in ensemble.parameters())
    return {
        "parameters": count_parameters([*experts, ensemble.router, *ensemble.priors]),
        "multiply_adds": flop_counter.get_total_flops() // 2,
        "latency_ms": round(1000 * seconds, 2),
        "peak_memory_mb": round((weight_bytes + memory_meter.peak_bytes) / 1e6, 1),
    }


def run_profile(args: Namespace) -> None:
    """Prints the cost of `args.model` with output fusion and, if it allows that, network interpolation."""
    ensemble = load_model(args.model)
    default_model = Remover(ensemble, None, args.device, precision=args.precision)
    interpolation_error = find_interpolation_error(ensemble)
    models = {"of": Remover(ensemble, "of", args.device, precision=args.precision)}
    if not interpolation_error:
        models["ni"] = Remover(ensemble, "ni", args.device, precision=args.precision)
    costs = {mode: profile_model(model, *args.size) for mode, model in models.items()}
    default_mode = "ni" if default_model.use_interpolation else "of"
    settings = {
        "size": "{}x{}".format(*args.size),
        "device": str(default_model.device),
        "precision": default_model.precision,
        "threads": torch.get_num_threads(),
        "mode": default_mode,
    }
    if args.json:
        print(json.dumps(costs[default_mode] | settings | {"ni": None} | costs, indent=1))
        return
    title = "{size} on {device}, {precision}, {threads} threads".format(**settings)
    rows = [[key, *(f"{values[key]:,}" for values in costs.values())] for key in costs["of"]]
    Table(title, ["", *map(str.upper, costs)], rows).print_table()
    if interpolation_error:
        print(interpolation_error)
