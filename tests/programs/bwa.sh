#!/bin/bash
# Indexes a genome and aligns reads to it, with threads.
set -euo pipefail
awk 'BEGIN { srand(1); print ">chr"; for (l = 0; l < 5000; l++) { s = ""; for (i = 0; i < 100; i++) s = s substr("ACGT", int(rand() * 4) + 1, 1); print s } }' > genome.fa
awk 'NR > 1 { print ">r" NR; print }' genome.fa > reads.fa
bwa index genome.fa
bwa mem -t8 genome.fa reads.fa | grep -v '^@' | md5sum
