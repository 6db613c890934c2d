use std::io::{Read, Write};
use std::net::TcpStream;

use crate::fixture::{Running, create, misses, put};

fn ask(server: &Running, request: &[u8]) -> String {
    let (mut stream, mut response) =
        (TcpStream::connect(server.metrics.unwrap()).unwrap(), String::new());
    _ = stream.write_all(request).and_then(|()| stream.read_to_string(&mut response));
    response
}

#[test]
fn the_metrics_name_each_cache_and_a_name_cannot_forge_a_line() {
    let server = Running::new();
    let mut cache = create(&server.remote(), "../x\"} 1\nforged\\");
    put(&cache, 0..3, 8);
    misses(&mut cache, 0..5, 8);
    let page = ask(&server, b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let labels = r#"{session="default",name="../x\"} 1\\nforged\\\\",fingerprint=""}"#;
    for line in [
        "HTTP/1.1 200 OK".into(),
        "ferrow_server_clients 1".into(),
        "# TYPE ferrow_cache_hits_total counter".into(),
        format!("ferrow_cache_hits_total{labels} 3"),
        format!("ferrow_cache_misses_total{labels} 2"),
    ] {
        assert!(page.lines().any(|it| it == line), "{line} is not in {page}");
    }
}

#[test]
fn a_caller_that_is_silent_or_endless_keeps_no_other_from_the_metrics() {
    let server = Running::new();
    let _silent = TcpStream::connect(server.metrics.unwrap()).unwrap();
    assert_eq!(ask(&server, &[b'x'; 100_000]), "");
    assert!(ask(&server, b"GET /metrics SMTP\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(ask(&server, b"GET / HTTP/1.0\n\n").starts_with("HTTP/1.1 404"));
    assert!(ask(&server, b"GET /metrics?x HTTP/1.0\r\n\r\n").contains("ferrow_server_caches 0"));
}
