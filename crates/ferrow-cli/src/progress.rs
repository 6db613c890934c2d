//! A progress bar on standard error, drawn only when that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that erases itself when dropped.
pub(crate) fn bar() -> ProgressBar {
    ProgressBar::no_length().with_finish(ProgressFinish::AndClear)
}

/// Starts a stage that handles `total` bytes.
pub(crate) fn count_bytes(bar: &ProgressBar, stage: &str, total: u64) {
    restart(bar, stage, "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left", total);
}

/// Starts a stage that handles `total` files, or a number that is not known yet.
pub(crate) fn count_files(bar: &ProgressBar, stage: &str, total: Option<u64>) {
    match total {
        Some(all) => {
            restart(bar, stage, "{wide_bar} {human_pos} of {human_len} files, {eta} left", all)
        }
        None => restart(bar, stage, "{human_pos} files", 0),
    }
}

fn restart(bar: &ProgressBar, stage: &str, counts: &str, total: u64) {
    let style = ProgressStyle::with_template(&format!("{stage} {counts}"));
    bar.set_style(style.expect("the template is well formed"));
    bar.set_length(total);
    bar.reset();
}
