//! Decoded images, and the tiles that a vision model looks at.

/// Pixels of three bytes, row after row.
#[derive(Clone, PartialEq)]
pub(crate) struct Picture {
    pub width: usize,
    pub height: usize,
    pub pixels: Vec<u8>,
}

/// Stands for a tile's contents in the caches.
pub(crate) type Digest = [u8; 32];

/// A picture that is encoded in one go, into a grid of tokens.
#[derive(Debug)]
pub(crate) struct Tile {
    pub picture: Picture,
    pub rows: usize,
    pub columns: usize,
    pub digest: Digest,
}

impl Picture {
    /// The rows of the square whose corner is `row` sides down and `column` sides across.
    pub fn square(&self, side: usize, row: usize, column: usize) -> impl Iterator<Item = &[u8]> {
        let lines = self.pixels.chunks_exact(3 * self.width).skip(row * side).take(side);
        lines.map(move |line| &line[3 * column * side..][..3 * side])
    }
}

impl Tile {
    pub fn new(picture: Picture, rows: usize, columns: usize) -> Self {
        let digest =
            blake3::Hasher::new().update(&picture.width.to_le_bytes()).update(&picture.pixels).finalize();
        Self { picture, rows, columns, digest: digest.into() }
    }

    pub fn tokens(&self) -> usize {
        self.rows * self.columns
    }
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Picture({}x{})", self.width, self.height)
    }
}
