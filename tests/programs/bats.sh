#!/bin/bash
# A shell test suite, in which most commands fail.
set -euo pipefail
for n in {1..8}; do echo "@test 'absent $n' { run ls /absent$n; [ \$status -ne 0 ]; }"; done > failures.bats
bats --tap failures.bats
