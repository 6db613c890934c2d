//! A parameter server and three workers fit one weight. One worker is killed halfway, and the
//! others finish its shards.

use std::collections::HashMap;
use std::error::Error;
use std::process::Command;
use std::time::Duration;

use ferrow::{Address, Incoming, Message, Transports};

const SHARDS: u64 = 300;
const TRUE_WEIGHT: f64 = 3.0;

fn main() -> Result<(), Box<dyn Error>> {
    if let Some(address) = std::env::args().nth(1) {
        return work(&address.parse()?);
    }
    let server = Transports::new().endpoint()?;
    let address = server.listen(&"tcp://127.0.0.1:0".parse()?)?;
    server.accept_all()?;
    let mut command = Command::new(std::env::current_exe()?);
    let workers = (0..3).map(|_| command.arg(address.to_string()).spawn());
    let mut workers = workers.collect::<Result<Vec<_>, _>>()?;

    let (mut weight, mut done) = (0.0, 0);
    let (mut shards, mut lent, mut idle) = (Vec::from_iter(0..SHARDS), HashMap::new(), Vec::new());
    while done < SHARDS {
        match server.incoming()? {
            // Each call brings the gradient of the worker's last shard, and asks for another.
            Incoming::Call(call) => {
                if lent.remove(&call.connection().id()).is_some() {
                    weight -= 0.05 * number(call.request())?;
                    done += 1;
                    if done == SHARDS / 2 {
                        workers[0].kill()?;
                    }
                }
                idle.push(call);
            }
            Incoming::Ended(worker, _) => shards.extend(lent.remove(&worker.id())),
            _ => {}
        }
        idle.retain(|call| !call.is_cancelled());
        while let Some(call) = idle.pop_if(|_| !shards.is_empty())
            && let Some(shard) = shards.pop()
        {
            lent.insert(call.connection().id(), shard);
            call.reply(&Message::new(f64::to_le_bytes(weight).to_vec()).with_tag(shard))?;
        }
    }
    _ = server.shutdown(Duration::from_secs(10));
    let ends = workers.iter_mut().map(|it| it.wait()).collect::<Result<Vec<_>, _>>()?;
    let finished = ends.iter().filter(|end| end.success()).count();
    println!("{finished} workers finished {done} shards, and the weight is {weight:.2}");
    Ok(())
}

fn work(server: &Address) -> Result<(), Box<dyn Error>> {
    let connection = Transports::new().endpoint()?.connect(server, &Default::default())?;
    let mut gradient = 0.0_f64;
    loop {
        let reply = match connection.call(&gradient.to_le_bytes(), Duration::from_secs(60)) {
            Err(error) if error.cause().is_closed() => return Ok(()),
            reply => reply?,
        };
        let x = 1.0 + (reply.tag() % 3) as f64 / 4.0;
        gradient = (number(&reply)? - TRUE_WEIGHT) * x * x;
        std::thread::sleep(Duration::from_millis(2)); // A real step takes its time.
    }
}

fn number(message: &Message) -> Result<f64, Box<dyn Error>> {
    Ok(f64::from_le_bytes(message.payload()[..].try_into()?))
}
