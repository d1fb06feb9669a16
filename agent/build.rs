//! Compiles the probes for the BPF target, for the agent to embed.

use std::{env, path::PathBuf, process::Command};

fn main() {
    // Clippy makes no binary to embed them in.
    if cfg!(clippy) {
        return println!("cargo::rustc-env=SLOTGUARD_PROBES=/dev/null");
    }
    println!("cargo::rerun-if-changed=../ebpf");
    println!("cargo::rerun-if-changed=../common");

    // The wrapper runs in each job's environment, and an RPATH comes before the job's LD_LIBRARY_PATH.
    let libraries = format!("/usr/lib/{}-linux-gnu:/usr/lib64", env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default());
    println!("cargo::rustc-link-arg-bins=-Wl,--disable-new-dtags,-rpath,{libraries}");

    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let target = if variable("CARGO_CFG_TARGET_ENDIAN") == "big" { "bpfeb-unknown-none" } else { "bpfel-unknown-none" };
    let target_dir = PathBuf::from(variable("OUT_DIR")).join("probes");
    let flags = format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH"));

    let status = Command::new(variable("CARGO"))
        .args(["build", "--package", "slotguard-ebpf", "--features", "probes", "--profile", "probes"])
        .args(["--target", target, "-Zbuild-std=core", "--target-dir"])
        .arg(&target_dir)
        // The target has no prebuilt `core`, and building one is an unstable feature of stable Rust.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo runs");
    assert!(status.success(), "the probes did not build; `make build` installs bpf-linker and rust-src");
    println!("cargo::rustc-env=SLOTGUARD_PROBES={}", target_dir.join(target).join("probes/probes").display());
}
