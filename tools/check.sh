#!/usr/bin/env bash
# Sets up .venv, lints, checks types and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
tools/setup.sh
PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check --quiet .
mypy
pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
