#!/usr/bin/env bash
# install.sh VENV [--dependencies-only]: installs this checkout at the tested versions.
# TORCH_INDEX chooses torch's build. The default has no CUDA, which saves several GB.
set -euo pipefail
venv=$1
cd "$(dirname "$0")/.."

[ -x "$venv/bin/pip" ] || python3.11 -m venv "$venv"
install=("$venv/bin/pip" install --quiet --no-cache-dir --constraint constraints.txt)
"${install[@]}" --no-deps --index-url "${TORCH_INDEX:-https://download.pytorch.org/whl/cpu}" torch
mapfile -t dependencies < <("$venv/bin/python" -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")')
"${install[@]}" "${dependencies[@]}"
[ "${2:-}" = --dependencies-only ] || "${install[@]}" --no-deps --force-reinstall .
