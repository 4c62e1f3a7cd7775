//! The `heedful` command.

fn main() -> std::process::ExitCode {
    heedful_cli::main()
}
