#!/bin/bash
# Autoconf and Automake, then the configure script, whose probes fail as often as not.
set -euo pipefail
cat > configure.ac <<'END'
AC_INIT([probe], [1])
AM_INIT_AUTOMAKE([foreign no-dependencies])
AC_PROG_CC
AC_CHECK_HEADERS([windows.h mach/mach.h sys/event.h])
AC_CHECK_FUNCS([kqueue pledge fork])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
END
echo 'bin_PROGRAMS = probe' > Makefile.am
echo 'int main(void) { return 0; }' > probe.c
aclocal && automake --add-missing && autoconf
./configure | grep -E 'kqueue|fork|windows'
make -s && ./probe
