#!/usr/bin/env bash
# Runs the generators and a short training on aarch64, under qemu-user. `make test-arm` calls this.
# It needs micromamba, and Debian's qemu-user and libc6-arm64-cross or their like.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build/arm
libraries=${ARM_LIBRARIES:-/usr/aarch64-linux-gnu}

for tool in qemu-aarch64 micromamba; do
    command -v $tool > /dev/null || { echo "make test-arm needs $tool" >&2; exit 1; }
done
[ -d "$libraries/lib" ] || { echo "set ARM_LIBRARIES to a folder with aarch64's C library" >&2; exit 1; }

[ -d "$root/python" ] || micromamba create --quiet --yes --prefix "$root/python" --channel conda-forge \
    --platform linux-aarch64 --no-pyc python=3.11 libstdcxx
install=("$BIN/pip" install --quiet --upgrade --target "$root/site" --only-binary=:all: --python-version 3.11)
install+=(--platform=manylinux{_2_28,_2_27,2014}_aarch64)
rm -rf "$root/wheel" build/lib
"$BIN/pip" wheel --quiet --no-deps --wheel-dir "$root/wheel" .
[ "$root/site/pytest" -nt pyproject.toml ] || "${install[@]}" "$root"/wheel/*.whl pytest hypothesis
"${install[@]}" --no-deps "$root"/wheel/*.whl

# PyTorch writes the programs, and their results, on this machine.
export ARM_PROGRAMS=$root/programs.pickle
PYTHONPATH=tests "$BIN/python" tests/arm/write_programs.py "$ARM_PROGRAMS"

emulated() {
    PYTHONPATH=$root/site qemu-aarch64 -cpu neoverse-n1 -L "$libraries" "$root/python/bin/python3.11" \
        -m pytest --quiet --override-ini cache_dir="$root/cache" "$@"
}
# The float64 functions are left out: their reference, long double, is emulated twice over.
emulated tests/arm/on_arm.py tests/codegen/test_vector_math.py -k "not float64" &
first=$!
status=0
emulated tests/dsl/test_any_operator.py tests/graph/test_layouts.py tests/schedules/test_families.py \
    -k "compiled or interpreter_in or infinity or (sampled and 2])" || status=$?
wait $first && exit $status
