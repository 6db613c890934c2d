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
const MAX_LINE_BYTES: u64 = 4096;

/// The connection to the launcher. If the process ends without [`finalize`](Self::finalize), the
/// launcher ends the job.
#[derive(Debug)]
pub(super) struct Pmi {
    pub(super) rank: u32,
    pub(super) size: u32,
    socket: BufReader<File>,
    /// The name of the job's store of keys and values.
    kvs_name: String,
}

impl Pmi {
    /// It is `None` if no such launcher started this process.
    pub(super) fn from_environment() -> Result<Option<Self>, Error> {
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        let (descriptor, port) = (variable("PMI_FD"), variable("PMI_PORT"));
        if descriptor.is_empty() && port.is_empty() {
            return Ok(None);
        } else if IS_TAKEN.swap(true, Relaxed) {
            return Err(launcher_error("lets a process join only once"));
        }
        let with_socket = |socket| Self {
            rank: 0,
            size: 0,
            socket: BufReader::new(socket),
            kvs_name: String::new(),
        };
        let mut pmi;
        if descriptor.is_empty() {
            let socket = TcpStream::connect(&port)
                .map_err(|it| unreachable_via(&format!("PMI_PORT {port:?}"), it))?;
            pmi = with_socket(OwnedFd::from(socket).into());
            pmi.request(&format!("initack pmiid={}", number::<u32>("PMI_ID")?), "initack")?;
            (pmi.size, pmi.rank) =
                (field(&pmi.read_reply("set")?, "size")?, field(&pmi.read_reply("set")?, "rank")?);
            pmi.read_reply("set")?;
        } else {
            let socket = ferrow_os::inherited_socket(number("PMI_FD")?);
            pmi = with_socket(
                socket.map_err(|it| unreachable_via(&format!("PMI_FD {descriptor}"), it))?,
            );
            (pmi.size, pmi.rank) = (number("PMI_SIZE")?, number("PMI_RANK")?);
        }
        if pmi.rank >= pmi.size {
            return Err(launcher_error(&format!("calls this rank {} of {}", pmi.rank, pmi.size)));
        }
        pmi.request("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        pmi.kvs_name = field(&pmi.request("get_my_kvsname", "my_kvsname")?, "kvsname")?;
        Ok(Some(pmi))
    }

    /// Publishes `value` for after the next barrier. It must be one short word: MPICH's client
    /// counts on 256 bytes for a key and for a value, and Hydra allows a key 64.
    pub(super) fn put(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let request = format!("put kvsname={} key=ferrow-{key} value={value}", self.kvs_name);
        self.request(&request, "put_result").map(drop)
    }

    pub(super) fn get<T: FromStr>(&mut self, key: &str) -> Result<T, Error> {
        field(
            &self.request(
                &format!("get kvsname={} key=ferrow-{key}", self.kvs_name),
                "get_result",
            )?,
            "value",
        )
    }

    /// Waits for every rank, for as long as the launcher lives.
    pub(super) fn barrier(&mut self) -> Result<(), Error> {
        self.request("barrier_in", "barrier_out").map(drop)
    }

    pub(super) fn finalize(&mut self) -> Result<(), Error> {
        self.request("finalize", "finalize_ack").map(drop)
    }

    fn request(&mut self, request: &str, reply: &str) -> Result<String, Error> {
        // Hydra takes one read for one request.
        let sent = self.socket.get_mut().write_all(format!("cmd={request}\n").as_bytes());
        sent.map_err(|cause| unreachable_via("its socket", cause))
            .and_then(|()| self.read_reply(reply))
    }

    fn read_reply(&mut self, reply: &str) -> Result<String, Error> {
        let mut line = String::new();
        let read = self.socket.by_ref().take(MAX_LINE_BYTES).read_line(&mut line);
        if read.map_err(|cause| unreachable_via("its socket", cause))? == 0 {
            return Err(launcher_error("has gone"));
        }
        let is_expected =
            word(&line, "cmd") == Some(reply) && word(&line, "rc").is_none_or(|it| it == "0");
        if !is_expected || !line.ends_with('\n') {
            return Err(launcher_error(&format!(
                "said {:?} where {reply} was due",
                line.trim_end()
            )));
        }
        Ok(line)
    }
}

fn word<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

fn field<T: FromStr>(line: &str, name: &str) -> Result<T, Error> {
    let value = word(line, name).and_then(|text| text.parse().ok());
    value.ok_or_else(|| launcher_error(&format!("gave no usable {name} in {:?}", line.trim_end())))
}

fn number<T: FromStr>(name: &str) -> Result<T, Error> {
    let text = variable(name);
    text.parse().map_err(|_| Error::CannotJoin(format!("{name} is {text:?}, not a number")))
}

fn unreachable_via(way: &str, cause: io::Error) -> Error {
    launcher_error(&format!("cannot be reached through {way}: {cause}"))
}

fn launcher_error(problem: &str) -> Error {
    Error::CannotJoin(format!("its PMI launcher {problem}"))
}
