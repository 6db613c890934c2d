use bytes::Bytes;
use zerocopy::IntoBytes;

use super::{Column, Error, Layout};

/// A row that stays readable for as long as it is held, whatever happens to its cache or server.
/// On the server's machine it is a view of the shared pages. Cloning copies no bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub(crate) layout: Layout,
    pub(crate) bytes: Bytes,
}

impl Row {
    /// A row made of a copy of each of its columns.
    ///
    /// # Errors
    /// [`Error::Invalid`] when `columns` are not of the sizes that `layout` says.
    pub fn new(layout: &Layout, columns: &[&[u8]]) -> Result<Self, Error> {
        let sizes = columns.iter().map(|bytes| bytes.len());
        if !sizes.clone().eq(layout.ranges().iter().map(ExactSizeIterator::len)) {
            let sizes: Vec<_> = sizes.collect();
            return Err(Error::Invalid(format!("columns of {sizes:?} bytes do not fit {layout}")));
        }
        let mut words = vec![0u128; layout.row_bytes().div_ceil(size_of::<u128>())];
        for (range, bytes) in layout.ranges().iter().zip(columns) {
            words.as_mut_bytes()[range.clone()].copy_from_slice(bytes);
        }
        let bytes = Bytes::from_owner(Aligned(words)).slice(..layout.row_bytes());
        Ok(Self { layout: layout.clone(), bytes })
    }

    /// The same row, borrowed.
    pub fn borrowed(&self) -> RowRef<'_> {
        RowRef { layout: &self.layout, bytes: &self.bytes }
    }

    /// What the bytes mean.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// All the columns, as the layout places them.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The bytes of the column called `name`, aligned for its elements.
    pub fn column(&self, name: &str) -> Option<&[u8]> {
        self.borrowed().column(name)
    }

    /// Each column with its bytes, in order.
    pub fn columns(&self) -> impl Iterator<Item = (&Column, &[u8])> {
        self.borrowed().columns()
    }
}

/// Words, so that the bytes are aligned for any element.
struct Aligned(Vec<u128>);

impl AsRef<[u8]> for Aligned {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// A borrowed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) bytes: &'a [u8],
}

impl<'a> RowRef<'a> {
    /// A row of `bytes`, which hold all the columns as `layout` places them.
    ///
    /// # Errors
    /// [`Error::Invalid`] when they are not of the size that it says.
    pub fn new(layout: &'a Layout, bytes: &'a [u8]) -> Result<Self, Error> {
        layout.check_rows(1, bytes).map(|()| Self { layout, bytes })
    }

    /// What the bytes mean.
    pub fn layout(self) -> &'a Layout {
        self.layout
    }

    /// All the columns, as the layout places them.
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// The bytes of the column called `name`, aligned for its elements.
    pub fn column(self, name: &str) -> Option<&'a [u8]> {
        self.columns().find(|(column, _)| column.name() == name).map(|(_, bytes)| bytes)
    }

    /// Each column with its bytes, in order.
    pub fn columns(self) -> impl Iterator<Item = (&'a Column, &'a [u8])> {
        let bytes = self.layout.ranges().iter().map(move |range| &self.bytes[range.clone()]);
        self.layout.columns().iter().zip(bytes)
    }
}
