//! Unary calls of 64 B. Without arguments it serves, and prints its address. With `ADDRESS AT_ONCE
//! SECONDS` it calls, and prints the microseconds of each call.

#![forbid(unsafe_code)]

use std::env;
use std::error::Error;
use std::time::{Duration, Instant};

use prost::bytes::Bytes;
use tokio::task::JoinSet;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

include!(concat!(env!("OUT_DIR"), "/peer.Echo.rs"));

#[derive(Clone, PartialEq, prost::Message)]
pub struct Payload {
    #[prost(bytes = "bytes", tag = "1")]
    bytes: Bytes,
}

struct Echo;

#[tonic::async_trait]
impl echo_server::Echo for Echo {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(env::args().skip(1));
    let [address, at_once, seconds] = &arguments[..] else {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        println!("http://{}", incoming.local_addr()?);
        let server = Server::builder().add_service(echo_server::EchoServer::new(Echo));
        return Ok(server.serve_with_incoming(incoming).await?);
    };
    let client = echo_client::EchoClient::connect(address.clone()).await?;
    let (seconds, mut times) = (Duration::from_secs_f64(seconds.parse()?), Vec::new());
    for length in [seconds / 10, seconds] {
        let end = Instant::now() + length;
        let callers =
            JoinSet::from_iter((0..at_once.parse()?).map(|_: u32| call(client.clone(), end)));
        times = callers.join_all().await.concat();
    }
    println!("{times:?}");
    Ok(())
}

async fn call(
    mut client: echo_client::EchoClient<tonic::transport::Channel>,
    end: Instant,
) -> Vec<f64> {
    let (request, mut times, mut last) =
        (Payload { bytes: Bytes::from_static(&[7; 64]) }, Vec::new(), Instant::now());
    while last < end {
        let reply = client.echo(request.clone()).await.expect("the server answers");
        assert!(*reply.get_ref() == request, "a reply is wrong");
        let before = std::mem::replace(&mut last, Instant::now());
        times.push((last - before).as_secs_f64() * 1e6);
    }
    times
}
