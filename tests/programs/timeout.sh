#!/bin/bash
# A reader of a FIFO that nobody opens, until its time is up.
set -euo pipefail
mkfifo fifo
timeout 10 cat fifo || echo "status $?"
