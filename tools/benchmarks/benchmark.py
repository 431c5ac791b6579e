"""Times the plugin beside a plain baseline, alternating the two in one run, and prints a Markdown table.

    python tools/benchmarks/benchmark.py [--device cuda] [JOB...]

Weights are the tests' seeded stand-ins. Linux only.
"""

import re
import statistics
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import benchmark_cases
import numpy as np
import torch
from benchmark_cases import (
    ADANEC,
    BenchmarkSetting,
    Workload,
    build_baseline,
    build_inference,
    build_training_step,
    seeded,
)
from timer import BenchmarkTimer, WorkloadRunner

from adanec_plugin.utils.devices import has_bfloat16

WorkloadBuilder = Callable[[BenchmarkSetting], Workload]
JOBS = ("errnet", "step", "sizes", "large", "starter", "backbones", "metrics")
BACKBONES = {
    "ERRNet": ["errnet.pt"],
    "IBCLN": ["final_net_G_T.pth", "final_net_G_R.pth"],
    "RAGNet": ["ragnet.pth"],
    "DSRNet": ["dsrnet_l_epoch18.pt"],
    "DSIT": ["dist-large-setting2-epoch66.pth"],
    "RDNet": ["rdnet-26.4849.ckpt"],
}


def format_agreement(actual: np.ndarray, expected: np.ndarray) -> str:
    error = np.mean((actual - expected) ** 2)
    return f"{-10 * np.log10(error):.0f} dB" if error else "exact"


