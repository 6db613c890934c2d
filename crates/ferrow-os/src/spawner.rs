//! Starting many processes that die with their parent.
//!
//! `posix_spawn` cannot ask for a signal on the parent's death, and `fork` copies page tables that
//! `exec` throws away. So this does what `posix_spawn` does, with that one call added.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::{env, io, mem, ptr};

use nix::errno::Errno;
use nix::libc::{self, c_char};
use nix::sched::{CloneFlags, clone};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid, getppid, setpgid};

/// Beyond a copy of the arguments' pointers, which `execvpe` makes for a script.
const STACK_BYTES: usize = 128 << 10;

/// Starts one command again and again, each time as `die_with_parent` would, and with the same
/// caveats. The caller reaps the processes.
#[derive(Debug)]
pub struct Spawner {
    arguments: Vec<CString>,
    /// Each variable's name, and the whole of `NAME=VALUE`.
    inherited: Vec<(OsString, CString)>,
    group: Pid,
    stack: Vec<u8>,
}

impl Spawner {
    /// For `command`, a program that is looked up in `PATH` and its arguments. The processes join
    /// the process `group`, or with 0 each leads its own.
    ///
    /// # Errors
    /// When `command` is empty, or holds a zero byte.
    pub fn new(command: &[OsString], group: i32) -> io::Result<Self> {
        if command.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "there is no command"));
        }
        let inherit = |(name, value): (OsString, OsString)| {
            assignment(&name, &value).map(|assignment| (name, assignment))
        };
        let arguments = command.iter().map(|it| CString::new(it.as_bytes()));
        Ok(Self {
            arguments: arguments.collect::<Result<_, _>>()?,
            inherited: env::vars_os().map(inherit).collect::<Result<_, _>>()?,
            group: Pid::from_raw(group),
            stack: vec![0; STACK_BYTES + command.len() * size_of::<usize>()],
        })
    }

    /// Starts the command with `variables` added to the environment, and with `standard` as its
    /// input, output and errors. None of those may be one of this process's own three. Returns
    /// the process id.
    ///
    /// # Errors
    /// As execve(2), or when the system allows no more processes.
    pub fn spawn(
        &mut self,
        variables: &[(&str, OsString)],
        standard: [BorrowedFd<'_>; 3],
    ) -> io::Result<u32> {
        let standard = standard.map(|descriptor| descriptor.as_raw_fd());
        if standard.iter().any(|descriptor| *descriptor <= libc::STDERR_FILENO) {
            return Err(Errno::EBADF.into());
        }
        let added = variables.iter().map(|(name, value)| assignment(name.as_ref(), value));
        let added = added.collect::<io::Result<Vec<_>>>()?;
        let kept =
            self.inherited.iter().filter(|(name, _)| variables.iter().all(|it| it.0 != name));
        let environment = pointers(kept.map(|(_, assignment)| assignment).chain(&added));
        let arguments = pointers(&self.arguments);

        let (parent, group, mut failure) = (getpid(), self.group, None);
        let child = Box::new(|| {
            let Err(errno) = become_program(parent, group, standard, &arguments, &environment);
            failure = Some(errno);
            127
        });
        let (flags, mask) = (CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, SigSet::all());
        let mask = mask.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        // SAFETY: this thread rests until the child has called exec or ended. Until then the child
        // runs on a stack of its own, makes only system calls, and can run no signal handler.
        let started = unsafe { clone(child, &mut self.stack, flags, Some(libc::SIGCHLD)) };
        mask.thread_set_mask()?;
        let child = started?;
        let Some(errno) = failure else { return Ok(child.as_raw() as u32) };
        _ = waitpid(child, None);
        Err(errno.into())
    }
}

fn assignment(name: &OsStr, value: &OsStr) -> io::Result<CString> {
    Ok(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?)
}

fn pointers<'a>(strings: impl IntoIterator<Item = &'a CString>) -> Vec<*const c_char> {
    strings.into_iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
}

/// Runs in the parent's memory, so it must not allocate, lock or panic.
fn become_program(
    parent: Pid,
    group: Pid,
    standard: [RawFd; 3],
    arguments: &[*const c_char],
    environment: &[*const c_char],
) -> nix::Result<Infallible> {
    set_pdeathsig(Signal::SIGKILL)?;
    // No signal comes for a parent that died before the call above.
    if getppid() != parent {
        return Err(Errno::ESRCH);
    }
    setpgid(Pid::from_raw(0), group)?;
    for (place, descriptor) in (0..).zip(standard) {
        // SAFETY: the child has a descriptor table of its own.
        Errno::result(unsafe { libc::dup2(descriptor, place) })?;
    }
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: zeros are a valid action, and the child has a table of handlers of its own.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            let is_caught = ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction);
            // Rust ignores SIGPIPE, and other programs do not expect that.
            if is_caught || signal == libc::SIGPIPE {
                libc::signal(signal, libc::SIG_DFL);
            }
        }
    }
    SigSet::empty().thread_set_mask()?;
    // SAFETY: both lists end with a null pointer, and their strings outlive the call.
    unsafe { libc::execvpe(arguments[0], arguments.as_ptr(), environment.as_ptr()) };
    Err(Errno::last())
}

#[cfg(test)]
mod tests {
    use super::*;
    use nix::sys::wait::WaitStatus;
    use std::io::Read;
    use std::os::fd::AsFd;

    /// Starts `command` on a thread that ends with the first byte of its output.
    fn spawn(command: &[&str]) -> io::Result<(Pid, u8)> {
        let mut spawner = Spawner::new(&Vec::from_iter(command.iter().map(OsString::from)), 0)?;
        let start = move || {
            let ((mut reader, writer), mut first) = (io::pipe()?, [0]);
            let child = spawner.spawn(&[("HOME", "elsewhere".into())], [writer.as_fd(); 3])?;
            reader.read_exact(&mut first)?;
            Ok((Pid::from_raw(child as i32), first[0]))
        };
        std::thread::spawn(start).join().unwrap()
    }

    #[test]
    fn a_child_has_its_variables_and_is_killed_when_its_spawner_ends() {
        let (child, first) = spawn(&["sh", "-c", "echo $HOME; exec sleep 60"]).unwrap();
        assert_eq!(first, b'e');
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Signaled(child, Signal::SIGKILL, false)));
    }

    #[test]
    fn a_program_that_does_not_exist_is_an_error() {
        assert_eq!(spawn(&["/no/such/program"]).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
