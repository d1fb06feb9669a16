#!/bin/bash
# Groups records in memory.
set -euo pipefail
seq 80000 | jq -s 'map({n: ., k: (. % 97)}) | group_by(.k) | map(length) | max'
