use std::fmt::{self, Display};
use std::str::FromStr;

use ferrow_core::{EndReason, Outcome, Outcomes};

use super::words::{Words, name_of};
use super::{Label, Number};

/// What a worker says.
#[derive(Clone, Debug, PartialEq, Eq)]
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
    Received(Label, Number, usize),
    Completed(Label, Number, Outcome),
    Transferred(Label, Number),
    Interrupted(Label, Number),
    /// The notice of the peer's transfer arrived. If it wrote, its pattern was there.
    Noticed(Label, Number),
    Ended(Label, Ending, Outcomes, String),
    Deregistered,
    TurnedAway(String),
    Error(String),
    Idle,
}

/// What the worker did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Accepted,
    Rejected,
    Ignored,
}

/// An [`EndReason`] without its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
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

impl Answer {
    const WORDS: [(&str, Self); 3] =
        [("accepted", Self::Accepted), ("rejected", Self::Rejected), ("ignored", Self::Ignored)];
}

impl Ending {
    const WORDS: [(&str, Self); 11] = [
        ("closed", Self::Closed),
        ("peer-closed", Self::PeerClosed),
        ("aborted", Self::Aborted),
        ("peer-aborted", Self::PeerAborted),
        ("refused", Self::Refused),
        ("rejected", Self::Rejected),
        ("timed-out", Self::TimedOut),
        ("lapsed", Self::Lapsed),
        ("peer-restarted", Self::PeerRestarted),
        ("peer-lost", Self::PeerLost),
        ("broken", Self::Broken),
    ];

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
        match self {
            Self::Requested(_, answer) => ("requested", name_of(&Answer::WORDS, *answer)),
            Self::Connected(_) => ("connected", ""),
            Self::Resumed(_) => ("resumed", ""),
            Self::Merged(..) => ("merged", ""),
            Self::Queued(..) => ("queued", ""),
            Self::Started(..) => ("started", ""),
            Self::Full(..) => ("full", ""),
            Self::Shut(..) => ("shut", ""),
            Self::Writable(_) => ("writable", ""),
            Self::Received(..) => ("received", ""),
            Self::Completed(.., outcome) => ("completed", outcome_word(*outcome)),
            Self::Transferred(..) => ("transferred", ""),
            Self::Interrupted(..) => ("interrupted", ""),
            Self::Noticed(..) => ("noticed", ""),
            Self::Ended(_, ending, ..) => ("ended", name_of(&Ending::WORDS, *ending)),
            Self::Deregistered => ("deregistered", ""),
            Self::TurnedAway(_) => ("turned-away", ""),
            Self::Error(_) => ("error", ""),
            Self::Idle => ("idle", ""),
        }
    }

    fn parse_about(word: &str, label: Label, words: &mut Words<'_>) -> Result<Self, String> {
        Ok(match word {
            "requested" => Self::Requested(label, words.one_of("the answer", &Answer::WORDS)?),
            "connected" => Self::Connected(label),
            "resumed" => Self::Resumed(label),
            "merged" => Self::Merged(label, words.value("into")?),
            "queued" => Self::Queued(label, words.value("id")?),
            "started" => Self::Started(label, words.value("id")?),
            "full" => Self::Full(label, words.value("id")?),
            "shut" => Self::Shut(label, words.value("id")?),
            "writable" => Self::Writable(label),
            "received" => Self::Received(label, words.value("id")?, words.value("bytes")?),
            "completed" => {
                Self::Completed(label, words.value("id")?, words.one_of("the outcome", &OUTCOMES)?)
            }
            "transferred" => Self::Transferred(label, words.value("id")?),
            "interrupted" => Self::Interrupted(label, words.value("id")?),
            "noticed" => Self::Noticed(label, words.value("id")?),
            "ended" => {
                let ending = words.one_of("the reason", &Ending::WORDS)?;
                let outcomes = Outcomes {
                    acknowledged: words.value("acknowledged")?,
                    unknown: words.value("unknown")?,
                    not_sent: words.value("not-sent")?,
                };
                Self::Ended(label, ending, outcomes, words.value("why")?)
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
        let one_line = |text: &str| text.replace(char::is_control, " ");
        f.write_str(word)?;
        match self {
            Self::Requested(label, _) => write!(f, " {label} {case}"),
            Self::Connected(label) | Self::Resumed(label) | Self::Writable(label) => {
                write!(f, " {label}")
            }
            Self::Merged(label, into) => write!(f, " {label} into={into}"),
            Self::Queued(label, id)
            | Self::Started(label, id)
            | Self::Full(label, id)
            | Self::Shut(label, id)
            | Self::Transferred(label, id)
            | Self::Interrupted(label, id)
            | Self::Noticed(label, id) => write!(f, " {label} id={id}"),
            Self::Received(label, id, bytes) => write!(f, " {label} id={id} bytes={bytes}"),
            Self::Completed(label, id, _) => write!(f, " {label} id={id} {case}"),
            Self::Ended(label, _, Outcomes { acknowledged, unknown, not_sent }, why) => write!(
                f,
                " {label} {case} acknowledged={acknowledged} unknown={unknown} \
                 not-sent={not_sent} why={}",
                one_line(why)
            ),
            Self::TurnedAway(why) | Self::Error(why) => write!(f, " why={}", one_line(why)),
            Self::Deregistered | Self::Idle => Ok(()),
        }
    }
}
