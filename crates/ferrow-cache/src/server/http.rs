//! The HTTP endpoint for the metrics. httparse reads the request. The connections are handled here,
//! since no server crate without an async runtime both bounds a request's size and time and stops.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrow_os::Notifier;

use super::metrics;
use super::ops::ServerState;

const REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 128;
/// How long one caller has, for its request and the response together.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The most callers at once. Others are turned away until one has finished.
const MAX_CALLERS: usize = 16;

/// Listens until it is dropped.
pub(super) struct MetricsListener {
    pub(super) address: SocketAddr,
    stop: Arc<Notifier>,
    thread: Option<JoinHandle<()>>,
}

impl MetricsListener {
    pub(super) fn start(address: SocketAddr, state: &Arc<ServerState>) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, stop) = (listener.local_addr()?, Arc::new(Notifier::new()?));
        let (stopped, state) = (stop.clone(), state.clone());
        let listen = move || {
            let mut callers: Vec<JoinHandle<_>> = Vec::new();
            while let Ok(false) = stopped.wait(Some(listener.as_raw_fd()), None) {
                callers.retain(|caller| !caller.is_finished());
                match listener.accept() {
                    Ok((stream, _)) if callers.len() < MAX_CALLERS => {
                        let state = state.clone();
                        callers
                            .extend(thread::Builder::new().spawn(move || respond(stream, &state)));
                    }
                    Ok(_) => {}
                    // Without a descriptor to spare, the listener would stay readable.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        };
        let thread = Some(thread::Builder::new().name("cache-metrics".into()).spawn(listen)?);
        Ok(Self { address, stop, thread })
    }
}

impl Drop for MetricsListener {
    fn drop(&mut self) {
        self.stop.notify();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn respond(mut stream: TcpStream, state: &ServerState) -> io::Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    // A timeout of zero is an error, which ends a caller whose time is up.
    let left = || Some(deadline.saturating_duration_since(Instant::now()));
    let (mut head, mut end) = (vec![0; REQUEST_BYTES], 0);
    let (status, body, is_head) = loop {
        stream.set_read_timeout(left())?;
        match stream.read(&mut head[end..])? {
            0 => return Ok(()),
            read => end += read,
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&head[..end]);
        let path = request.path.and_then(|path| path.split('?').next());
        let (status, body) = match (parsed, request.method, path) {
            (Ok(httparse::Status::Partial), ..) => continue,
            (Err(problem), ..) => ("400 Bad Request", format!("{problem}\n")),
            (_, Some("GET" | "HEAD"), Some("/metrics")) => ("200 OK", metrics::render(state)),
            (_, Some("GET" | "HEAD"), _) => {
                ("404 Not Found", "the metrics are at /metrics\n".into())
            }
            _ => ("501 Not Implemented", "use GET\n".into()),
        };
        break (status, body, request.method == Some("HEAD"));
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body },
    );
    let mut unsent = response.as_bytes();
    while !unsent.is_empty() {
        stream.set_write_timeout(left())?;
        unsent = &unsent[stream.write(unsent)?..];
    }
    Ok(())
}
