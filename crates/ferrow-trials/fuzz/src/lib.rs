//! Makes a fuzz target of a module that has `check` and `samples`.

use std::path::Path;
use std::{env, fs};

/// The whole of a target's program.
#[macro_export]
macro_rules! target {
    ($harness:path) => {
        use $harness as harness;
        libfuzzer_sys::fuzz_target!(init: $crate::write_corpus(harness::samples()), |input: &[u8]| {
            harness::check(input);
        });
    };
}

/// Adds the samples to the corpus, which is the first directory among the arguments.
pub fn write_corpus(samples: Vec<Vec<u8>>) {
    let Some(corpus) = env::args_os().find(|argument| Path::new(argument).is_dir()) else { return };
    for (number, sample) in samples.iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("sample-{number}")), sample).unwrap();
    }
}
