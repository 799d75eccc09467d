#!/usr/bin/env bash
# Installs corepin's dependencies for two of conda-forge's Pythons, under .tools/pythons: the lowest declared versions
# on the oldest Python, and the latest versions on the newest Python that has wheels for all of them.
set -euo pipefail

root="$(cd "$(dirname "$0")/.." && pwd)"
dependencies="$(sed -n '/^dependencies = /,/^\[project.scripts\]/p' "$root/pyproject.toml" | sha256sum)"

install() {
    local prefix="$root/.tools/pythons/$1" python="$2" resolution="$3"
    local wanted="$python $resolution $dependencies"
    if [ "$(cat "$prefix/installed" 2>/dev/null)" != "$wanted" ]; then
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "python=$python" uv
        UV_NATIVE_TLS=1 "$prefix/bin/uv" pip install --quiet --python "$prefix/bin/python" --only-binary :all: \
            --resolution "$resolution" --requirements "$root/pyproject.toml" --extra otel
        echo "$wanted" >"$prefix/installed"
    fi
}

install lowest 3.11 lowest-direct
install newest 3.14 highest
