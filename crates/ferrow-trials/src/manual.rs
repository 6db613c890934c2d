//! Runs the Rust examples of the manual as doctests. `test_manual.py` sees that none is left out.

macro_rules! pages {
    ($($name:ident = $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        struct $name;
    )*};
}

pages! {
    Readme = "README.md",
    Cache = "docs/cache.md",
    Jobs = "docs/jobs.md",
    Rma = "docs/rma.md",
    Testing = "docs/testing.md",
    Transports = "docs/transports.md",
}
