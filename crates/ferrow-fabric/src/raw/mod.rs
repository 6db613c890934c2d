//! libfabric's objects behind a safe interface. The crate's `unsafe` is all in here.
//!
//! The rule: memory that a provider may touch belongs to the [`Endpoint`], and leaves it only with
//! a completion or after the endpoint has closed.

mod completions;
mod domain;
mod endpoint;
mod events;
mod info;
mod listener;
mod object;
mod packets;
mod shm;
mod slab;
mod transfers;

pub(crate) use self::completions::CompletionError;
pub(crate) use self::domain::Domain;
pub(crate) use self::endpoint::{Endpoint, MAX_NAME_BYTES};
pub(crate) use self::events::ConnectionEvent;
pub(crate) use self::info::{Info, Kind, Query, socket_address};
pub(crate) use self::listener::PassiveEndpoint;
pub(crate) use self::object::{Fabric, library, library_is_inherited};
pub(crate) use self::packets::{Packet, Slot};
pub(crate) use self::shm::SharedMemory;
pub(crate) use self::slab::{BUFFER_BYTES, RECEIVES};
pub(crate) use self::transfers::{Exposure, Memory, RegionPart};
