#!/bin/bash
# Linear algebra on a mapped file.
set -euo pipefail
python3 -c '
import numpy
data = numpy.memmap("data", "f8", "w+", shape=(400, 400))
data[:] = numpy.random.default_rng(1).random(data.shape)
print(round(numpy.linalg.svd(data, compute_uv=False)[0], 3))'
