#!/bin/bash
# A compressor with threads, between pipes.
set -euo pipefail
seq 1000000 | zstd -T16 -17 -B512KiB | zstd -d | md5sum
