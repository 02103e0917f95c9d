//! Images at URLs, against a server that each test starts on the loopback address.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use hanzo_engine::Image;
use hanzo_engine_media::fetch::{FetchLimits, download, is_public_address};

use super::images::{read, sample};
use super::support::assert_fails;

/// Starts the server, and returns its URL.
fn start_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            std::thread::spawn(|| respond(stream));
        }
    });
    url
}

/// `/N` redirects N times and then gives an image. The other paths misbehave as their names say.
fn respond(mut stream: TcpStream) -> std::io::Result<()> {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let path = head[0].split(' ').nth(1).unwrap().trim_start_matches('/');
    let mut start = |status: &str| write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
    match (path, path.parse::<u32>()) {
        (_, Ok(0)) => start("200 OK").and_then(|()| stream.write_all(&sample("RGB png"))),
        (_, Ok(hops)) => start(&format!("302 Found\r\nLocation: /{}", hops - 1)),
        ("file", _) => start("302 Found\r\nLocation: file:///absent.png"),
        ("huge", _) => start("200 OK\r\nContent-Length: 40000000"),
        ("endless" | "slow", _) => {
            start("200 OK")?;
            loop {
                stream.write_all(&vec![0; if path == "slow" { 1 } else { 1 << 20 }])?;
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        _ => start("404 Not Found"),
    }
}

#[test]
fn limits_on_size_time_and_redirects_hold() {
    let server = start_server();
    let get = |path| read(Image::from_url(format!("{server}/{path}")));
    assert_eq!(get("5").unwrap(), read(Image::from_bytes(sample("RGB png"))).unwrap());
    assert_fails(get("6"), "redirects more than 5 times");
    assert_fails(get("file"), "only `http:`");
    assert_fails(get("absent"), "404");
    assert_fails(get("huge"), "over the limit of 32 MiB");
    assert_fails(get("endless"), "over the limit of 32 MiB");
    let short_timeout =
        FetchLimits { public_only: false, timeout: Duration::from_millis(300), ..FetchLimits::default() };
    assert_eq!(download(&format!("{server}/slow"), short_timeout, None).unwrap_err(), "it took over 0.3 s");
}

#[test]
fn a_public_url_never_connects_to_this_machine() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]", "user@127.0.0.1"]
    {
        let url = format!("http://{host}:{}/0", listener.local_addr().unwrap().port());
        assert_fails(read(Image::from_public_url(url)), "private address");
    }
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// From IANA's registries of special-purpose addresses. No socket is opened.
#[test]
fn addresses_are_public_only_outside_the_special_ranges() {
    let special = "0.0.0.0 10.255.0.1 100.64.0.1 100.127.255.255 127.8.8.8 169.254.1.1 172.16.0.1 172.31.255.255 192.0.0.9 \
        192.168.1.1 198.19.0.1 203.0.113.5 224.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::10.0.0.1 \
        64:ff9b:1::1 2001::1 2001:db8::1 2002:c0a8:101:: fc00::1 fd12::1 fe80::1 ff02::1";
    let public = "1.1.1.1 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 192.169.0.0 \
        223.255.255.255 ::ffff:1.1.1.1 64:ff9b::1.1.1.1 2001:4860::1 2606:4700::1";
    for (addresses, expected) in [(special, false), (public, true)] {
        for address in addresses.split_whitespace() {
            assert_eq!(is_public_address(address.parse().unwrap()), expected, "{address}");
        }
    }
}
