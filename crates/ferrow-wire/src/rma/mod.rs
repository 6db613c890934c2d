//! One-sided access over a link.
//!
//! The *initiator* cuts a transfer into requests, and the *target* answers each in turn. They
//! travel in the link's sequence, so they survive a broken stream as messages do.
//!
//! On a network with [`DirectAccess`] the initiator first asks for a *window* on the region, and
//! then moves the data itself. Whatever a window does not allow goes by requests, so only the
//! target ever refuses a transfer, and a provider never sees a bad one.

mod initiator;
mod operation;
mod record;
mod regions;
mod source;
mod target;

use ferrow_core::ConnectionId;

pub(crate) use self::initiator::Initiator;
pub(crate) use self::record::Record;
pub(crate) use self::regions::Regions;
pub(crate) use self::target::Target;
use crate::link::{Context, Link};
use crate::network::{DirectAccess, StreamId};

/// The most that an initiator may have unanswered: the data that it writes or asks for, and
/// [`record::COST_BYTES`] for each request.
const UNANSWERED_BYTES: u64 = 4 << 20;

/// What both roles need of their connection.
pub(crate) struct RmaContext<'a> {
    pub(crate) connection: ConnectionId,
    pub(crate) link: &'a mut Link,
    pub(crate) context: &'a mut Context,
    pub(crate) direct: Option<&'a mut dyn DirectAccess>,
    /// The stream that carries the link now.
    pub(crate) stream: Option<StreamId>,
}
