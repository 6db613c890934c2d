//! A polled echo server and its client, over TCP, a unix socket and shared memory. Needs
//! `ferrow-socket` and `ferrow-core`.

use std::time::Duration;
use std::{env, process, thread};

use ferrow_core::{Address, ConnectOptions, EndReason, Event, Message, Transport};
use ferrow_socket::SocketTransport;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> Result<()> {
    let path = env::temp_dir().join(format!("echo-{}.sock", process::id()));
    let path = path.display();
    for address in ["tcp://127.0.0.1:0".into(), format!("unix://{path}"), format!("shm://{path}")] {
        let mut server = SocketTransport::new()?;
        let address = server.listen(&address.parse()?)?;
        let server = thread::spawn(|| echo(server));

        let question = Message::new(vec![7; 100_000]).with_tag(1);
        assert_eq!(ask(&address, &question)?.borrowed(), question.borrowed());
        server.join().expect("the server does not panic")?;
        println!("{} echoes", address.scheme());
    }
    Ok(())
}

/// Serves one client, until it leaves.
fn echo(mut transport: SocketTransport) -> Result<()> {
    let mut events = Vec::new();
    loop {
        transport.wait(None)?;
        transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Requested { connection, .. } => transport.accept(connection)?,
                Event::Message { connection, message } => {
                    transport.send_owned(connection, &message, None)?;
                }
                Event::Ended { .. } => return Ok(()),
                _ => {}
            }
        }
    }
}

/// Sends `question`, and closes once the answer has come.
fn ask(address: &Address, question: &Message) -> Result<Message> {
    let mut transport = SocketTransport::new()?;
    let connection = transport.connect(address, &ConnectOptions::default())?;
    transport.send_owned(connection, question, None)?;

    let (mut events, mut answer) = (Vec::new(), None);
    loop {
        transport.wait(None)?;
        transport.poll(&mut events);
        for event in events.drain(..) {
            match event {
                Event::Message { message, .. } => {
                    answer = Some(message);
                    transport.close(connection, Duration::from_secs(10))?;
                }
                Event::Ended { reason: EndReason::Closed, .. } => return Ok(answer.ok_or("none")?),
                Event::Ended { reason, .. } => return Err(reason.into()),
                _ => {}
            }
        }
    }
}
