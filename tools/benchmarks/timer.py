"""Times a workload in a process of its own, so that none inherits another's memory or settings."""

import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Self

import torch
from benchmark_cases import BenchmarkSetting, Workload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from adanec_plugin.acceleration.memory import release

# Enough for autotuning, and for capturing a CUDA graph.
GPU_WARMUP_RUNS = 4
GPU_TIMED_RUNS = 20


@dataclass
class Measurement:
    seconds: float
    # The peak, above what the process held with its networks loaded.
    gigabytes: float
    result: Any


def read_memory_status(key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


class WorkloadRunner:
    """Runs the workload of this process."""

    current: "WorkloadRunner"

    def __init__(self, build: Callable[[BenchmarkSetting], Workload], setting: BenchmarkSetting) -> None:
        WorkloadRunner.current = self
        self.build = build
        self.setting = setting
        self.work = build(setting)
        self.on_gpu = setting.device.type == "cuda"
        self.warm_up(1)
        release()
        if self.on_gpu:
            self.idle = torch.cuda.memory_allocated()
            # The peak is of reserved memory, which includes that of CUDA graphs.
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            # This resets VmHWM, the peak.
            Path("/proc/self/clear_refs").write_text("5")
            self.idle = read_memory_status("VmRSS")

    def measure_once(self) -> Measurement:
        synchronize = torch.cuda.synchronize if self.on_gpu else torch.cpu.synchronize
        synchronize()
        start = time.perf_counter()
        run_count = GPU_TIMED_RUNS if self.on_gpu else 1
        for _ in range(run_count):
            result = self.work()
        synchronize()
        seconds = (time.perf_counter() - start) / run_count
        peak = torch.cuda.max_memory_reserved() if self.on_gpu else read_memory_status("VmHWM")
        image = result.clamp(0, 1).cpu().numpy() if isinstance(result, torch.Tensor) else None
        return Measurement(seconds, (peak - self.idle) / 1e9, image)

    def measure_size(self, size: tuple[int, int], rounds: int) -> float:
        """Rebuilds the workload for `size`, and returns its median seconds. A GPU warms up for each size."""
        self.work = self.build(replace(self.setting, size=size))
        self.warm_up(0)
        return statistics.median(self.measure_once().seconds for _ in range(rounds))

    def warm_up(self, cpu_run_count: int) -> None:
        for _ in range(GPU_WARMUP_RUNS if self.on_gpu else cpu_run_count):
            self.work()

    def count_multiply_adds(self) -> float:
        """Counts the multiply-adds of direct convolutions and matrix products."""
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            self.work()
        return counter.get_total_flops() / 2


def call_on_runner(method: Callable[[WorkloadRunner], Any]) -> Any:
    return method(WorkloadRunner.current)


class BenchmarkTimer(ProcessPoolExecutor):
    """The work has run once by the time this is entered."""

    def __init__(self, build: Callable[[BenchmarkSetting], Workload], setting: BenchmarkSetting) -> None:
        super().__init__(1, get_context("spawn"), WorkloadRunner, (build, setting))  # type: ignore[arg-type]

    def __enter__(self) -> Self:
        self.submit(int).result()
        return self

    def call_runner(self, method: Callable[[WorkloadRunner], Any]) -> Any:
        return self.submit(call_on_runner, method).result()
