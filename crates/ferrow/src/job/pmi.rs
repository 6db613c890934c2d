//! Version 1 of the Process Management Interface, which MPICH's and Slurm's launchers speak.
//!
//! A request is one line of `name=value` words that starts with `cmd=`, and so is its reply.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ferrow_oob::Error;

use super::variable;

/// No reply is longer.
const LINE_BYTES: u64 = 4096;

/// The connection to the launcher. If the process ends without [`finalize`](Self::finalize), the
/// launcher ends the job.
#[derive(Debug)]
pub(super) struct Pmi {
    pub(super) rank: u32,
    pub(super) size: u32,
    socket: BufReader<File>,
    /// The name of the job's store of keys and values.
    store: String,
}

impl Pmi {
    /// It is `None` if no such launcher started this process.
    pub(super) fn from_environment() -> Result<Option<Self>, Error> {
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        let (descriptor, port) = (variable("PMI_FD"), variable("PMI_PORT"));
        if descriptor.is_empty() && port.is_empty() {
            return Ok(None);
        } else if IS_TAKEN.swap(true, Relaxed) {
            return Err(failure("lets a process join only once"));
        }
        let over = |socket| Self {
            rank: 0,
            size: 0,
            socket: BufReader::new(socket),
            store: String::new(),
        };
        let mut pmi;
        if descriptor.is_empty() {
            let socket =
                TcpStream::connect(&port).map_err(|it| lost(&format!("PMI_PORT {port:?}"), it))?;
            pmi = over(OwnedFd::from(socket).into());
            pmi.ask(&format!("initack pmiid={}", number::<u32>("PMI_ID")?), "initack")?;
            (pmi.size, pmi.rank) =
                (field(&pmi.hear("set")?, "size")?, field(&pmi.hear("set")?, "rank")?);
            pmi.hear("set")?;
        } else {
            let socket = ferrow_os::inherited_socket(number("PMI_FD")?);
            pmi = over(socket.map_err(|it| lost(&format!("PMI_FD {descriptor}"), it))?);
            (pmi.size, pmi.rank) = (number("PMI_SIZE")?, number("PMI_RANK")?);
        }
        if pmi.rank >= pmi.size {
            return Err(failure(&format!("calls this rank {} of {}", pmi.rank, pmi.size)));
        }
        pmi.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        pmi.store = field(&pmi.ask("get_my_kvsname", "my_kvsname")?, "kvsname")?;
        Ok(Some(pmi))
    }

    /// Publishes `value` for after the next barrier. It must be one short word: MPICH's client
    /// counts on 256 bytes for a key and for a value, and Hydra allows a key 64.
    pub(super) fn put(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let request = format!("put kvsname={} key=ferrow-{key} value={value}", self.store);
        self.ask(&request, "put_result").map(drop)
    }

    pub(super) fn get<T: FromStr>(&mut self, key: &str) -> Result<T, Error> {
        field(
            &self.ask(&format!("get kvsname={} key=ferrow-{key}", self.store), "get_result")?,
            "value",
        )
    }

    /// Waits for every rank, for as long as the launcher lives.
    pub(super) fn barrier(&mut self) -> Result<(), Error> {
        self.ask("barrier_in", "barrier_out").map(drop)
    }

    pub(super) fn finalize(&mut self) -> Result<(), Error> {
        self.ask("finalize", "finalize_ack").map(drop)
    }

    fn ask(&mut self, request: &str, reply: &str) -> Result<String, Error> {
        // Hydra takes one read for one request.
        let sent = self.socket.get_mut().write_all(format!("cmd={request}\n").as_bytes());
        sent.map_err(|cause| lost("its socket", cause)).and_then(|()| self.hear(reply))
    }

    fn hear(&mut self, reply: &str) -> Result<String, Error> {
        let mut line = String::new();
        let heard = self.socket.by_ref().take(LINE_BYTES).read_line(&mut line);
        if heard.map_err(|cause| lost("its socket", cause))? == 0 {
            return Err(failure("has gone"));
        }
        let is_due =
            word(&line, "cmd") == Some(reply) && word(&line, "rc").is_none_or(|it| it == "0");
        if !is_due || !line.ends_with('\n') {
            return Err(failure(&format!("said {:?} where {reply} was due", line.trim_end())));
        }
        Ok(line)
    }
}

fn word<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn field<T: FromStr>(line: &str, name: &str) -> Result<T, Error> {
    let value = word(line, name).and_then(|text| text.parse().ok());
    value.ok_or_else(|| failure(&format!("gave no usable {name} in {:?}", line.trim_end())))
}

fn number<T: FromStr>(name: &str) -> Result<T, Error> {
    let text = variable(name);
    text.parse().map_err(|_| Error::CannotJoin(format!("{name} is {text:?}, not a number")))
}

fn lost(way: &str, cause: io::Error) -> Error {
    failure(&format!("cannot be reached through {way}: {cause}"))
}

fn failure(problem: &str) -> Error {
    Error::CannotJoin(format!("its PMI launcher {problem}"))
}
