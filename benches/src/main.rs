//! The program that `cargo xtask bench` builds and runs.

fn main() -> anyhow::Result<()> {
    ferrow_benches::main()
}
