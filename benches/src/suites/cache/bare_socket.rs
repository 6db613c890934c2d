//! The least that serving batches over TCP can cost: ids one way and rows the other, with no
//! framing, and no copy but the kernel's.

use std::io::{IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;

use super::rows::Rows;
use crate::{hear, tell};

pub(super) fn serve() -> Result<()> {
    let rows: Rows = hear()?;
    let (array, listener) = (rows.array()?, TcpListener::bind("127.0.0.1:0")?);
    tell(&listener.local_addr()?.to_string())?;
    let (mut socket, _) = listener.accept()?;
    socket.set_nodelay(true)?;
    let mut count = [0; 8];
    while socket.read_exact(&mut count).is_ok() {
        let mut ids = vec![[0; 8]; u64::from_le_bytes(count) as usize];
        socket.read_exact(ids.as_flattened_mut())?;
        let row = |id| &array[u64::from_le_bytes(id) as usize * rows.row_bytes..][..rows.row_bytes];
        let mut slices: Vec<_> = ids.into_iter().map(row).map(IoSlice::new).collect();
        let mut unsent = &mut slices[..];
        while !unsent.is_empty() {
            let sent = socket.write_vectored(unsent)?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
    }
    Ok(())
}

pub(super) fn fetch(socket: &mut TcpStream, ids: &[u64], out: &mut [u8]) -> Result<()> {
    let words = std::iter::once(ids.len() as u64).chain(ids.iter().copied());
    socket.write_all(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())?;
    Ok(socket.read_exact(out)?)
}
