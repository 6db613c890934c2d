use std::fmt::{self, Display};
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use ferrow_core::{Class, ConnectOptions};
use strum::IntoStaticStr;

use super::words::{Time, Words, name_of, write_flags};

/// The most bytes, and the most messages, in one `send`.
const MAX_BURST_BYTES: usize = 256 << 20;
const MAX_BURST_MESSAGES: usize = 100_000;

/// Names a message or a transfer, and fixes its bytes.
pub(crate) type Number = u32;

/// Names a connection at both its ends. If the same dial makes a second request, that is `7.1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Default)]
pub(crate) struct Label {
    pub(crate) dial: u32,
    pub(crate) repeat: u32,
}

/// What a worker is told. A `Target` is an address, or in a script the worker that has it.
#[derive(Clone, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Command<Target> {
    Dial(Label, Dial, Target),
    On(Label, Action),
    Loan(Fill),
    Drop(Number),
    Stall,
    Resume,
    Sync,
    Quit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dial {
    pub(crate) shared: bool,
    pub(crate) timeout: Duration,
    pub(crate) class: Class,
    pub(crate) waits_for_listener: bool,
}

/// What is done to one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub(crate) enum Action {
    Accept,
    Reject,
    Disconnect(Duration),
    Pause,
    Unpause,
    Send(Burst),
    /// Sends the payload that is held as `of`.
    Forward {
        number: Number,
        of: Number,
    },
    InPlace,
    Copy,
    Hold,
    Release,
    Exchange(Number),
    Reuse,
    Free,
    Prepare(Span),
    Read(Span),
    Write(Span),
    Wait(Condition, Option<Duration>),
}

/// Messages with consecutive numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Burst {
    pub(crate) first: Number,
    pub(crate) count: u32,
    pub(crate) bytes: usize,
    pub(crate) owned: bool,
    /// Whether each is a loan, which is always sent as owned.
    pub(crate) lent: bool,
    /// Whether they go without tokens.
    pub(crate) silent: bool,
    pub(crate) urgent: bool,
}

/// A loan whose payload starts at `offset`, and is the rest of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fill {
    pub(crate) number: Number,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
}

/// The part of a region that one transfer covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Default)]
pub(crate) struct Span {
    pub(crate) number: Number,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
    pub(crate) fenced: bool,
}

/// What a wait is for. The end of the connection ends any wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase", prefix = "wait ")]
pub(crate) enum Condition {
    Connection,
    Room,
    Flush,
    End,
    Exchange,
    Message(Number),
    Completion(Number),
    Transfer(Number),
}

const CLASSES: [(&str, Class); 3] = [
    ("ordered", Class::ReliableOrdered),
    ("unordered", Class::ReliableUnordered),
    ("unreliable", Class::Unreliable),
];

impl Label {
    pub(crate) fn of(dial: u32) -> Self {
        Self { dial, repeat: 0 }
    }
}

impl FromStr for Label {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (dial, repeat) = text.split_once('.').unwrap_or((text, "0"));
        Ok(Self { dial: dial.parse()?, repeat: repeat.parse()? })
    }
}

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { dial, repeat: 0 } => write!(f, "{dial}"),
            Self { dial, repeat } => write!(f, "{dial}.{repeat}"),
        }
    }
}

impl Burst {
    pub(crate) fn numbers(self) -> Range<Number> {
        self.first..self.first.saturating_add(self.count)
    }

    fn parse(words: &mut Words<'_>) -> Result<Self, String> {
        let count = words.count("count", 1, MAX_BURST_MESSAGES)?;
        Ok(Self {
            first: words.value("id")?,
            count: count as u32,
            bytes: words.count("bytes", 0, MAX_BURST_BYTES / count.max(1))?,
            owned: words.flag("owned"),
            lent: words.flag("loan"),
            silent: words.flag("silent"),
            urgent: words.flag("urgent"),
        })
    }
}

impl Fill {
    fn parse(words: &mut Words<'_>) -> Result<Self, String> {
        let offset = words.count("offset", 0, MAX_BURST_BYTES)?;
        let bytes = words.count("bytes", 0, MAX_BURST_BYTES - offset)?;
        Ok(Self { number: words.value("id")?, offset, bytes })
    }
}

impl Span {
    /// The size of every region: more than one request of an emulated transfer carries.
    pub(crate) const REGION_BYTES: usize = 320 << 10;

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.offset < other.offset + other.bytes && other.offset < self.offset + self.bytes
    }

    fn parse(words: &mut Words<'_>) -> Result<Self, String> {
        let offset = words.count("offset", 0, Self::REGION_BYTES)?;
        let rest = Self::REGION_BYTES - offset;
        let bytes = words.count("bytes", rest, rest)?;
        Ok(Self { number: words.value("id")?, offset, bytes, fenced: words.flag("fenced") })
    }
}

impl Condition {
    fn parse(word: &str, words: &mut Words<'_>) -> Result<Self, String> {
        Ok(match word {
            "connection" => Self::Connection,
            "room" => Self::Room,
            "flush" => Self::Flush,
            "end" => Self::End,
            "exchange" => Self::Exchange,
            "message" => Self::Message(words.value("id")?),
            "completion" => Self::Completion(words.value("id")?),
            "transfer" => Self::Transfer(words.value("id")?),
            _ => return Err(format!("{word:?} is nothing to wait for")),
        })
    }
}

