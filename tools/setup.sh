#!/usr/bin/env bash
# Creates .venv with the plugin and its test tools, at the versions in constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/.."
inputs=(.python-version constraints.txt pyproject.toml packaging/basicsr/*.* packaging/basicsr/hooks/*.py)
if cat "${inputs[@]}" | cmp --silent - .venv/installed-inputs; then
  exit
fi
"${PYTHON:-python$(cat .python-version)}" -m venv --clear .venv
.venv/bin/python -m pip install --quiet --constraint constraints.txt ./packaging/basicsr --editable '.[test]'
cat "${inputs[@]}" >.venv/installed-inputs
