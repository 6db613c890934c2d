//! Reading a stream socket into memory that was never initialised, and passing descriptors.

use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytes::BytesMut;
use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{self, ControlMessage, MsgFlags};

/// Room for the kernel's `SCM_MAX_FD`, 253, and a header.
const CONTROL_WORDS: usize = 130;
/// Up to this size, joining the parts on the stack costs less than a vectored call.
const JOINED_BYTES: usize = 512;

/// What one [`receive`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// The bytes appended. Zero is the end of the stream.
    pub bytes: usize,
    /// Whether the socket had no more bytes to give at that moment.
    pub drained: bool,
}

/// Appends to each buffer in turn at most the number of bytes given with it, and never past its
/// capacity. Descriptors that came with the bytes go to `descriptors`, if it is given.
///
/// # Errors
/// As recvmsg(2). Also when descriptors were lost because the process has too many open.
pub fn receive(
    socket: BorrowedFd<'_>,
    mut buffers: [(&mut BytesMut, usize); 2],
    descriptors: Option<&mut Vec<OwnedFd>>,
) -> io::Result<Received> {
    let mut parts = buffers.each_mut().map(|(buffer, most)| {
        let spare = buffer.spare_capacity_mut();
        libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: spare.len().min(*most) }
    });
    let (bytes, stopped_early) = match (parts, descriptors) {
        ([first, only], None) if first.iov_len == 0 => {
            // SAFETY: `only` is spare capacity of a buffer that is borrowed for this call.
            let result = unsafe { libc::recv(socket.as_raw_fd(), only.iov_base, only.iov_len, 0) };
            (Errno::result(result)? as usize, false)
        }
        // SAFETY: `parts` are spare capacity of buffers that are borrowed for this call.
        (_, descriptors) => unsafe { receive_message(socket, &mut parts, descriptors)? },
    };
    let mut left = bytes;
    for ((buffer, _), part) in buffers.iter_mut().zip(&parts) {
        let filled = left.min(part.iov_len);
        // SAFETY: the kernel fills the parts in order, so it wrote `filled` bytes to this one.
        unsafe { buffer.set_len(buffer.len() + filled) };
        left -= filled;
    }
    Ok(Received { bytes, drained: !stopped_early && bytes < parts[0].iov_len + parts[1].iov_len })
}

/// Like [`receive`], where the first bytes go to `first`, and no descriptors are taken.
///
/// # Errors
/// As recvmsg(2).
pub fn receive_into(
    socket: BorrowedFd<'_>,
    first: &mut [u8],
    (rest, most): (&mut BytesMut, usize),
) -> io::Result<Received> {
    let spare = rest.spare_capacity_mut();
    let mut parts = [
        libc::iovec { iov_base: first.as_mut_ptr().cast(), iov_len: first.len() },
        libc::iovec { iov_base: spare.as_mut_ptr().cast(), iov_len: spare.len().min(most) },
    ];
    // SAFETY: both parts are borrowed for this call.
    let (bytes, _) = unsafe { receive_message(socket, &mut parts, None)? };
    // SAFETY: the kernel fills the parts in order, so what `first` did not take is in `rest`.
    unsafe { rest.set_len(rest.len() + bytes.saturating_sub(first.len())) };
    Ok(Received { bytes, drained: bytes < parts[0].iov_len + parts[1].iov_len })
}

/// Returns the bytes read, and whether descriptors came: the kernel ends a read at those.
///
/// # Safety
/// `parts` must be valid for writes.
unsafe fn receive_message(
    socket: BorrowedFd<'_>,
    parts: &mut [libc::iovec; 2],
    descriptors: Option<&mut Vec<OwnedFd>>,
) -> io::Result<(usize, bool)> {
    let mut control = [0_u64; CONTROL_WORDS];
    // SAFETY: a `msghdr` of zeros is valid, and names no buffers.
    let mut header: libc::msghdr = unsafe { std::mem::zeroed() };
    header.msg_iov = parts.as_mut_ptr();
    header.msg_iovlen = 2;
    if descriptors.is_some() {
        header.msg_control = control.as_mut_ptr().cast();
        header.msg_controllen = size_of_val(&control) as _;
    }
    // SAFETY: the caller vouches for `parts`, and `control` is as long as the header says.
    let result = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut header, libc::MSG_CMSG_CLOEXEC) };
    let bytes = Errno::result(result)? as usize;
    let Some(descriptors) = descriptors else { return Ok((bytes, false)) };

    // SAFETY: the kernel left whole, aligned control messages in `control`. The descriptors in
    // one of type `SCM_RIGHTS` are new in this process, so nothing else owns them.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(message) = next.as_ref() {
            if (message.cmsg_level, message.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let count = (message.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
                let first = libc::CMSG_DATA(next).cast::<RawFd>();
                descriptors.extend((0..count).map(|at| OwnedFd::from_raw_fd(first.add(at).read())));
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
    }
    if header.msg_flags & libc::MSG_CTRUNC != 0 {
        return Err(io::Error::other(
            "descriptors were lost: this process has too many open files",
        ));
    }
    Ok((bytes, header.msg_controllen != 0))
}

/// Writes `parts` in order, with `descriptors` attached to the first byte, and returns how many
/// bytes went. A closed peer is an error, never SIGPIPE.
///
/// # Errors
/// As sendmsg(2).
pub fn send(
    socket: BorrowedFd<'_>,
    parts: &[IoSlice<'_>],
    descriptors: &[OwnedFd],
) -> io::Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), MsgFlags::MSG_NOSIGNAL);
    if !descriptors.is_empty() {
        let raw: Vec<RawFd> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
        let rights = [ControlMessage::ScmRights(&raw)];
        return Ok(socket::sendmsg::<()>(socket, parts, &rights, flags, None)?);
    }
    if parts.iter().map(|part| part.len()).sum::<usize>() > JOINED_BYTES {
        return Ok(socket::sendmsg::<()>(socket, parts, &[], flags, None)?);
    }
    let mut joined = [0; JOINED_BYTES];
    let mut length = 0;
    for part in parts {
        joined[length..][..part.len()].copy_from_slice(part);
        length += part.len();
    }
    Ok(socket::send(socket, &joined[..length], flags)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    #[test]
    fn bytes_fill_the_buffers_in_order_and_descriptors_come_along() {
        let (left, right) = UnixStream::pair().unwrap();
        let passed = [OwnedFd::from(tempfile::tempfile().unwrap())];
        send(left.as_fd(), &[IoSlice::new(b"abc"), IoSlice::new(b"de")], &passed).unwrap();

        let (mut first, mut second) = (BytesMut::with_capacity(9), BytesMut::with_capacity(9));
        let mut descriptors = Vec::new();
        let buffers = [(&mut first, 2), (&mut second, usize::MAX)];
        let received = receive(right.as_fd(), buffers, Some(&mut descriptors)).unwrap();

        assert_eq!(received, Received { bytes: 5, drained: false });
        assert_eq!((&first[..], &second[..]), (&b"ab"[..], &b"cde"[..]));
        assert_eq!(descriptors.len(), 1);
    }
}
