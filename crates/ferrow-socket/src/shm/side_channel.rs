//! What the socket carries beside the rings: records of one byte.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use bytes::BytesMut;
use ferrow_os::CloseOnFork;
use ferrow_shm::{Borrower, Notice};
use socket2::Socket;

use super::doorbell::PeerDoorbell;

/// The two high bits of a record. The rest is the number of a buffer.
const KIND: u8 = 0xc0;
const WAKE_UP: u8 = 0;
const UNMAP: u8 = 0x40;
const MAP: u8 = 0x80;
const RECORDS_PER_READ: usize = 256;

pub(super) struct SideChannel {
    socket: Arc<CloseOnFork<Socket>>,
    doorbell: Option<PeerDoorbell>,
    records: BytesMut,
}

impl SideChannel {
    pub(super) fn new(socket: Arc<CloseOnFork<Socket>>, doorbell: Option<PeerDoorbell>) -> Self {
        Self { socket, doorbell, records: BytesMut::with_capacity(RECORDS_PER_READ) }
    }

    fn send(&self, record: u8, descriptors: &[OwnedFd]) -> io::Result<()> {
        ferrow_os::send(self.socket.as_fd(), &[IoSlice::new(&[record])], descriptors).map(drop)
    }

    #[cold]
    pub(super) fn wake(&self) {
        if self.doorbell.as_ref().is_none_or(|doorbell| doorbell.ring().is_err()) {
            // A socket that is full already wakes the peer, and one that is broken shows in epoll.
            _ = self.send(WAKE_UP, &[]);
        }
    }

    pub(super) fn tell(&self, notice: Notice<'_>) -> io::Result<()> {
        match notice {
            Notice::Map(number, file) => self.send(MAP | number, &[file.try_clone_to_owned()?]),
            Notice::Unmap(number) => self.send(UNMAP | number, &[]),
        }
    }

    /// Reads the socket once, and returns whether it may hold more. There is no `borrower` for a
    /// peer of another user.
    pub(super) fn read(&mut self, mut borrower: Option<&mut Borrower>) -> io::Result<bool> {
        let mut descriptors = Vec::new();
        self.records.clear();
        let buffers = [(&mut BytesMut::new(), 0), (&mut self.records, RECORDS_PER_READ)];
        let received =
            match ferrow_os::receive(self.socket.as_fd(), buffers, Some(&mut descriptors)) {
                // The ring may still hold the last packets of a peer that has gone.
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionReset
                    ) =>
                {
                    return Ok(false);
                }
                result => result?,
            };
        let mut files = descriptors.iter().map(AsFd::as_fd);
        for record in self.records.iter().filter(|record| **record != WAKE_UP) {
            let notice = match record & KIND {
                MAP => files.next().map(|file| Notice::Map(record & !KIND, file)),
                UNMAP => Some(Notice::Unmap(record & !KIND)),
                _ => None,
            };
            let (notice, borrower) = notice.zip(borrower.as_mut()).ok_or_else(|| {
                io::Error::new(io::ErrorKind::InvalidData, "the peer sent a record that it may not")
            })?;
            borrower.handle(notice)?;
        }
        Ok(received.bytes > 0 && !received.drained)
    }
}
