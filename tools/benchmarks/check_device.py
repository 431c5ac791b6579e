"""Runs the benchmark, the device-dependent tests and the demo on a device. A failure stops no later step.

python tools/benchmarks/check_device.py cuda [JOB...]
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
TESTS = (
    "tests/training/test_device.py",
    "tests/inference/test_file_batching.py",
    "tests/inference/test_remove.py::test_tiles_share_the_features_of_a_global_prior",
    "tests/commands/test_adapt.py::test_the_starter_helps_and_copies_what_has_no_reflection",
)

if __name__ == "__main__":
    device, *jobs = sys.argv[1:] or ["cpu"]
    environment = os.environ | {"ADANEC_DEVICE": device}
    with TemporaryDirectory() as demo_directory:
        steps = {
            "benchmark": ["tools/benchmarks/benchmark.py", "--device", device, *(jobs or ["errnet", "step"])],
            "tests": ["-m", "pytest", *TESTS, "-v", "-m", "", "--tb=short"],
            "demo": ["-m", "adanec_plugin", "demo", "--out", demo_directory],
        }
        failed_steps = [
            name
            for name, arguments in steps.items()
            if subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode
        ]
    sys.exit(f"Failed: {', '.join(failed_steps)}." if failed_steps else 0)
