//! The submit files. Most are of jobs that fail or are odd.

/// A job, and a part of its outcome that shows that it did what it is here for.
pub struct Case {
    pub name: &'static str,
    /// Runs as root in the job's empty folder, which is then given to its owner.
    pub set_up: String,
    pub commands: String,
    pub shows: String,
}

/// The job's executable is a file in its folder that stays there.
fn not_runnable(name: &'static str, set_up: &str, errno: i32) -> Case {
    let commands = "executable = $(Folder)/program\ntransfer_executable = false".into();
    Case { name, set_up: set_up.into(), commands, shows: format!("HoldReasonCode = 6\nHoldReasonSubCode = {errno}\n") }
}

/// A bash script, which HTCondor transfers.
fn script(name: &'static str, text: &str, commands: &str, shows: &str) -> Case {
    let set_up = format!("cat > program <<'SCRIPT'\n#!/bin/bash\n{text}\nSCRIPT\nchmod 755 program");
    Case { name, set_up, commands: format!("executable = program\n{commands}"), shows: shows.into() }
}

/// A program of the node's, with no shell before it that could tidy up what it inherits.
fn direct(name: &'static str, program: &str, commands: &str, shows: &str) -> Case {
    let commands = format!("executable = {program}\ntransfer_executable = false\n{commands}");
    Case { name, set_up: "echo line > input".into(), commands, shows: shows.into() }
}

fn dies(name: &'static str, signal: i32) -> Case {
    script(name, &format!("echo before; kill -{signal} $$; echo after"), "", &format!("ExitSignal = {signal}\n"))
}

fn exits(name: &'static str, code: u8) -> Case {
    script(name, &format!("echo out; echo err >&2; exit {code}"), "", &format!("ExitCode = {code}\n"))
}

/// The test keeps this file open for writing.
pub const BUSY_PROGRAM: &str = "/opt/busy";
pub const MISSING_INPUT: &str = "missing-input";
pub const MISSING_OUTPUT: &str = "missing-output";
/// The test holds this job once it has made the file `ready`.
pub const SOFTLY_KILLED: &str = "soft-kill";
pub const ENVIRONMENT: &str = "environment";

pub fn all() -> Vec<Case> {
    let with_first_line = |line: &str| format!("printf '{line}\\necho ran\\n' > program; chmod 755 program");
    vec![
        not_runnable("missing", "", libc::ENOENT),
        not_runnable("crlf", &with_first_line("#!/bin/bash\\r"), libc::ENOENT),
        not_runnable("no-interpreter", &with_first_line("#!/cvmfs/absent/python"), libc::ENOENT),
        not_runnable("no-loader", "sed 's/ld-linux/ld-ABSNT/' /bin/true > program; chmod 755 program", libc::ENOENT),
        not_runnable("no-format", &with_first_line("\\177ELF"), libc::ENOEXEC),
        not_runnable("no-first-line", &with_first_line("true"), libc::ENOEXEC),
        not_runnable("no-permission", "install -m 644 /bin/true program", libc::EACCES),
        not_runnable("closed-folder", "ln -s /root/program program", libc::EACCES),
        not_runnable("folder", "mkdir program", libc::EACCES),
        not_runnable(
            "noexec-mount",
            "mount -m -t tmpfs -o noexec none /opt/noexec; install /bin/true /opt/noexec/program; ln -s /opt/noexec/program .",
            libc::EACCES,
        ),
        not_runnable("link-loop", "ln -s program program", libc::ELOOP),
        not_runnable("through-a-file", "ln -s /etc/passwd/program program", libc::ENOTDIR),
        not_runnable("busy", &format!("ln -s {BUSY_PROGRAM} program"), libc::ETXTBSY),
        Case {
            commands: "executable = program".into(),
            ..not_runnable("transferred", &with_first_line("#!/absent"), libc::ENOENT)
        },
        Case {
            set_up: "sed 's/libc.so.6/libX.so.6/' /bin/true > program; chmod 755 program".into(),
            ..script("no-library", "", "", "ExitCode = 127\n")
        },
        exits("success", 0),
        exits("failure", 3),
        exits("own-127", 127),
        dies("killed", libc::SIGKILL),
        dies("terminated", libc::SIGTERM),
        dies("fault", libc::SIGSEGV),
        // HTCondor leaves this signal ignored.
        script("broken-pipe", "kill -PIPE $$; echo survived", "", "survived"),
        dies("real-time-signal", 40),
        script("stops-itself", "(sleep 2; kill -CONT $$) & kill -STOP $$; echo continued", "", "continued"),
        script("leaves-an-orphan", "(setsid sleep 600 &); echo done", "", "ExitCode = 0\n"),
        script(MISSING_OUTPUT, "true", "transfer_output_files = absent", "HoldReasonCode = 12\n"),
        script(MISSING_INPUT, "true", "transfer_input_files = absent", "HoldReasonCode = 13\n"),
        script(
            "on-exit-hold",
            "exit 4",
            "on_exit_hold = ExitCode == 4\non_exit_hold_subcode = 9",
            "HoldReasonSubCode = 9\n",
        ),
        // On stock HTCondor 23 too, a checkpoint can collide with the startd's update for the job's start.
        script(
            "checkpoint",
            "[ -e state ] || { sleep 15; touch state; exit 85; }; echo resumed",
            "checkpoint_exit_code = 85",
            "resumed",
        ),
        script(
            SOFTLY_KILLED,
            "trap 'echo softly > $1/caught; exit 0' USR1; touch $1/ready; while :; do sleep 1 & wait; done",
            "arguments = $(Folder)\nkill_sig = SIGUSR1",
            "softly",
        ),
        direct("all-its-memory", "/usr/bin/workload", "arguments = peak 120 12000", "ExitCode = 0\n"),
        direct("too-much-memory", "/usr/bin/workload", "arguments = peak 300 12000", "HoldReasonCode = 34\n"),
        direct(
            "arguments",
            "/usr/bin/printf",
            "arguments = \"[%s] '' 'a b' 'it''s' \"\"q\"\" --help -- condor \\ é\t$ ` * ;\"",
            "[][a b][it's][\"q\"][--help]",
        ),
        direct("own-name", "/usr/bin/cat", "arguments = /proc/self/cmdline /proc/self/comm", "cmdline"),
        direct(
            ENVIRONMENT,
            "/usr/bin/env",
            "environment = \"SPACED='a b' EMPTY= QUOTED=\"\"é\"\" LD_BIND_NOW=1 a.b=c\"",
            "SPACED=a b\n",
        ),
        direct("bad-preload", "/usr/bin/true", "environment = LD_PRELOAD=/absent.so", "cannot be preloaded"),
        direct("descriptors", "/usr/bin/ls", "arguments = /proc/self/fd", "0\n1\n2\n"),
        direct("standard-input", "/usr/bin/cat", "input = input", "out:\nline"),
        direct(
            "limits",
            "/usr/bin/cat",
            "arguments = /proc/self/limits /proc/self/oom_score_adj /proc/self/personality",
            "Max open files",
        ),
        direct(
            "signal-masks",
            "/usr/bin/grep",
            "arguments = -E ^(S..(Pnd|Blk|Ign)|Umask|[UG]id|Cap|NoNew|Seccomp|Tracer) /proc/self/status",
            "SigBlk",
        ),
    ]
}
