//! What a cache is called, and how it is to be made.

use std::fmt;
use std::str::FromStr;

use super::Error;

const MAX_TEXT_BYTES: usize = 255;
/// A companion has its owner's key, with this before the session.
const COMPANION_PREFIX: &str = "\0companion\0";

/// The session of those who name none. It always exists.
pub const DEFAULT_SESSION: &str = "default";

/// Names a cache: a session, a name, and a fingerprint of the pipeline that made its rows. Each is
/// any text of up to 255 bytes, and only the fingerprint may be empty. A `&str` is a key too.
///
/// A key without a fingerprint finds the only cache of its name, and creates one whose
/// fingerprint is empty.
///
/// ```
/// let key = ferrow_cache::Key::new("train").in_session("sweep").with_fingerprint("resize-224");
/// assert_eq!(key.to_string(), r#""train" (fingerprint "resize-224") in session "sweep""#);
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub(crate) session: Box<str>,
    pub(crate) name: Box<str>,
    pub(crate) fingerprint: Option<Box<str>>,
}

impl Key {
    /// The cache called `name` in the default session.
    pub fn new(name: impl Into<String>) -> Self {
        Self { session: DEFAULT_SESSION.into(), name: name.into().into(), fingerprint: None }
    }

    /// The same name in another session.
    pub fn in_session(self, session: impl Into<String>) -> Self {
        Self { session: session.into().into(), ..self }
    }

    /// The cache of this name that the pipeline with `fingerprint` made.
    pub fn with_fingerprint(self, fingerprint: impl Into<String>) -> Self {
        Self { fingerprint: Some(fingerprint.into().into()), ..self }
    }

    /// The session.
    pub fn session(&self) -> &str {
        &self.session
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The fingerprint, which is empty if there is none.
    pub fn fingerprint(&self) -> &str {
        self.fingerprint.as_deref().unwrap_or_default()
    }

    /// The key of a second cache that belongs to this one, and that no list or count shows. It
    /// needs no session, and may be created before its owner. It goes when its owner is dropped
    /// or evicted, and only then. While it is open its owner is not evicted. Without an owner it
    /// is evicted and pruned like any recomputable cache.
    ///
    /// A key without a fingerprint stands for the owner whose fingerprint is empty.
    pub fn companion(&self) -> Self {
        let session = companion_session(self.owners_session());
        self.clone().in_session(session).with_fingerprint(self.fingerprint())
    }

    pub(crate) fn is_companion(&self) -> bool {
        self.session.starts_with(COMPANION_PREFIX)
    }

    /// The key that this is the companion of, or else the key itself.
    pub(crate) fn owner(&self) -> Self {
        self.clone().in_session(self.owners_session())
    }

    fn owners_session(&self) -> &str {
        self.session.strip_prefix(COMPANION_PREFIX).unwrap_or(&self.session)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_session(self.owners_session())?;
        check_text("a cache's name", &self.name, 1)?;
        check_text("a fingerprint", self.fingerprint(), 0)
    }
}

/// Where the companions of the caches in `session` are.
pub(crate) fn companion_session(session: &str) -> String {
    format!("{COMPANION_PREFIX}{session}")
}

pub(crate) fn check_session(session: &str) -> Result<(), Error> {
    if session.starts_with(COMPANION_PREFIX) {
        let problem = format!("a session's name cannot start with {COMPANION_PREFIX:?}");
        return Err(Error::Invalid(problem));
    }
    check_text("a session's name", session, 1)
}

fn check_text(what: &str, text: &str, fewest: usize) -> Result<(), Error> {
    if (fewest..=MAX_TEXT_BYTES).contains(&text.len()) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "{what} takes {fewest} to {MAX_TEXT_BYTES} bytes, and this one has {}",
        text.len()
    )))
}

impl<T: AsRef<str> + ?Sized> From<&T> for Key {
    fn from(name: &T) -> Self {
        Self::new(name.as_ref())
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}

impl From<&Self> for Key {
    fn from(key: &Self) -> Self {
        key.clone()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.name)?;
        if !self.fingerprint().is_empty() {
            write!(f, " (fingerprint {:?})", self.fingerprint())?;
        }
        if self.owners_session() != DEFAULT_SESSION {
            write!(f, " in session {:?}", self.owners_session())?;
        }
        if self.is_companion() {
            f.write_str(" (its companion)")?;
        }
        Ok(())
    }
}

/// How to make a cache. Those who attach to an existing one get the options of its creator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheOptions {
    pub(crate) memory_limit: Option<u64>,
    pub(crate) spill: Option<bool>,
    pub(crate) recomputable: bool,
}

impl CacheOptions {
    /// No limit but the server's budget, spilling if the server can, and never dropped unasked.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the most memory that its rows and index take.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Demands that its rows are written to disk, or that they are not.
    pub fn spill(self, spill: bool) -> Self {
        Self { spill: Some(spill), ..self }
    }

    /// Lets it be dropped while no client has it open: by [`Client::prune`](crate::Client::prune),
    /// and by the server to make room. When the disk is full its rows are kept in memory alone, and
    /// in a pool other members stand in for one that is lost.
    pub fn recomputable(self) -> Self {
        Self { recomputable: true, ..self }
    }

    /// Whether rows that the disk does not take may be kept in memory alone.
    pub(crate) fn can_do_without_disk(self) -> bool {
        self.recomputable && self.spill != Some(true)
    }
}

/// The right to fill a cache that is loading, and to end its load. It goes to another process as
/// text: whatever is displayed parses back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie(pub(crate) u64);

impl fmt::Display for Cookie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Cookie {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let cookie = u64::from_str_radix(text.trim(), 16).map(Self);
        cookie.map_err(|_| Error::Invalid(format!("{text:?} is not the cookie of a load")))
    }
}
