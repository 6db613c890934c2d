//! As much HTTP as it takes to hand out the metrics.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ferrow_os::Bell;

use super::metrics;
use super::service::Service;

const REQUEST_BYTES: usize = 16 << 10;
/// How long one caller has, for its request and the response together.
const PATIENCE: Duration = Duration::from_secs(3);
/// The most callers at once. Others are turned away until one has finished.
const MAX_CALLERS: usize = 16;

/// Listens until it is dropped.
pub(super) struct MetricsListener {
    pub(super) address: SocketAddr,
    stop: Arc<Bell>,
    thread: Option<JoinHandle<()>>,
}

impl MetricsListener {
    pub(super) fn start(address: SocketAddr, service: &Arc<Service>) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (address, stop) = (listener.local_addr()?, Arc::new(Bell::new()?));
        let (bell, service) = (stop.clone(), service.clone());
        let listen = move || {
            let mut callers: Vec<JoinHandle<_>> = Vec::new();
            while let Ok(false) = bell.wait(Some(listener.as_raw_fd()), None) {
                callers.retain(|caller| !caller.is_finished());
                match listener.accept() {
                    Ok((stream, _)) if callers.len() < MAX_CALLERS => {
                        let service = service.clone();
                        callers.extend(
                            thread::Builder::new().spawn(move || respond(stream, &service)),
                        );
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
        self.stop.ring();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn respond(mut stream: TcpStream, service: &Service) -> io::Result<()> {
    let deadline = Instant::now() + PATIENCE;
    // A timeout of zero is an error, which ends a caller whose time is up.
    let left = || Some(deadline.saturating_duration_since(Instant::now()));
    let (mut request, mut end) = (vec![0; REQUEST_BYTES], 0);
    let is_whole = |head: &[u8]| head.windows(3).any(|it| it == b"\n\r\n" || it.ends_with(b"\n\n"));
    while !is_whole(&request[..end]) {
        stream.set_read_timeout(left())?;
        match stream.read(&mut request[end..])? {
            0 => return Ok(()),
            read => end += read,
        }
    }
    let mut words = request.split(|byte| b" ?".contains(byte));
    let (method, path) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (status, body) = match (method, path) {
        (b"GET" | b"HEAD", b"/metrics") => ("200 OK", metrics::render(service)),
        (b"GET" | b"HEAD", _) => ("404 Not Found", "the metrics are at /metrics\n".into()),
        _ => ("501 Not Implemented", "use GET\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == b"HEAD" { "" } else { &body },
    );
    let mut unsent = response.as_bytes();
    while !unsent.is_empty() {
        stream.set_write_timeout(left())?;
        unsent = &unsent[stream.write(unsent)?..];
    }
    Ok(())
}
