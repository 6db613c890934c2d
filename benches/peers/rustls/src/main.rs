//! rustls on a blocking socket, with its default provider and cipher. Every message has the same
//! size, so it needs no header.

#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::cell::RefCell;
use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::Arc;

use peer_loops::{Certificate, Job, Link, Result, Side};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
};

/// What one system call moves. By itself rustls writes 64 KiB and reads one record, which is slower.
const BUFFER_BYTES: usize = 256 << 10;

fn main() -> Result<()> {
    let job = Job::from_arguments()?;
    let tls = Tls::open(job)?;
    let mut side = Side::start(job, &tls)?;
    let mut message = Rc::new(vec![0; job.size]);
    loop {
        tls.receive(Rc::make_mut(&mut message).as_mut_slice())?;
        side.handle(&tls, message.clone())?;
    }
}

struct Tls {
    size: usize,
    stream: RefCell<(Connection, BufReader<TcpStream>)>,
}

impl Tls {
    fn open(job: Job) -> Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let files = Certificate::of(job)?;
        let certificate = CertificateDer::from_pem_file(files.certificate)?;
        let (mut connection, mut socket): (Connection, _) = match job.connect {
            None => {
                let config = ServerConfig::builder_with_provider(provider)
                    .with_safe_default_protocol_versions()?
                    .with_no_client_auth()
                    .with_single_cert(
                        vec![certificate],
                        PrivateKeyDer::from_pem_file(files.key)?,
                    )?;
                let listener = TcpListener::bind("127.0.0.1:0")?;
                println!("{}", listener.local_addr()?.port());
                (ServerConnection::new(Arc::new(config))?.into(), listener.accept()?.0)
            }
            Some((port, _)) => {
                let mut roots = RootCertStore::empty();
                roots.add(certificate)?;
                let config = ClientConfig::builder_with_provider(provider)
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                let client = ClientConnection::new(Arc::new(config), "127.0.0.1".try_into()?)?;
                (client.into(), TcpStream::connect(("127.0.0.1", port))?)
            }
        };
        socket.set_nodelay(true)?;
        connection.complete_io(&mut socket)?;
        connection.set_buffer_limit(Some(BUFFER_BYTES));
        let socket = BufReader::with_capacity(BUFFER_BYTES, socket);
        Ok(Self { size: job.size, stream: RefCell::new((connection, socket)) })
    }

    fn receive(&self, mut rest: &mut [u8]) -> Result<()> {
        let (connection, socket) = &mut *self.stream.borrow_mut();
        while !rest.is_empty() {
            if connection.process_new_packets()?.plaintext_bytes_to_read() > 0 {
                let count = connection.reader().read(rest)?;
                rest = &mut rest[count..];
            } else if connection.read_tls(socket)? == 0 {
                std::process::exit(0);
            }
        }
        Ok(())
    }
}

impl Link for Tls {
    type Payload = Vec<u8>;
    type Received = Rc<Vec<u8>>;

    fn payload(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.resize(self.size, 0);
        bytes
    }

    fn send(&self, payload: &Vec<u8>) -> Result<()> {
        let (connection, socket) = &mut *self.stream.borrow_mut();
        let mut rest = &payload[..];
        while !rest.is_empty() {
            rest = &rest[connection.writer().write(rest)?..];
            while connection.wants_write() {
                connection.write_tls(socket.get_mut())?;
            }
        }
        Ok(())
    }

    fn send_loan(&self, _byte: u8) -> Result<()> {
        Err("rustls has no loans".into())
    }

    fn echo(&self, message: &Self::Received) -> Result<()> {
        self.send(message)
    }

    fn first_byte(message: &Self::Received) -> u8 {
        message[0]
    }

    fn bytes(message: &Self::Received) -> Cow<'_, [u8]> {
        Cow::Borrowed(message)
    }

    fn is_in_place(_message: &Self::Received) -> bool {
        false
    }
}
