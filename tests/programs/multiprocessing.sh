#!/bin/bash
# Pools of forked workers, which wait on locks and pipes while one of them sleeps.
set -euo pipefail
cat > pools.py <<'END'
import concurrent.futures, multiprocessing, time
def work(n):
    time.sleep(7 if n == 0 else 0)
    return sum(i * n for i in range(20000))
def inner(n):
    with multiprocessing.Pool(6) as pool:
        return sum(pool.map(work, range(n, n + 12)))
with concurrent.futures.ProcessPoolExecutor(4) as outer:
    print(sum(outer.map(inner, range(4))))
END
python3 pools.py