class Benchmark:
    def __init__(self, files: Path, device: torch.device, rounds: int) -> None:
        self.files, self.device, self.rounds = files, device, rounds
        for name, contents in seeded.checkpoints().items():
            torch.save(contents, files / name)
        with BenchmarkTimer(
            benchmark_cases.build_large_convolution, BenchmarkSetting(files, device, (96, 96))
        ) as timer:
            self.limit = timer.call_runner(WorkloadRunner.count_multiply_adds) / min(
                timer.call_runner(WorkloadRunner.measure_once).seconds for _ in range(20)
            )

    def compare(
        self,
        size: tuple[int, int],
        baseline_case: WorkloadBuilder,
        cases: dict[str, WorkloadBuilder],
        comparable_count: int = 1,
    ) -> None:
        """Prints medians over alternating rounds. The first `comparable_count` cases are compared too."""
        with ExitStack() as stack:
            setting = BenchmarkSetting(self.files, self.device, size)
            timers = [
                stack.enter_context(BenchmarkTimer(build, setting))
                for build in (baseline_case, *cases.values())
            ]
            rounds = [
                [timer.call_runner(WorkloadRunner.measure_once) for timer in timers]
                for _ in range(self.rounds)
            ]
            counts = [timer.call_runner(WorkloadRunner.count_multiply_adds) for timer in timers[1:]]
        baseline_seconds, *case_seconds = (
            statistics.median(measurement.seconds for measurement in measurements)
            for measurements in zip(*rounds)
        )
        expected, *actual = rounds[-1]
        for index, (name, seconds, measurement, count) in enumerate(zip(cases, case_seconds, actual, counts)):
            cells = [
                f"{name}, {size[0]}×{size[1]}",
                f"{seconds:.3g} s",
                f"{baseline_seconds:.3g} s",
                f"{baseline_seconds / seconds:.1f}×",
                f"{measurement.gigabytes:.2f} / {expected.gigabytes:.2f}",
                format_agreement(measurement.result, expected.result) if index < comparable_count else "",
                f"{count / seconds / self.limit:.0%}" if count and self.device.type == "cpu" else "",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)

    def time_errnet(self, size: tuple[int, int] = (224, 288)) -> None:
        cases: dict[str, WorkloadBuilder] = {
            "OF of three": partial(build_inference, [ADANEC]),
            "Image-level NI against their OF": benchmark_cases.build_image_level_ni,
        }
        self.compare(size, partial(build_baseline, "of"), cases)
        self.compare(size, partial(build_baseline, "ni"), {"Merged NI": benchmark_cases.build_merged_ni})

    def time_sizes(self) -> None:
        """Times OF and image-level NI at ten random sizes, in one process for each implementation."""
        sizes = np.random.default_rng(0).integers([160, 200], [280, 360], (10, 2)).tolist()
        builders = (
            partial(build_baseline, "of"),
            partial(build_inference, [ADANEC]),
            benchmark_cases.build_image_level_ni,
        )
        with ExitStack() as stack:
            setting = BenchmarkSetting(self.files, self.device, (64, 64))
            timers = [stack.enter_context(BenchmarkTimer(build, setting)) for build in builders]
            ratios = []
            for size in sizes:
                baseline_seconds, *seconds = (
                    timer.call_runner(partial(WorkloadRunner.measure_size, size=size, rounds=self.rounds))
                    for timer in timers
                )
                ratios.append([baseline_seconds / value for value in seconds])
        for name, values in zip(("OF", "Image-level NI"), zip(*ratios)):
            ratio = f"{statistics.median(values):.1f}× ({min(values):.1f} to {max(values):.1f})"
            print(f"| {name}, ten random sizes | | | {ratio} | | | |", flush=True)

    def time_large(self) -> None:
        self.time_errnet((512, 704))

    def time_step(self) -> None:
        vgg = "vgg={files}/vgg19.pth"

        def build_router_case(*overrides: str) -> WorkloadBuilder:
            return partial(
                build_training_step,
                "rtaw_errnet.yml",
                [f"experts={{files}}/{ADANEC}", vgg, "train:gan=null", *overrides],
            )

        cases = {
            "Router step": build_router_case(),
            "Router step with stored outputs": build_router_case(
                "train:store={files}/store", "datasets:train:views=1"
            ),
        }
        self.compare((224, 224), partial(build_baseline, "step"), cases, comparable_count=0)
        if self.device.type != "cpu":
            # The plain modules differ from the fast layers only on a CPU.
            return
        errnet = partial(build_training_step, "joint_errnet.yml", [vgg, "train:gan:start_iter=0"])
        self.compare(
            (224, 224),
            partial(errnet, tuned=False),
            {"ERRNet's step with its GAN": errnet},
            comparable_count=0,
        )

    def time_starter(self) -> None:
        """It downloads the starter's priors."""
        if self.device.type != "cpu":
            return
        starter = partial(build_training_step, "starter/joint.yml", ["datasets:train:batch_size_per_gpu=8"])
        self.compare(
            (160, 160),
            partial(starter, tuned=False),
            {"The starter's step on 8 crops": starter},
            comparable_count=0,
        )

    def time_backbones(self) -> None:
        for name, files in BACKBONES.items():
            for file in seeded.LATER.keys() & files:
                torch.save(seeded.LATER[file](0), self.files / file)
            cases: dict[str, WorkloadBuilder] = {name: partial(build_inference, files)}
            if has_bfloat16(self.device):
                cases[f"{name} in bfloat16"] = partial(build_inference, files, precision="bfloat16")
            self.compare(
                (272, 352),
                partial(build_inference, files, tuned=False, precision="float32"),
                cases,
                comparable_count=2,
            )

    def time_metrics(self) -> None:
        self.compare(
            (512, 704),
            partial(benchmark_cases.build_metrics, tuned=False),
            {"Four metrics": benchmark_cases.build_metrics},
            comparable_count=0,
        )


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = dict(re.findall(r"(model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    name = f"{cpu_info.get('model name')} (family {cpu_info.get('cpu family')})"
    return f"{name}, {torch.get_num_threads()} threads"


def main(arguments: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default: all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    with TemporaryDirectory() as directory:
        benchmark = Benchmark(Path(directory), args.device, args.rounds)
        limit = f"{benchmark.limit / 1e9:.0f} billion multiply-adds a second"
        print(f"{describe_device(args.device)}, PyTorch {torch.__version__}.")
        print(f"A large convolution reaches {limit}.\n")
        print("| Job | Ours | Baseline | Ratio | GB, both | Agreement | Utilization |\n|---|" + "---:|" * 6)
        for job in args.jobs or JOBS:
            getattr(benchmark, f"time_{job}")()


if __name__ == "__main__":
    main()
