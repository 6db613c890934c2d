//! An open cache's dealings with the server.

use std::os::fd::AsFd;
use std::sync::Arc;

use ferrow_shm::{Index, Segment};

use super::link::{Exchange, Link, unexpected_reply};
use crate::protocol::{MAX_FETCH_IDS, Reply, Request};
use crate::row_stream::{Piece, Unpacker};
use crate::view::View;
use crate::{CacheInfo, Error};

/// One `Open`. While it lives, a local cache counts against the budget even if it is dropped.
pub(super) struct Attachment {
    pub(super) link: Arc<Link>,
    pub(super) info: CacheInfo,
}

impl Attachment {
    /// Maps the index and every segment.
    pub(super) fn map(&self) -> Result<View, Error> {
        let CacheInfo { name, generation, layout, .. } = &self.info;
        let mut mapped = Vec::new();
        loop {
            let request =
                Request::Map { generation: *generation, first_segment: mapped.len() as u32 };
            let (Reply::Mapped { segments }, message) = self.link.call(name, &request)? else {
                return Err(unexpected_reply());
            };
            let (index, more) = message.descriptors().split_first().ok_or_else(unexpected_reply)?;
            for segment in more {
                mapped
                    .push(Segment::open(segment.as_fd()).map_err(Error::io("map a cache's rows"))?);
            }
            if mapped.len() >= segments as usize {
                let index = Index::open(index.as_fd()).map_err(Error::io("map a cache's index"))?;
                return Ok(View { index, segments: mapped, common: layout.clone() });
            } else if more.is_empty() {
                return Err(unexpected_reply());
            }
        }
    }

    /// Asks the server for rows, and shows `visit` each id with its pieces as they arrive.
    pub(super) fn fetch<E: From<Error>>(
        &self,
        ids: &[u64],
        mut visit: impl FnMut(u64, Option<Piece<'_>>) -> Result<(), E>,
    ) -> Result<(), E> {
        ids.chunks(MAX_FETCH_IDS).try_for_each(|ids| {
            let request =
                Request::Fetch { generation: self.info.generation, ids: ids.len() as u32 };
            let payload: Vec<u8> = ids.iter().flat_map(|id| id.to_le_bytes()).collect();
            self.link.exchange(&self.info.name, |exchange| {
                let number = exchange.send(&request, payload.into())?;
                receive_rows(exchange, number, ids, &mut visit)
                    .inspect_err(|_| self.link.notify(&Request::Cancel, number))
            })
        })
    }
}

fn receive_rows<E: From<Error>>(
    exchange: &mut Exchange<'_>,
    number: u64,
    ids: &[u64],
    visit: &mut impl FnMut(u64, Option<Piece<'_>>) -> Result<(), E>,
) -> Result<(), E> {
    let mut stream = Unpacker::default();
    while stream.whole_rows() != Some(ids.len() as u64) {
        let (Reply::Rows(runs), message) = exchange.receive(number)? else {
            return Err(unexpected_reply().into());
        };
        stream.feed(&runs, message.payload(), |position, piece| {
            visit(*ids.get(position as usize).ok_or_else(unexpected_reply)?, piece)
        })?;
    }
    Ok(())
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if self.link.is_local {
            self.link.notify(&Request::Close { generation: self.info.generation }, 0);
        }
    }
}
