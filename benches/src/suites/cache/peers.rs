//! Redis and LMDB, from Debian.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::rows::Rows;
use crate::Child;
use crate::compiler::{INSTALL_COMPILER, Library, compile};

pub(super) const NOTE: &str = "Redis: a unix socket, no persistence, a client that writes its \
    protocol by hand. LMDB: in the same process, integer keys, appended, mapped, never synced.";

/// LMDB's rows a second, to fill and then to read shuffled for `duration`.
pub(super) fn lmdb(rows: Rows, duration: Duration) -> Result<[f64; 2]> {
    let library = Library { header: "lmdb.h", flag: "-llmdb", package: "liblmdb-dev" };
    let folder = compile(&[("lmdb.c", include_str!("lmdb.c"))], Some(library))?;
    rows.recycle_memory()?;
    let mut command = Command::new(folder.path().join("peer"));
    command.arg(folder.path()).args([rows.count, rows.row_bytes].map(|n| n.to_string()));
    Child::program(command.arg(duration.as_secs_f64().to_string()), INSTALL_COMPILER)?.result()
}

/// A private Redis that holds nothing yet.
pub(crate) struct RedisServer {
    pub(crate) socket: String,
    _process: Child,
    _directory: TempDir,
}

impl RedisServer {
    pub(crate) fn start() -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let socket = directory.path().join("redis").to_string_lossy().into_owned();
        let mut command = Command::new("redis-server");
        command.args(["--port", "0", "--save", "", "--disable-thp", "no", "--unixsocket", &socket]);
        let mut process =
            Child::program(command.current_dir(&directory), "apt install redis-server")?;
        while !process.line()?.to_lowercase().contains("ready to accept") {}
        Ok(Self { socket, _process: process, _directory: directory })
    }
}

pub(super) struct Redis {
    stream: BufReader<UnixStream>,
    request: Vec<u8>,
    line: String,
}

impl Redis {
    pub(super) fn connect(socket: &str) -> Result<Self> {
        let stream = BufReader::with_capacity(256 << 10, UnixStream::connect(socket)?);
        Ok(Self { stream, request: Vec::new(), line: String::new() })
    }

    pub(super) fn mset(&mut self, ids: &[u64], rows: &[u8]) -> Result<()> {
        let row_bytes = rows.len() / ids.len();
        let length = format!("${row_bytes}\r\n");
        write!(self.request, "*{}\r\n$4\r\nMSET\r\n", 1 + 2 * ids.len())?;
        for (id, row) in ids.iter().zip(rows.chunks(row_bytes)) {
            let parts =
                [&b"$8\r\n"[..], &id.to_le_bytes(), b"\r\n", length.as_bytes(), row, b"\r\n"];
            parts.iter().for_each(|part| self.request.extend_from_slice(part));
        }
        self.send()?;
        self.expect("+OK\r\n")
    }

    pub(super) fn mget(&mut self, ids: &[u64], out: &mut [u8]) -> Result<()> {
        write!(self.request, "*{}\r\n$4\r\nMGET\r\n", 1 + ids.len())?;
        for id in ids {
            [&b"$8\r\n"[..], &id.to_le_bytes(), b"\r\n"]
                .iter()
                .for_each(|it| self.request.extend(*it));
        }
        self.send()?;
        self.expect(&format!("*{}\r\n", ids.len()))?;
        let row_bytes = out.len() / ids.len();
        let length = format!("${row_bytes}\r\n");
        out.chunks_mut(row_bytes).try_for_each(|row| {
            self.expect(&length)?;
            self.stream.read_exact(row)?;
            Ok(self.stream.read_exact(&mut [0; 2])?)
        })
    }

    fn send(&mut self) -> Result<()> {
        self.stream.get_ref().write_all(&self.request)?;
        self.request.clear();
        Ok(())
    }

    fn expect(&mut self, due: &str) -> Result<()> {
        self.line.clear();
        self.stream.read_line(&mut self.line)?;
        ensure!(self.line == due, "Redis said {:?}", self.line);
        Ok(())
    }
}
