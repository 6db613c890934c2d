//! What a new user types first compiles, and works.

#![cfg(feature = "runtime")]

use std::time::Duration;

use ferrow::{
    ConnectOptions, Connection, Endpoint, Error, Message, Route, Router, TransportFactory,
    Transports,
};

fn connect(client: &Endpoint, server: &Endpoint) -> Result<Connection, Error> {
    let address = server.listen(&"tcp://127.0.0.1:0".parse().unwrap())?;
    server.accept_all()?;
    client.connect(&address, &ConnectOptions::default())
}

#[test]
fn handles_and_their_error_are_at_the_root_and_a_message_is_sent_by_reference() -> Result<(), Error>
{
    let transports = Transports::new().spin(Duration::ZERO).linger(Duration::from_secs(1));
    let (client, server) = (transports.endpoint()?, transports.endpoint()?);
    let connection = connect(&client, &server)?;
    let message = Message::new("hello").with_tag(7);
    connection.send(&message)?;

    let (reply_to, received) = server.recv()?;
    reply_to.send(&received)?;
    let echo = connection.recv()?;
    assert_eq!((echo.tag(), echo.payload()), (7, message.payload()));
    assert!(matches!(connection.recv_timeout(Duration::ZERO), Err(Error::TimedOut)));
    Ok(())
}

#[test]
fn a_router_is_made_from_names_at_the_root() -> Result<(), Error> {
    let router = Router::new([Route::new("tcp", 1, Transports::new().create()?)])?;
    let (client, server) = (Endpoint::new(Box::new(router))?, Transports::new().endpoint()?);
    let connection = connect(&client, &server)?;
    connection.send("hello")?;
    assert_eq!(server.recv()?.1.payload(), "hello");
    Ok(())
}
