#!/usr/bin/env bash
# Windows's Python with Intel's CPU runtime, under Wine. It needs wine64 and micromamba.
#   wine.sh install FOLDER PIP      PIP is a Linux pip, which fetches the Windows wheels
#   wine.sh run FOLDER ARGUMENT...  runs that Python in the checkout
set -euo pipefail
action=$1 folder=$(realpath -m "$2")
shift 2
windows() { echo "Z:${1//\//\\}"; }
runtime=$folder/intel/Library/bin
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES="opencl=n;mscoree,mshtml,winedbg.exe="
export WINEPATH="$(windows "$folder/python");$(windows "$folder/python/Library/bin");$(windows "$runtime")"

if [ "$action" = run ]; then
    # Python cannot start under Wine if a standard stream is a file.
    true | PYTHONPATH=$(windows "$PWD") wine "$folder/python/python.exe" "$@" 2>&1 | cat
    exit
fi

micromamba create -q -y -p "$folder/python" --platform win-64 -c conda-forge python=3.11
fetch=("$1" install -q --upgrade --platform win_amd64 --python-version 3.11 --only-binary=:all:)
# pip judges markers by this system, so what only Windows needs is named too. Later versions of NumPy and
# tokenizers call functions that Wine 8 lacks.
"${fetch[@]}" --target "$folder/python/Lib/site-packages" beautifulsoup4 colorama jinja2 ml_dtypes numpy==2.2.1 onnx onnxruntime pillow \
    platformdirs pyopencl pytest rich soundfile soxr tokenizers==0.19.1 'typer<0.29'
"${fetch[@]}" --target "$folder/intel" --no-deps intel-opencl-rt intel-cmplr-lib-rt tbb tcmlib
wineboot --init 2>&1 | cat
winecfg -v win10 2>&1 | cat
cp /usr/x86_64-w64-mingw32/lib/zlib1.dll "$WINEPREFIX/drive_c/windows/system32/"
wine reg add 'HKLM\SOFTWARE\Khronos\OpenCL\Vendors' /v "$(windows "$runtime/intelocl64.dll")" /t REG_DWORD /d 0 /f | cat
