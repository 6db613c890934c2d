//! What computing a row reads from outside its process, and whether that is still the same.
//!
//! ```text
//! libc ── interpose ─▶ hooks ─▶ Recorder ─▶ InputLog, beside the rows ─▶ a later run's check
//! ```

mod hooks;
mod input;
mod interpose;
mod log;
mod recorder;
mod role;

pub(crate) use log::InputLog;
pub(crate) use recorder::{
    Recorder, is_observed, note_file, note_uncheckable, note_variable, unobserved,
};
