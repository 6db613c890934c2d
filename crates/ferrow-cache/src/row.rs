use bytes::Bytes;

use crate::{Column, Layout};

/// A row that stays readable for as long as it is held, whatever happens to its cache or server.
/// On the server's machine it is a view of the shared pages. Cloning copies no bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    pub(crate) layout: Layout,
    pub(crate) bytes: Bytes,
}

impl Row {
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

/// A borrowed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) bytes: &'a [u8],
}

impl<'a> RowRef<'a> {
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
