#!/bin/bash
# An external sort with threads and compressed temporary files.
set -euo pipefail
seq 400000 | rev | LC_ALL=C sort --parallel 8 -S 4M -T . --compress-program gzip | md5sum
