//! A service under tokio. It works on many calls at once, and stops working on one whose caller has
//! given up.

use std::error::Error;
use std::time::Duration;

use ferrow::{Call, Endpoint, Transports};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let server = Transports::new().endpoint()?;
    let address = server.listen(&"tcp://127.0.0.1:0".parse()?)?;
    server.accept_all()?;
    let service = tokio::spawn(serve(server.clone()));

    let client = Transports::new().endpoint()?;
    let connection = client.connect_async(&address, &Default::default()).await?;
    let patience = Duration::from_secs(60);
    let (first, second, empty) = tokio::join!(
        connection.call_async("many calls", patience),
        connection.call_async("at once", patience),
        connection.call_async("", patience),
    );
    println!("{} {}", str::from_utf8(first?.payload())?, str::from_utf8(second?.payload())?);
    println!("{}", empty.expect_err("it has no text"));
    let hasty = connection.call_async(&[b'z'; 60_000], Duration::from_millis(100)).await;
    println!("{}", hasty.expect_err("it takes a minute"));

    server.shutdown_async(patience).await?;
    Ok(service.await?)
}

async fn serve(server: Endpoint) {
    let mut tasks = JoinSet::new();
    while let Ok(call) = server.recv_call_async().await {
        tasks.spawn(answer(call));
        while tasks.try_join_next().is_some() {}
    }
    tasks.join_all().await;
}

async fn answer(call: Call) -> Result<(), ferrow::Error> {
    let text = call.request().payload().clone();
    if text.is_empty() {
        call.fail("there is nothing to shout");
        return Ok(());
    }
    tokio::select! {
        loud = shout(&text) => call.reply_async(&loud).await,
        () = call.cancelled() => Ok(()),
    }
}

async fn shout(text: &[u8]) -> Vec<u8> {
    tokio::time::sleep(Duration::from_millis(text.len() as u64)).await;
    text.to_ascii_uppercase()
}
