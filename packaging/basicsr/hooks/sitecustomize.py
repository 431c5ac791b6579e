"""Patches BasicSR's build files. pip starts each build hook in the unpacked source directory."""

from pathlib import Path

# (file name, original text, replacement)
PATCHES = (
    # Since PEP 667, `exec` does not write to the calling function's `locals()`.
    ("setup.py", "locals()['__version__']", "open('VERSION').read().strip()"),
    # Only the optional CUDA extensions need these, and they would download a second PyTorch.
    ("setup.py", "setup_requires=['cython', 'numpy', 'torch'],", ""),
    # The nightly build installs the same files as the release, so the two conflict.
    ("requirements.txt", "tb-nightly", "tensorboard"),
)

if Path("basicsr.egg-info").is_dir():
    for file_name, original, replacement in PATCHES:
        path = Path(file_name)
        path.write_text(path.read_text(encoding="utf-8").replace(original, replacement), encoding="utf-8")
