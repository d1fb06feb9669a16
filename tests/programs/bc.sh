#!/bin/bash
# Computes in silence.
set -euo pipefail
bc -l <<< 'scale = 1800; 4 * a(1)' | md5sum
