use std::fmt::{self, Display};
use std::str::FromStr;

use ferrow_core::text::printable;
use ferrow_core::{EndReason, Outcome, Outcomes};
use strum::{IntoStaticStr, VariantArray};

use super::words::{Words, name_of, write_flags};
use super::{Label, Number};

/// What a worker says.
#[derive(Clone, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Report {
    Requested(Label, Answer),
    Connected(Label),
    Resumed(Label),
    Merged(Label, Label),
    /// The transport took a send.
    Queued(Label, Number),
    /// The transport took a transfer.
    Started(Label, Number),
    /// The transport turned a send or a transfer down, because it is full.
    Full(Label, Number),
    /// The same, because the connection is not open.
    Shut(Label, Number),
    Writable(Label),
    /// A message of this many bytes arrived, and had its pattern.
    Received {
        label: Label,
        number: Number,
        bytes: usize,
        in_place: bool,
    },
    /// The payload of a message or a notice was not aligned.
    Misaligned(Label, Number),
    Completed(Label, Number, Outcome),
    Transferred(Label, Number),
    Interrupted(Label, Number),
    /// The notice of the peer's transfer arrived. If it wrote, its pattern was there.
    Noticed(Label, Number),
    Ended(Label, EndKind, Outcomes, String),
    Deregistered,
    TurnedAway(String),
    Error(String),
    Idle,
}

/// What the worker did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Answer {
    Accepted,
    Rejected,
    Ignored,
}

/// An [`EndReason`] without its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum EndKind {
    Closed,
    PeerClosed,
    Aborted,
    PeerAborted,
    Refused,
    Rejected,
    TimedOut,
    Lapsed,
    PeerRestarted,
    PeerLost,
    /// A reason that no scenario gives cause for.
    Broken,
}

const OUTCOMES: [(&str, Outcome); 3] = [
    ("acknowledged", Outcome::Acknowledged),
    ("unknown", Outcome::Unknown),
    ("not-sent", Outcome::NotSent),
];

pub(crate) fn outcome_word(outcome: Outcome) -> &'static str {
    name_of(&OUTCOMES, outcome)
}

impl EndKind {
    pub(crate) fn of(reason: &EndReason) -> Self {
        match reason {
            EndReason::Closed => Self::Closed,
            EndReason::PeerClosed => Self::PeerClosed,
            EndReason::Aborted => Self::Aborted,
            EndReason::PeerAborted(_) => Self::PeerAborted,
            EndReason::Refused(_) => Self::Refused,
            EndReason::Rejected(_) => Self::Rejected,
            EndReason::TimedOut => Self::TimedOut,
            EndReason::KeepaliveLapsed => Self::Lapsed,
            EndReason::PeerRestarted => Self::PeerRestarted,
            EndReason::PeerLost(_) => Self::PeerLost,
            _ => Self::Broken,
        }
    }
}

impl Report {
    /// Its first word, and the one that says which case of that it is.
    pub(crate) fn kind(&self) -> (&'static str, &'static str) {
        let case = match *self {
            Self::Requested(_, answer) => answer.into(),
            Self::Completed(.., outcome) => outcome_word(outcome),
            Self::Ended(_, end_kind, ..) => end_kind.into(),
            _ => "",
        };
        (self.into(), case)
    }

    /// The connection that it is about.
    pub(crate) fn label(&self) -> Option<Label> {
        match *self {
            Self::Requested(label, _)
            | Self::Connected(label)
            | Self::Resumed(label)
            | Self::Merged(label, _)
            | Self::Queued(label, _)
            | Self::Started(label, _)
            | Self::Full(label, _)
            | Self::Shut(label, _)
            | Self::Writable(label)
            | Self::Received { label, .. }
            | Self::Misaligned(label, _)
            | Self::Completed(label, ..)
            | Self::Transferred(label, _)
            | Self::Interrupted(label, _)
            | Self::Noticed(label, _)
            | Self::Ended(label, ..) => Some(label),
            Self::Deregistered | Self::TurnedAway(_) | Self::Error(_) | Self::Idle => None,
        }
    }

    fn parse_about(word: &str, label: Label, words: &mut Words<'_>) -> Result<Self, String> {
        Ok(match word {
            "requested" => Self::Requested(label, words.variant("the answer")?),
            "connected" => Self::Connected(label),
            "resumed" => Self::Resumed(label),
            "merged" => Self::Merged(label, words.value("into")?),
            "queued" => Self::Queued(label, words.value("id")?),
            "started" => Self::Started(label, words.value("id")?),
            "full" => Self::Full(label, words.value("id")?),
            "shut" => Self::Shut(label, words.value("id")?),
            "writable" => Self::Writable(label),
            "received" => Self::Received {
                label,
                number: words.value("id")?,
                bytes: words.value("bytes")?,
                in_place: words.flag("in-place"),
            },
            "misaligned" => Self::Misaligned(label, words.value("id")?),
            "completed" => {
                Self::Completed(label, words.value("id")?, words.one_of("the outcome", &OUTCOMES)?)
            }
            "transferred" => Self::Transferred(label, words.value("id")?),
            "interrupted" => Self::Interrupted(label, words.value("id")?),
            "noticed" => Self::Noticed(label, words.value("id")?),
            "ended" => {
                let end_kind = words.variant("the reason")?;
                let outcomes = Outcomes {
                    acknowledged: words.value("acknowledged")?,
                    unknown: words.value("unknown")?,
                    not_sent: words.value("not-sent")?,
                };
                Self::Ended(label, end_kind, outcomes, words.value("why")?)
            }
            _ => return Err(format!("{word:?} is not a report")),
        })
    }
}

impl FromStr for Report {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let mut words = Words::new(line);
        let report = match words.word("the report")? {
            "deregistered" => Self::Deregistered,
            "turned-away" => Self::TurnedAway(words.value("why")?),
            "error" => Self::Error(words.value("why")?),
            "idle" => Self::Idle,
            word => Self::parse_about(word, words.next("the connection")?, &mut words)?,
        };
        words.finish(report)
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, case) = self.kind();
        f.write_str(word)?;
        self.label().iter().try_for_each(|label| write!(f, " {label}"))?;
        match self {
            Self::Requested(..) => write!(f, " {case}"),
            Self::Merged(_, into) => write!(f, " into={into}"),
            Self::Queued(_, id)
            | Self::Started(_, id)
            | Self::Full(_, id)
            | Self::Shut(_, id)
            | Self::Transferred(_, id)
            | Self::Interrupted(_, id)
            | Self::Misaligned(_, id)
            | Self::Noticed(_, id) => write!(f, " id={id}"),
            Self::Received { number, bytes, in_place, .. } => {
                write!(f, " id={number} bytes={bytes}")?;
                write_flags(f, &[("in-place", *in_place)])
            }
            Self::Completed(_, id, _) => write!(f, " id={id} {case}"),
            Self::Ended(_, _, Outcomes { acknowledged, unknown, not_sent }, why) => {
                write!(f, " {case} acknowledged={acknowledged} unknown={unknown}")?;
                write!(f, " not-sent={not_sent} why={}", printable(why))
            }
            Self::TurnedAway(why) | Self::Error(why) => write!(f, " why={}", printable(why)),
            _ => Ok(()),
        }
    }
}
