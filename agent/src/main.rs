fn main() -> std::process::ExitCode {
    slotguard::cli::main()
}
