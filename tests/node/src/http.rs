//! Reads what the agent serves over HTTP.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

/// An address on loopback that was free just now.
pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|held| held.local_addr())
        .expect("loopback works")
        .to_string()
}

/// The whole answer to a scrape.
pub fn metrics(address: &str) -> String {
    http_get(address, "/metrics")
}

/// The whole answer to a request, with its head.
pub fn http_get(address: &str, path: &str) -> String {
    let (mut stream, mut answer) =
        (TcpStream::connect(address).expect("loopback works"), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).expect("loopback works");
    stream.read_to_string(&mut answer).expect("loopback works");
    answer
}
