#!/bin/bash
# GNU parallel, nested, with tasks that fail.
set -euo pipefail
parallel --will-cite -k -j2 'parallel --will-cite -k -j8 -I @ "test @ -gt 6 && echo {} @" ::: {1..8}' ::: a b || echo "$? failed"
