//! Version 1 of the Process Management Interface, which MPICH's and Slurm's launchers speak.
//!
//! A request is one line of `name=value` words that starts with `cmd=`, and so is its reply.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd};
use std::str::FromStr;
use std::time::{Duration, Instant};

use ferrow_oob::Error;

use super::launcher_error;
use crate::rank::variable;

/// No reply is longer.
const MAX_LINE_BYTES: u64 = 4096;

#[derive(Debug)]
pub(super) struct Pmi1 {
    socket: BufReader<File>,
    /// The name of the job's store of keys and values.
    kvs_name: String,
}

impl Pmi1 {
    /// Also returns this process's rank, and how many there are.
    pub(super) fn connect() -> Result<(Self, u32, u32), Error> {
        let (descriptor, port) = (variable("PMI_FD"), variable("PMI_PORT"));
        let with_socket = |socket| Self { socket: BufReader::new(socket), kvs_name: String::new() };
        let (mut pmi, size, rank);
        if descriptor.is_empty() {
            let socket = TcpStream::connect(&port)
                .map_err(|it| unreachable_via(&format!("PMI_PORT {port:?}"), it))?;
            pmi = with_socket(OwnedFd::from(socket).into());
            pmi.request(&format!("initack pmiid={}", number::<u32>("PMI_ID")?), "initack")?;
            size = field(&pmi.read_reply("set")?, "size")?;
            rank = field(&pmi.read_reply("set")?, "rank")?;
            pmi.read_reply("set")?;
        } else {
            let socket = ferrow_os::inherited_socket(number("PMI_FD")?);
            pmi = with_socket(
                socket.map_err(|it| unreachable_via(&format!("PMI_FD {descriptor}"), it))?,
            );
            (size, rank) = (number("PMI_SIZE")?, number("PMI_RANK")?);
        }
        pmi.request("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        pmi.kvs_name = field(&pmi.request("get_my_kvsname", "my_kvsname")?, "kvsname")?;
        Ok((pmi, rank, size))
    }

    pub(super) fn put(&mut self, key: &str, value: &str) -> Result<(), Error> {
        let request = format!("put kvsname={} key={key} value={value}", self.kvs_name);
        self.request(&request, "put_result").map(drop)
    }

    pub(super) fn get(&mut self, key: &str) -> Result<String, Error> {
        let request = format!("get kvsname={} key={key}", self.kvs_name);
        field(&self.request(&request, "get_result")?, "value")
    }

    pub(super) fn enter_barrier(&mut self) -> Result<(), Error> {
        self.send("barrier_in")
    }

    /// Says whether all ranks came within `timeout`.
    pub(super) fn leave_barrier(&mut self, timeout: Duration) -> Result<bool, Error> {
        let deadline = Instant::now().checked_add(timeout);
        while deadline.is_none_or(|it| Instant::now() < it) {
            let ready = ferrow_os::wait_readable([self.socket.get_ref().as_raw_fd()], deadline);
            if ready.map_err(|cause| unreachable_via("its socket", cause))? == [true] {
                return self.read_reply("barrier_out").map(|_| true);
            }
        }
        Ok(false)
    }

    pub(super) fn finalize(mut self) -> Result<(), Error> {
        self.request("finalize", "finalize_ack").map(drop)
    }

    /// Has the launcher end the whole job.
    pub(super) fn abort(mut self) -> Result<(), Error> {
        self.send("abort exitcode=1")
    }

    fn request(&mut self, request: &str, reply: &str) -> Result<String, Error> {
        self.send(request).and_then(|()| self.read_reply(reply))
    }

    fn send(&mut self, request: &str) -> Result<(), Error> {
        // Hydra takes one read for one request.
        let sent = self.socket.get_mut().write_all(format!("cmd={request}\n").as_bytes());
        sent.map_err(|cause| unreachable_via("its socket", cause))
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
