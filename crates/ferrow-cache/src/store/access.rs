//! Who may change what, on a server that is shared with a group.

use bincode::{Decode, Encode};

use super::entry::Entry;
use crate::protocol::Refusal;

/// Whom a client acts as, or whose a cache is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub(crate) struct User(
    /// The id of another user of this machine. There is none for the server's own user and the
    /// holders of its secret, who are its owner.
    pub(crate) Option<u32>,
);

impl User {
    pub(crate) const OWNER: Self = Self(None);

    /// Fails unless this is the server's owner, who alone may do `action`.
    pub(crate) fn check_owner(self, action: &str) -> Result<(), Refusal> {
        match self {
            Self::OWNER => Ok(()),
            _ => Err(Refusal::NotPermitted(format!("only the server's owner may {action}"))),
        }
    }

    /// Fails unless this user may write and drop `entry`.
    pub(crate) fn check_may_change(self, entry: &Entry) -> Result<(), Refusal> {
        if self == Self::OWNER { Ok(()) } else { self.check_created(entry) }
    }

    /// Whoever asks to create a cache takes its rows for their own, so even the owner is refused
    /// another user's.
    pub(crate) fn check_created(self, entry: &Entry) -> Result<(), Refusal> {
        match entry.creator {
            creator if creator == self => Ok(()),
            User(creator) => Err(Refusal::another_users(&entry.key, creator)),
        }
    }
}
