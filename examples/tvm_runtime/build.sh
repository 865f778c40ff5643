#!/bin/sh
# Builds main.cc as ./run_model, with the headers and libraries of the installed tvm and tvm_ffi.
set -e
folder() { "${PYTHON:-python}" -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])"; }
tvm=$(folder tvm)
ffi=$(folder tvm_ffi)
g++ -std=c++17 "$(dirname "$0")/main.cc" -o run_model -I"$ffi/include" \
    -L"$tvm/lib" -L"$ffi/lib" -Wl,-rpath,"$tvm/lib:$ffi/lib" -Wl,--no-as-needed -ltvm_runtime -ltvm_ffi
