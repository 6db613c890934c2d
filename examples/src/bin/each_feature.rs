//! Uses each part of the facade whose feature is on, and names it. Needs `ferrow`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let anywhere: ferrow::Address = "tcp://127.0.0.1:0".parse()?;
    assert_eq!(anywhere.scheme(), "tcp");
    println!("core");

    #[cfg(feature = "cache")]
    {
        use ferrow::cache::{Client, Server};
        use ferrow::{Address, TransportFactory, Transports};

        let path = std::env::temp_dir().join(format!("cache-{}.sock", std::process::id()));
        let mut server = Server::builder(Transports::new().create()?).build()?;
        let address = server.listen(&Address::unix(path))?;
        let stop = server.stop_handle();
        let server = std::thread::spawn(|| server.run());
        let client = Client::connect(Transports::new(), &address)?;
        client.load("empty")?.finish()?;
        client.open("empty")?;
        stop.stop();
        server.join().expect("the server does not panic")?;
        println!("cache");
    }

    #[cfg(feature = "fabric")]
    {
        use ferrow::{TransportFactory, Transports};

        let address = Transports::new().create()?.listen(&"ofi+tcp://127.0.0.1:0".parse()?)?;
        assert_ne!(address.host_and_port(), Some(("127.0.0.1", 0)));
        println!("fabric");
    }

    #[cfg(feature = "oob")]
    {
        // Only what a launcher has started has a job to join.
        assert!(ferrow::Job::join().is_err());
        println!("oob");
    }

    #[cfg(feature = "runtime")]
    {
        let endpoint = ferrow::Transports::new().endpoint()?;
        let itself = endpoint.peer(&endpoint.listen(&anywhere)?, &Default::default())?;
        itself.send("hello")?;
        assert_eq!(itself.recv()?.payload(), "hello");
        println!("runtime");
    }

    #[cfg(feature = "socket")]
    {
        use ferrow::Transport;

        assert_ne!(ferrow::socket::SocketTransport::new()?.listen(&anywhere)?, anywhere);
        println!("socket");
    }
    Ok(())
}
