//! Messages on a stream: a length, and that many bytes.

use std::io::{self, Read, Write};
use std::net::TcpStream;

const MAX_LEN: usize = 2 * super::MAX_GATHERED;

pub(super) fn write(mut to: &TcpStream, bytes: &[u8]) -> io::Result<()> {
    to.write_all(&[&(bytes.len() as u32).to_le_bytes(), bytes].concat())
}

pub(super) fn read(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<u32>()];
    from.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > MAX_LEN {
        let complaint = format!("it announced {len} bytes, and no rank sends over {MAX_LEN}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, complaint));
    }
    let mut bytes = vec![0; len];
    from.read_exact(&mut bytes)?;
    Ok(bytes)
}
