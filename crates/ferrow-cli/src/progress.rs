//! A progress bar on standard error, drawn only when that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that erases itself when dropped.
pub(crate) fn bar() -> ProgressBar {
    ProgressBar::no_length().with_finish(ProgressFinish::AndClear)
}

/// Starts a stage that handles `total` bytes.
pub(crate) fn count_bytes(bar: &ProgressBar, stage: &str, total: u64) {
    restart(bar, stage, "{bytes} of {total_bytes}, {bytes_per_sec}", total);
}

/// Starts a stage that handles `total` files.
pub(crate) fn count_files(bar: &ProgressBar, stage: &str, total: u64) {
    restart(bar, stage, "{human_pos} of {human_len} files", total);
}

fn restart(bar: &ProgressBar, stage: &str, counts: &str, total: u64) {
    let template = format!("{stage} {{wide_bar}} {counts}, {{eta}} left");
    bar.set_style(ProgressStyle::with_template(&template).expect("the template is well formed"));
    bar.set_length(total);
    bar.reset();
}
