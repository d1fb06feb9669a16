//! Batch scripts that must end the same with and without slotguard.

pub struct Case {
    pub name: &'static str,
    pub options: &'static str,
    pub script: &'static str,
    /// The state and the exit code of each of its jobs, and a part of what they print, so that no case passes by failing alike.
    pub ends: &'static str,
    pub prints: &'static str,
}

const fn case(
    name: &'static str,
    options: &'static str,
    script: &'static str,
    ends: &'static str,
    prints: &'static str,
) -> Case {
    Case { name, options, script, ends, prints }
}

const COMPLETED: &str = "COMPLETED|0:0";
pub const MPI_PROGRAM: &str = r#"#include <mpi.h>
#include <stdio.h>
int main(void) {
    int rank, sum;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) printf("sum %d\n", sum);
    return MPI_Finalize();
}"#;

pub const CASES: [Case; 22] = [
    case("timeout", "--time=1", "echo begun; sleep 600", "TIMEOUT|0:0", "DUE TO TIME LIMIT"),
    case(
        "warned",
        // slurmd drops a signal that comes before the script has started, so this one is due after 30 s at the earliest.
        "--time=3 --signal=B:USR1@120",
        // slurmctld sends a SIGCONT too, which can come second. Slurm prints an error if the script has gone by then.
        "trap 'echo warned; sleep 5; exit 0' USR1; sleep 600 & wait",
        COMPLETED,
        "warned",
    ),
    case("plain", "", "echo out; echo error >&2", COMPLETED, "out\nerror"),
    case("code", "", "exit 7", "FAILED|7:0", ""),
    case("signal", "", "ulimit -c 0; kill -SEGV $$", "FAILED|0:11", ""),
    case(
        "surroundings",
        "",
        "env | cut -d= -f1 | sort | xargs; ulimit -a; umask; ls /proc/self/fd; grep -E 'Sig(Blk|Ign)|Pnd' /proc/self/status; echo $SITE_TASK_PROLOG",
        COMPLETED,
        "\nran",
    ),
    case(
        "steps",
        "-n 2",
        "srun -l sh -c 'echo $SLURM_PROCID' | sort; srun -n 1 false; srun -n 1 echo after $?",
        COMPLETED,
        "after 1",
    ),
    case(
        "side-by-side",
        "-n 2",
        "for n in 1 2; do srun --quiet --overlap -n 1 sh -c 'sleep 2; echo done' & done; wait",
        COMPLETED,
        "done\ndone",
    ),
    case("many-steps", "", "for n in {1..15}; do srun printf $n; done", COMPLETED, "131415"),
    case(
        "array",
        "--array=1-3",
        "echo task $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 2 ]",
        "COMPLETED|0:0\nFAILED|1:0\nCOMPLETED|0:0",
        "task 3",
    ),
    case("mpirun", "-n 2 -c 2 -N 1", "mpirun /usr/local/bin/sum", COMPLETED, "sum 1"),
    case(
        "mpi-on-two-nodes",
        "-N 2 -n 2",
        "OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=10.77.0.0/24 mpirun /usr/local/bin/sum",
        COMPLETED,
        "sum 1",
    ),
    case("two-nodes", "-N 2", "srun hostname -s | sort", COMPLETED, "exec1\nexec2"),
    case("out-of-memory", "--mem=100M", "exec workload peak 300 100", "OUT_OF_MEMORY|0:125", "oom_kill"),
    case(
        "step-out-of-memory",
        "--mem=300M",
        "srun --mem=50M workload peak 200 100; echo goes on",
        COMPLETED,
        "goes on",
    ),
    case("missing-executable", "", "srun /no/such/program", "FAILED|2:0", "No such file"),
    case("missing-command", "", "no-such-command", "FAILED|127:0", "not found"),
    case(
        "wide-tree",
        "",
        "half() { if (($1)); then half $(($1 - 1)) & half $(($1 - 1)) & wait; fi; }; half 7; echo sorted",
        COMPLETED,
        "sorted",
    ),
    case(
        "beyond-tmp",
        "--tmp=1M",
        "head -c 150M /dev/zero > /tmp/data; sleep 5; du -m --apparent-size /tmp/data",
        COMPLETED,
        "150",
    ),
    case("leftovers", "", "setsid sleep 600 & echo left", COMPLETED, "left"),
    case(
        "stops-itself",
        "",
        "sh -c 'kill -STOP $$; echo woken' & sleep 6; echo waking; kill -CONT $!; wait",
        COMPLETED,
        "waking\nwoken",
    ),
    case(
        "terminal-and-prolog",
        "",
        "srun --task-prolog=/etc/slurm/site/task-prolog script -qc tty /dev/null",
        COMPLETED,
        "/dev/pts/",
    ),
];
