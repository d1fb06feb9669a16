#!/bin/bash
# Workers that joblib spawns.
set -euo pipefail
python3 -c 'import joblib, math; print(sum(joblib.Parallel(3)(joblib.delayed(math.factorial)(n) for n in range(200))) % 1000003)'
