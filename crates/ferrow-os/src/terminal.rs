//! A pseudo-terminal that passes bytes unchanged.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::libc::{self, TIOCGWINSZ, TIOCSWINSZ};
use nix::pty::{posix_openpt, ptsname_r, unlockpt};
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

/// The reading and the writing end of a new terminal, of the size of the terminal `like`. It is
/// nobody's controlling terminal. Once the writers have gone, a read fails with `EIO`.
///
/// # Errors
/// When the system has no terminal left, or none at all.
pub fn raw_terminal(like: BorrowedFd<'_>) -> io::Result<(OwnedFd, OwnedFd)> {
    let reader = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC)?;
    unlockpt(&reader)?;
    let mut options = File::options();
    let writer = options.write(true).custom_flags(libc::O_NOCTTY).open(ptsname_r(&reader)?)?;
    let mut settings = tcgetattr(&writer)?;
    cfmakeraw(&mut settings);
    tcsetattr(&writer, SetArg::TCSANOW, &settings)?;
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the first call writes one `winsize`, and the second reads it.
    unsafe {
        libc::ioctl(like.as_raw_fd(), TIOCGWINSZ, &raw mut size);
        libc::ioctl(writer.as_raw_fd(), TIOCSWINSZ, &raw const size);
    }
    Ok((reader.into(), writer.into()))
}
