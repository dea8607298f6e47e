//! The parser of what the container runtime says.

use std::io::Read;

use mountwarden_nri::frame::{Frame, FrameError, FrameReader, Service};

use crate::Target;

/// The frames depend on neither how the socket nor how the runtime cuts the bytes up, hold no byte
/// that was not sent, and read back.
pub(crate) const FRAMES: Target = Target {
    name: "nri",
    check: |input| {
        let (frames, end) = read_all(input);
        let (head, tail) = input.split_at(input.len() / 3);
        assert_eq!(read_all(head.chain(tail)).0, frames);
        assert!(frames.iter().map(|frame| frame.body.len() + 10).sum::<usize>() <= input.len());
        assert!(frames.starts_with(&read_all(head).0), "a cut stream gave another frame");

        let whole = Vec::from_iter(frames.iter().flat_map(Frame::encode));
        assert_eq!(read_all(&whole[..]).0, frames);
        let bytewise = Vec::from_iter(frames.iter().filter(|it| it.body.len() < 1000).cloned());
        let chunks = Vec::from_iter(bytewise.iter().flat_map(in_chunks_of_one_byte));
        assert_eq!(read_all(&chunks[..]).0, bytewise);
        !frames.is_empty() && matches!(end, FrameError::Closed)
    },
    samples: || {
        let frame =
            |service, kind, body: &[u8]| Frame { service, stream: 3, kind, body: body.into() };
        let request = frame(Service::Plugin, Frame::REQUEST, b"\x12\x09Configure");
        let response = frame(Service::Runtime, Frame::RESPONSE, b"");
        vec![[response.encode(), request.encode()].concat(), in_chunks_of_one_byte(&request)]
    },
};

fn read_all(source: impl Read) -> (Vec<Frame>, FrameError) {
    let (mut reader, mut frames) = (FrameReader::new(source), Vec::new());
    loop {
        match reader.read() {
            Ok(frame) => frames.push(frame),
            Err(error) => return (frames, error),
        }
    }
}

/// The frame must fit in one chunk.
fn in_chunks_of_one_byte(frame: &Frame) -> Vec<u8> {
    let chunk = |&byte: &u8| [0, 0, 0, frame.service as u8, 0, 0, 0, 1, byte];
    frame.encode()[8..].iter().flat_map(chunk).collect()
}
