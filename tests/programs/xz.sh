#!/bin/bash
# A compressor with eight times as many threads as CPUs.
set -euo pipefail
seq 500000 | xz -T16 --block-size=128KiB | xz -dT16 | md5sum
