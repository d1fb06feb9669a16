#!/bin/bash
# A server that waits in vain until its time is up.
set -euo pipefail
timeout 10 nc -lU socket || echo "status $?"
