//! Builds a frame for a vectored send: small pieces are written together and large ones are shared.

use bytes::{BufMut, Bytes, BytesMut};

/// Below this size a copy costs less than one more vector entry.
const SHARED_FROM: usize = 1 << 10;

pub struct Gather {
    inline: BytesMut,
    /// Each shared piece, with how much of `inline` comes before it.
    shared: Vec<(usize, Bytes)>,
    copied: usize,
}

impl Default for Gather {
    fn default() -> Self {
        let mut inline = BytesMut::with_capacity(256);
        inline.put_i32(0);
        Self { inline, shared: vec![], copied: 0 }
    }
}

impl Gather {
    /// Where to write the next fields.
    pub fn fields(&mut self) -> &mut BytesMut {
        &mut self.inline
    }

    pub fn payload(&mut self, bytes: &Bytes) {
        if bytes.len() < SHARED_FROM {
            self.inline.put_slice(bytes);
            self.copied += bytes.len();
        } else {
            self.shared.push((self.inline.len(), bytes.clone()));
        }
    }

    /// How many payload bytes were copied.
    pub fn copied(&self) -> usize {
        self.copied
    }

    /// The frame's parts, its length first.
    pub fn finish(mut self) -> Vec<Bytes> {
        let length = self.inline.len() - 4 + self.shared.iter().map(|(_, piece)| piece.len()).sum::<usize>();
        self.inline[..4].copy_from_slice(&i32::try_from(length).expect("a frame is under 2 GiB").to_be_bytes());
        let (inline, mut start) = (self.inline.freeze(), 0);
        let mut parts = Vec::with_capacity(self.shared.len() * 2 + 1);
        for (end, piece) in self.shared {
            parts.extend([inline.slice(start..end), piece]);
            start = end;
        }
        parts.push(inline.slice(start..));
        parts.retain(|part| !part.is_empty());
        parts
    }
}
