//! NRI's two layers of framing.
//!
//! The socket carries chunks, each with the number of a connection and a length. The chunks of one
//! connection make a stream of bytes, and that carries ttrpc's messages. A message may span many
//! chunks, and a chunk may hold many messages.

use std::io::{self, Read};

/// The most that ttrpc puts in one message.
pub const MESSAGE_LIMIT: usize = 4 << 20;
const MESSAGE_HEADER: usize = 10;
/// A runtime drops the connection if a chunk is larger than the buffer that it reads with.
const WRITTEN_CHUNK: usize = 4096;

/// One of the two connections on the socket, by the service that it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// The runtime's calls to the plugin.
    Plugin = 1,
    /// The plugin's calls to the runtime.
    Runtime = 2,
}

/// One ttrpc message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The connection that it travels on.
    pub service: Service,
    /// The number that pairs a response with its request.
    pub stream: u32,
    /// [`Self::REQUEST`], [`Self::RESPONSE`], or a type that NRI does not use.
    pub kind: u8,
    /// An encoded request or response.
    pub body: Vec<u8>,
}

/// Why no more frames can be read.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// The peer has gone.
    #[error("the runtime has closed the connection")]
    Closed,
    /// A chunk or a message claims this length.
    #[error("the runtime announces {0} bytes, and the limit is {MESSAGE_LIMIT}")]
    TooLarge(usize),
    /// A chunk is for this connection.
    #[error("the runtime uses the connection {0}, which NRI does not have")]
    UnknownConnection(u32),
    /// The socket failed.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for FrameError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => Self::Closed,
            _ => Self::Io(error),
        }
    }
}

impl Frame {
    /// The type of a request.
    pub const REQUEST: u8 = 1;
    /// The type of a response.
    pub const RESPONSE: u8 = 2;

    /// Its bytes on the socket.
    pub fn encode(&self) -> Vec<u8> {
        let length = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_be_bytes();
        let header = [&length(&self.body)[..], &self.stream.to_be_bytes(), &[self.kind, 0]];
        let (message, connection) =
            ([&header.concat()[..], &self.body].concat(), (self.service as u32).to_be_bytes());
        let chunk = |bytes| [&connection[..], &length(bytes), bytes].concat();
        message.chunks(WRITTEN_CHUNK).flat_map(chunk).collect()
    }
}

/// Reads frames. It holds at most one chunk and one unfinished message for each connection.
pub struct FrameReader<R> {
    source: R,
    unfinished: [(Service, Vec<u8>); 2],
}

impl<R: Read> FrameReader<R> {
    /// Starts at the socket's first byte.
    pub fn new(source: R) -> Self {
        Self { source, unfinished: [Service::Plugin, Service::Runtime].map(|it| (it, Vec::new())) }
    }

    /// Waits for the next whole frame. A length over the limit is refused before its bytes come.
    pub fn read(&mut self) -> Result<Frame, FrameError> {
        loop {
            for (service, bytes) in &mut self.unfinished {
                if let Some(frame) = take_frame(*service, bytes)? {
                    return Ok(frame);
                }
            }
            self.read_chunk()?;
        }
    }

    fn read_chunk(&mut self) -> Result<(), FrameError> {
        let mut header = [[0; 4]; 2];
        self.source.read_exact(header.as_flattened_mut())?;
        let [connection, length] = header.map(u32::from_be_bytes);
        let known = self.unfinished.iter_mut().find(|(service, _)| *service as u32 == connection);
        let (_, bytes) = known.ok_or(FrameError::UnknownConnection(connection))?;
        if length as usize > MESSAGE_HEADER + MESSAGE_LIMIT {
            return Err(FrameError::TooLarge(length as usize));
        }
        let read = self.source.by_ref().take(length.into()).read_to_end(bytes)?;
        if read == length as usize { Ok(()) } else { Err(FrameError::Closed) }
    }
}

fn take_frame(service: Service, bytes: &mut Vec<u8>) -> Result<Option<Frame>, FrameError> {
    let Some((&[a, b, c, d, e, f, g, h, kind, _flags], rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let (length, stream) =
        (u32::from_be_bytes([a, b, c, d]) as usize, u32::from_be_bytes([e, f, g, h]));
    if length > MESSAGE_LIMIT {
        return Err(FrameError::TooLarge(length));
    }
    let Some(body) = rest.get(..length).map(<[u8]>::to_vec) else { return Ok(None) };
    bytes.drain(..MESSAGE_HEADER + length);
    if bytes.is_empty() {
        bytes.shrink_to(WRITTEN_CHUNK);
    }
    Ok(Some(Frame { service, stream, kind, body }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_bytes_come() {
        let over = u32::try_from(MESSAGE_LIMIT + MESSAGE_HEADER + 1).unwrap().to_be_bytes();
        let chunk = [&[0, 0, 0, 1][..], &over].concat();
        let message = [&[0, 0, 0, 1, 0, 0, 0, 10][..], &over, &[0, 0, 0, 1, 1, 0]].concat();
        for bytes in [chunk, message] {
            assert!(matches!(FrameReader::new(&bytes[..]).read(), Err(FrameError::TooLarge(_))));
        }
    }

    #[test]
    fn a_message_at_the_limit_is_read_whole() {
        let body = vec![7; MESSAGE_LIMIT];
        let frame = Frame { service: Service::Plugin, stream: 3, kind: Frame::REQUEST, body };
        assert!(FrameReader::new(&frame.encode()[..]).read().unwrap() == frame);
    }
}
