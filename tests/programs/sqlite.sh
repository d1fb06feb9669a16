#!/bin/bash
# Two writers, of which one waits for the other's lock.
set -euo pipefail
sqlite3 db 'pragma journal_mode = wal; create table t(n)'
fill='with recursive c(n) as (select 1 union all select n + 1 from c limit 150000) insert into t select n from c'
sqlite3 db '.timeout 200000' 'begin immediate' "$fill" '.shell sleep 5' commit &
sqlite3 db '.timeout 200000' 'begin immediate' "$fill" commit
wait $!
sqlite3 db 'create index i on t(n); vacuum; select count(distinct n), sum(n) from t'
