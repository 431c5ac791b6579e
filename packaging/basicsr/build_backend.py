"""A PEP 517 backend that builds BasicSR 1.4.2, whose own `setup.py` fails on Python 3.13 and later.

pip downloads the source archive and verifies the hash in `requirements.txt`. `hooks/sitecustomize.py` patches
the build files in pip's temporary copy. The modules of the `basicsr` package are not changed.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

BACKEND_DIRECTORY = Path(__file__).resolve().parent


def build_wheel(
    wheel_directory: str, config_settings: dict | None = None, metadata_directory: str | None = None
) -> str:
    """Builds the wheel into `wheel_directory` and returns its file name."""
    # sys.path contains the isolated build environment, which the subprocesses need too.
    search_path = os.pathsep.join([str(BACKEND_DIRECTORY / "hooks"), *sys.path])
    # An outer pip passes this backend's location in variables that the inner pip must not inherit.
    environment = {name: value for name, value in os.environ.items() if "PYPROJECT_HOOKS" not in name}
    with TemporaryDirectory() as build_directory:
        subprocess.run(
            [
                *(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation"),
                *("--no-cache-dir", "--no-binary", "basicsr", "--wheel-dir", build_directory),
                *("--requirement", str(BACKEND_DIRECTORY / "requirements.txt")),
            ],
            env=environment | {"PYTHONPATH": search_path},
            cwd=build_directory,
            check=True,
        )
        [wheel_path] = Path(build_directory).glob("*.whl")
        shutil.copy(wheel_path, wheel_directory)
    return wheel_path.name
