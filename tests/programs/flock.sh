#!/bin/bash
# Workers from xargs that queue for one file lock.
set -euo pipefail
seq 8 | xargs -P8 -I@ flock queue sh -c 'sleep 1; echo @' | sort
