#!/usr/bin/env bash
# Exports text encoders from PyTorch into .tools/exports, for tests/server/test_exports.py.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.tools/torch
exports=.tools/exports
packages=(torch==2.13.0 transformers==5.27.1 onnx==1.24.0 onnx-ir==1.2.0 onnxscript==0.7.2 onnxruntime==1.32.0)
export ORT_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1

wanted="${packages[*]} $(cat tests/support/exports.py tests/support/make_exports.py | cksum)"
if [ "$(cat "$exports/.installed" 2>/dev/null)" = "$wanted" ]; then
    exit
fi
if [ "$(cat "$venv/installed" 2>/dev/null)" != "${packages[*]}" ]; then
    "${PYTHON:-python3}" -m venv --clear "$venv"
    # Not uv, which ignores pip's settings: they may point at a CPU build of torch, which is gigabytes smaller.
    "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check "${packages[@]}"
    echo "${packages[*]}" >"$venv/installed"
fi
rm -f "$exports/.installed"
"$venv/bin/python" -E -m tests.support.make_exports
echo "$wanted" >"$exports/.installed"
