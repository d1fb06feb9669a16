//! Traffic of a known kind, and the server at its other end.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};

/// Sends back all that it gets, by TCP and by UDP.
pub fn echo(port: u16) -> Result<()> {
    let (datagrams, mut buffer) = (UdpSocket::bind(("::", port))?, vec![0; 65_536]);
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (len, sender) = datagrams.recv_from(&mut buffer)?;
            datagrams.send_to(&buffer[..len], sender)?;
        }
    });
    for stream in TcpListener::bind(("::", port))?.incoming() {
        let stream = stream?;
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
    }
    Ok(())
}

/// Has that many blocks echoed, and fails if one is lost.
pub fn exchange(server: SocketAddr, is_udp: bool, count: usize, bytes: usize) -> Result<()> {
    let mut block = vec![7; bytes];
    if is_udp {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.set_read_timeout(Some(Duration::from_secs(30)))?;
        for _ in 0..count {
            socket.send_to(&block, server)?;
            ensure!(socket.recv(&mut block)? == bytes, "a datagram came back cut");
        }
        return Ok(());
    }
    let mut stream = TcpStream::connect(server)?;
    for _ in 0..count {
        stream.write_all(&block)?;
        stream.read_exact(&mut block)?;
    }
    stream.shutdown(Shutdown::Write)?;
    ensure!(stream.read(&mut block)? == 0, "more came back than was sent");
    Ok(())
}