impl<Target> Command<Target> {
    /// The words with which it starts.
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Dial(_, dial, _) => {
                if dial.shared {
                    "peer"
                } else {
                    "connect"
                }
            }
            Self::On(_, Action::Wait(condition, _)) => condition.into(),
            Self::On(_, action) => action.into(),
            other => other.into(),
        }
    }

    pub(crate) fn map_target<T>(&self, map: impl FnOnce(&Target) -> T) -> Command<T> {
        match self {
            Self::Dial(label, dial, target) => Command::Dial(*label, *dial, map(target)),
            Self::On(label, action) => Command::On(*label, *action),
            Self::Loan(fill) => Command::Loan(*fill),
            Self::Drop(number) => Command::Drop(*number),
            Self::Stall => Command::Stall,
            Self::Resume => Command::Resume,
            Self::Sync => Command::Sync,
            Self::Quit => Command::Quit,
        }
    }
}

impl<Target: FromStr<Err: Display>> FromStr for Command<Target> {
    type Err = String;

    fn from_str(line: &str) -> Result<Self, String> {
        let mut words = Words::new(line);
        let timeout = |words: &mut Words<'_>| {
            words.time("timeout").map(|given| given.unwrap_or(ConnectOptions::default().timeout))
        };
        let action = match words.word("the command")? {
            "stall" => return words.finish(Self::Stall),
            "resume" => return words.finish(Self::Resume),
            "sync" => return words.finish(Self::Sync),
            "quit" => return words.finish(Self::Quit),
            "loan" => return Fill::parse(&mut words).and_then(|it| words.finish(Self::Loan(it))),
            "drop" => return words.value("id").and_then(|id| words.finish(Self::Drop(id))),
            word @ ("connect" | "peer") => {
                let class = CLASSES.into_iter().find(|(name, _)| words.flag(name));
                let dial = Dial {
                    shared: word == "peer",
                    timeout: timeout(&mut words)?,
                    class: class.map(|(_, class)| class).unwrap_or_default(),
                    waits_for_listener: words.flag("patient"),
                };
                let target = words.value("to")?;
                let label = Label::of(words.next("the connection")?);
                return words.finish(Self::Dial(label, dial, target));
            }
            "accept" => Action::Accept,
            "reject" => Action::Reject,
            "disconnect" => Action::Disconnect(timeout(&mut words)?),
            "pause" => Action::Pause,
            "unpause" => Action::Unpause,
            "send" => Action::Send(Burst::parse(&mut words)?),
            "forward" => Action::Forward { number: words.value("id")?, of: words.value("of")? },
            "in-place" => Action::InPlace,
            "copy" => Action::Copy,
            "hold" => Action::Hold,
            "release" => Action::Release,
            "exchange" => Action::Exchange(words.value("id")?),
            "reuse" => Action::Reuse,
            "free" => Action::Free,
            "prepare" => Action::Prepare(Span::parse(&mut words)?),
            "read" => Action::Read(Span::parse(&mut words)?),
            "write" => Action::Write(Span::parse(&mut words)?),
            "wait" => {
                let condition = Condition::parse(words.word("what to wait for")?, &mut words)?;
                Action::Wait(condition, words.time("timeout")?)
            }
            word => return Err(format!("{word:?} is not a command")),
        };
        let label = words.next("the connection")?;
        words.finish(Self::On(label, action))
    }
}

impl<Target: Display> Display for Command<Target> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Dial(label, Dial { timeout, class, waits_for_listener, .. }, target) => {
                write!(f, " {label} timeout={}", Time(*timeout))?;
                let class = (name_of(&CLASSES, *class), *class != Class::default());
                write_flags(f, &[class, ("patient", *waits_for_listener)])?;
                write!(f, " to={target}")
            }
            Self::On(label, action) => write!(f, " {label}").and_then(|()| action.write_values(f)),
            Self::Loan(Fill { number, offset, bytes }) => {
                write!(f, " id={number} offset={offset} bytes={bytes}")
            }
            Self::Drop(number) => write!(f, " id={number}"),
            _ => Ok(()),
        }
    }
}

impl Action {
    fn write_values(self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Condition::{Completion, Message, Transfer};
        if let Self::Exchange(id) | Self::Wait(Message(id) | Completion(id) | Transfer(id), _) =
            self
        {
            write!(f, " id={id}")?;
        }
        match self {
            Self::Disconnect(timeout) | Self::Wait(_, Some(timeout)) => {
                write!(f, " timeout={}", Time(timeout))
            }
            Self::Send(Burst { first, count, bytes, owned, lent, silent, urgent }) => {
                write!(f, " id={first} bytes={bytes}")?;
                if count != 1 {
                    write!(f, " count={count}")?;
                }
                write_flags(
                    f,
                    &[("owned", owned), ("loan", lent), ("silent", silent), ("urgent", urgent)],
                )
            }
            Self::Forward { number, of } => write!(f, " id={number} of={of}"),
            Self::Prepare(span) | Self::Read(span) | Self::Write(span) => {
                write!(f, " id={} offset={} bytes={}", span.number, span.offset, span.bytes)?;
                write_flags(f, &[("fenced", span.fenced)])
            }
            _ => Ok(()),
        }
    }
}
