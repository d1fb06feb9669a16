#!/bin/bash
# A test suite whose children are meant to fail and to crash.
set -euo pipefail
cat > test_failures.py <<'END'
import pytest, subprocess
@pytest.mark.parametrize("script", ["exit 1", "kill -SEGV $$", "kill -ABRT $$"] * 30)
def test_fails(script):
    assert subprocess.run(["sh", "-c", script]).returncode != 0
END
ulimit -c 0
python3 -m pytest -q -p no:cacheprovider --disable-warnings > log
grep -o '[0-9]* passed' log
