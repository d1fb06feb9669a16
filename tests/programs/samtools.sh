#!/bin/bash
# Sorts and indexes alignments, with threads.
set -euo pipefail
awk 'BEGIN { print "@SQ\tSN:c\tLN:999999"; for (n = 0; n < 120000; n++) print "r" n "\t0\tc\t" n * 7919 % 900000 + 1 "\t60\t8M\t*\t0\t0\tACGTACGT\t*" }' |
    samtools sort -@8 -m 4M -o sorted.bam
samtools index sorted.bam
samtools depth sorted.bam | md5sum
