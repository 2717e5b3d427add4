#!/usr/bin/env bash
# All CUDA tests and timings. They need the public data and no network if HUB_FILES is set: see gpu_peers.py.
set -uo pipefail
cd "$(dirname "$0")/.."

python3 -c "import torch; print(torch.cuda.get_device_name())" || exit
exit_code=0
python3 -m pytest -q -m cuda $(grep -rl mark.cuda --include="test_*.py" tests) || exit_code=1
for script in run_share "run_share --way cuda_graph" host_time gpu_side_effects gpu_peers; do
    python3 -m benchmarks.$script || exit_code=1
done
exit $exit_code
