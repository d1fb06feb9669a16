#!/bin/bash
# Derives a key, slowly by design.
set -euo pipefail
openssl kdf -keylen 16 -kdfopt digest:SHA512 -kdfopt pass:a -kdfopt salt:b -kdfopt iter:700000 PBKDF2
