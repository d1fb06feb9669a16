#!/bin/bash
# A parallel build with far more jobs than CPUs.
set -euo pipefail
for n in {1..24}; do echo "int f$n(void) { return $n; }" > "f$n.c"; done
echo 'int f3(void); int main(void) { return f3() != 3; }' > main.c
cat > Makefile <<'END'
program: $(patsubst %.c,%.o,$(wildcard *.c))
	$(CC) -o $@ $^
END
make -s -j
./program && echo built
