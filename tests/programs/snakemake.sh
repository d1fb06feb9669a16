#!/bin/bash
# A workflow that scatters and gathers.
set -euo pipefail
cat > Snakefile <<'END'
rule gather:
    input: expand("part{n}", n=range(4))
    output: "sum"
    shell: "cat {input} | md5sum > {output}"
rule part:
    output: "part{n}"
    shell: "seq {wildcards.n} 50000 > {output}"
END
snakemake --cores 4 --quiet --scheduler greedy >&2
cat sum
