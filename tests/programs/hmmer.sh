#!/bin/bash
# Searches proteins for their relatives, with threads.
set -euo pipefail
awk 'BEGIN { srand(1); for (p = 0; p < 400; p++) { s = ""; for (i = 0; i < 200; i++) s = s substr("ACDEFGHIKLMNPQRSTVWY", int(rand() * 20) + 1, 1); print ">p" p; print s } }' > all.fa
head -n 6 all.fa > queries.fa
phmmer --cpu 8 -E 1e-9 queries.fa all.fa | grep '^>>'
