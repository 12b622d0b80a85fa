#!/usr/bin/env bash
# Run pytest on Python for Windows, under Wine: scripts/wine.sh tests/test_windows.py
# It needs micromamba, uv, and Debian's wine, wine64 and binutils-mingw-w64-x86-64.
set -euo pipefail
cd "$(dirname "$0")/.."
home="${XDG_CACHE_HOME:-$HOME/.cache}/evalkit/wine"
export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml="
export WINEPATH="Z:$home/python;Z:$home/python/Library/bin" PYTHONPATH="Z:$PWD"

if [ ! -d "$WINEPREFIX" ]; then
    micromamba create --yes --quiet --platform win-64 --prefix "$home/python" \
        --channel conda-forge python=3.12
    uv pip install --quiet --python-version 3.12 --python-platform windows \
        --target "$home/python/Lib/site-packages" -r pyproject.toml --extra test
    # Wine 8 lacks two parts of Windows: WMI, which Python can do without, and the library from
    # which Rust's extensions take random numbers, for which an older function stands in.
    rm "$home/python/DLLs/_wmi.pyd"
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-as -o "$home/empty.o" </dev/null
    x86_64-w64-mingw32-ld --shared -e 0 -o "$home/python/bcryptprimitives.dll" \
        "$home/empty.o" "$home/random.def"
    wine winecfg -v win10
fi
wine "$home/python/python.exe" -m pytest "$@" </dev/null 2>&1 | cat
