//! libfabric's objects behind a safe interface. The crate's `unsafe` is all in here.
//!
//! The rule: memory that a provider may touch belongs to the [`Queue`], and leaves it only with a
//! completion or after the endpoint that used it has closed.

mod buffers;
mod completions;
mod domain;
mod drain;
mod events;
mod info;
mod listener;
mod object;
mod operations;
mod packets;
mod peers;
mod pool;
mod precautions;
mod queue;
mod registrations;
mod shm;
mod transfers;
mod watch;

pub(crate) use self::events::{Change, ConnectionRequest};
pub(crate) use self::info::{Card, Info, Kind, Query, socket_address};
pub(crate) use self::listener::PassiveEndpoint;
pub(crate) use self::object::{MAX_NAME_BYTES, Name, library, library_is_inherited};
pub(crate) use self::packets::{Draft, Packet};
pub(crate) use self::peers::Seat;
pub(crate) use self::pool::cut;
pub(crate) use self::precautions::prepare_process;
pub(crate) use self::queue::{Completion, Fault, Queue, SMALLEST_PACKET_BYTES};
pub(crate) use self::shm::SharedMemory;
pub(crate) use self::transfers::{Exposure, Memory, RegionPart};
pub(crate) use self::watch::Watch;
