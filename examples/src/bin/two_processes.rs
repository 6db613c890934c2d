//! Two processes exchange a message. Needs `ferrow`.

use ferrow::{ConnectOptions, Transports};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let endpoint = Transports::new().endpoint()?;
    if let Some(parent) = std::env::args().nth(1) {
        let connection = endpoint.connect(&parent.parse()?, &ConnectOptions::default())?;
        connection.send("hello")?;
        return Ok(connection.flush()?);
    }
    let address = endpoint.listen(&"tcp://127.0.0.1:0".parse()?)?;
    endpoint.accept_all()?;
    std::process::Command::new(std::env::current_exe()?).arg(address.to_string()).status()?;
    let (_, message) = endpoint.recv_timeout(std::time::Duration::from_secs(60))?;
    println!("the child says {}", str::from_utf8(message.payload())?);
    Ok(())
}
