#!/bin/bash
# Sums a table through a coprocess.
set -euo pipefail
seq 150000 | gawk '{ sum[$1 % 997] += $1 } END { for (k in sum) print sum[k] |& "sort -n"; close("sort -n", "to"); while ("sort -n" |& getline line) last = line; print last }'
