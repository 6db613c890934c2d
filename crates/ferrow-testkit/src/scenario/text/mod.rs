//! The lines that a worker reads and writes, and those of a script.

mod command;
mod lines;
mod report;
mod script;
mod tuning;
mod words;

pub(super) use self::command::{Burst, Command, Condition, Dial, Label, Number, Span, Verb};
pub(super) use self::lines::Lines;
pub(super) use self::report::{Answer, Ending, Report, outcome_word};
pub use self::script::{Script, ScriptError};
pub(super) use self::script::{Step, Weather, WorkerId};
pub use self::tuning::Tuning;
