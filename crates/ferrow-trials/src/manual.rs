//! Runs the Rust examples of the manual as doctests. `test_manual.py` sees that none is left out.

macro_rules! pages {
    ($($name:ident = $path:literal,)*) => {$(
        #[doc = include_str!(concat!("../../../", $path))]
        struct $name;
    )*};
}

pages! {
    Readme = "README.md",
    Cache = "docs/guides/cache-rust.md",
    CallsAndTopics = "docs/guides/calls-and-topics.md",
    Jobs = "docs/guides/jobs.md",
    Loans = "docs/guides/loans.md",
    Messages = "docs/tutorials/messages.md",
    ReceiveBuffers = "docs/guides/receive-buffers.md",
    Rma = "docs/guides/rma.md",
    Testing = "docs/guides/testing.md",
    Transports = "docs/guides/transports.md",
}
