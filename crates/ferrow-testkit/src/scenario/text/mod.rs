//! The lines that a worker reads and writes, and those of a script.

mod command;
mod lines;
mod report;
mod script;
mod tuning;
mod words;

pub(super) use self::command::{
    Action, Burst, Command, Condition, Dial, Fill, Label, Number, Span,
};
pub(super) use self::lines::Lines;
pub(super) use self::report::{Answer, EndKind, Report, outcome_word};
pub(super) use self::script::{NetworkFaults, Step, WorkerId};
pub use self::script::{Script, ScriptError};
pub use self::tuning::Tuning;
