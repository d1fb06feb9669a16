#!/bin/bash
# Ranks that sum, and spin in a barrier while the first sleeps.
set -euo pipefail
cat > sum.c <<'END'
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) sleep(8);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%d\n", sum);
    return MPI_Finalize();
}
END
mpicc sum.c -o sum
mpirun -np 2 --mca pml ob1 --mca btl self,sm ./sum
