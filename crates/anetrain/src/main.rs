//! The `anetrain` command line.

fn main() -> std::process::ExitCode {
    anetrain::cli::main(std::env::args_os().collect()).into()
}
