//! The `ferrow` program.

#![forbid(unsafe_code)]

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let program = env::current_exe().map_or("ferrow".into(), Into::into);
    ferrow_cli::run(&[program], env::args_os().skip(1)).into()
}
