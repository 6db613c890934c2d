//! A transport of one's own, over channels within a process. It passes the conformance suite, and
//! then carries a cache. Needs `ferrow-core`, `ferrow-testkit` and `ferrow-cache`.

mod channel;
mod connection;
mod hub;
mod transport;

use ferrow_cache::{Client, Column, ElementType, Layout, Server};
use ferrow_core::{Address, TransportFactory};
use ferrow_testkit::{RealTime, check_conformance};

use crate::hub::Hub;

const ROWS: u64 = 2000;
const ROW_BYTES: usize = 28 * 28;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let hub = Hub::default();
    let address: Address = "channel:///cache".parse()?;
    let mut names = (0..).map(|number| format!("channel:///check-{number}"));
    check_conformance(&hub, || names.next().unwrap().parse().unwrap(), RealTime);
    println!("it conforms");

    let mut server = Server::builder(hub.create()?).memory_budget(64 << 20).build()?;
    server.listen(&address)?;
    let stop = server.stop_handle();
    let server = std::thread::spawn(|| server.run());

    let row = |id: u64| id.to_le_bytes().repeat(ROW_BYTES / 8);
    let client = Client::connect(hub, &address)?;
    let layout = Layout::new([Column::new("image", ElementType::U8, [28, 28])])?;
    let mut loader = client.load("train")?;
    loader.push_rows(&layout, ROWS as _, &(0..ROWS).flat_map(row).collect::<Vec<_>>())?;
    loader.finish()?;

    let ids: Vec<_> = (0..ROWS).rev().collect();
    let mut batch = vec![0; ids.len() * ROW_BYTES];
    client.open("train")?.gather(&ids, &mut batch)?;
    assert!(batch.into_iter().eq(ids.into_iter().flat_map(row)));
    println!("{ROWS} rows came back");

    stop.stop();
    Ok(server.join().expect("the server does not panic")?)
}
