#!/usr/bin/env bash
# What `make gpu` runs. The timeouts add up to under eight minutes, and a step that fails or times
# out does not stop the next.
set -uo pipefail
cd "$(dirname "$0")/.."
python -c "from fineseg.utils.devices import resolve_device; resolve_device('cuda')" 2>&1 | tail -n 1 >&2 || exit
out=work_dirs/gpu/$(date +%Y%m%d_%H%M%S)
mkdir -p "$out"
failed=()

run_step() {
    local name=$1 seconds=$2
    shift 2
    timeout --kill-after 3 "$seconds" "$@" 2>&1 | tee "$out/$name.txt" || failed+=("$name")
}

run_benchmark() {
    run_step "$1" "$2" fineseg benchmark "${@:3}" --device cuda --json "$out/$1.json"
}

run_step tests 140 pytest -v tests/gpu
run_benchmark udun 80 udun_r50 --only network training files
run_benchmark mpdnet 60 mpdnet_r50 --only network training files
FINESEG_TRITON=0 run_benchmark compiled 175 udun_r50 --only network --batches 1 --compiled

echo "The results are in $out."
[ ${#failed[@]} -eq 0 ] || { echo "These steps failed or timed out: ${failed[*]}" >&2; exit 1; }
