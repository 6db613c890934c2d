//! What the rows of a cache may look like.

use super::{Column, ElementType, Error, Layout};

const MAX_ENCODED_BYTES: usize = 32 << 10;

/// What one column of every row is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub(crate) name: String,
    pub(crate) element: ElementType,
    pub(crate) shape: Option<Vec<Option<u64>>>,
}

impl Field {
    /// A column of any shape.
    pub fn new(name: impl Into<String>, element: ElementType) -> Self {
        Self { name: name.into(), element, shape: None }
    }

    /// Fixes the number of dimensions, and the length of those that are not `None`.
    pub fn with_shape(self, shape: impl IntoIterator<Item = Option<u64>>) -> Self {
        Self { shape: Some(shape.into_iter().collect()), ..self }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of the elements.
    pub fn element(&self) -> ElementType {
        self.element
    }

    /// The shape, as far as it is fixed.
    pub fn shape(&self) -> Option<&[Option<u64>]> {
        self.shape.as_deref()
    }

    fn admits(&self, column: &Column) -> bool {
        let fits = |shape: &[Option<u64>]| {
            shape.len() == column.shape().len()
                && shape.iter().zip(column.shape()).all(|(due, &n)| due.is_none_or(|due| due == n))
        };
        self.name == column.name()
            && self.element == column.element()
            && self.shape().is_none_or(fits)
    }

    fn describe(&self) -> String {
        let length = |length: &Option<u64>| length.map_or("?".into(), |n| n.to_string());
        let lengths = |shape: &[_]| shape.iter().map(length).collect::<Vec<String>>().join(", ");
        let shape = self.shape().map_or("..".into(), lengths);
        format!("{}: {}[{shape}]", self.name.escape_debug(), self.element)
    }
}

/// The columns that every row of a cache must have, in order.
///
/// ```
/// use ferrow_cache::{ElementType, Field, Schema};
///
/// let image = Field::new("image", ElementType::U8).with_shape([None, None, Some(3)]);
/// let schema = Schema::new([image, Field::new("label", ElementType::I64).with_shape([])]);
/// assert_eq!(schema.to_string(), "image: uint8[?, ?, 3], label: int64[]");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema {
    pub(crate) fields: Vec<Field>,
}

impl Schema {
    /// The schema of rows with exactly these columns.
    pub fn new(fields: impl IntoIterator<Item = Field>) -> Self {
        Self { fields: fields.into_iter().collect() }
    }

    /// The columns, in order.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }

    /// Whether a row may have `layout`.
    pub(crate) fn admits(&self, layout: &Layout) -> bool {
        self.fields.len() == layout.columns().len()
            && self.fields.iter().zip(layout.columns()).all(|(field, column)| field.admits(column))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let fields = self.fields.iter().map(|it| (&it.name, it.element.encode(), &it.shape));
        let encoded = bincode::encode_to_vec(Vec::from_iter(fields), bincode::config::standard());
        if !encoded.is_ok_and(|encoded| encoded.len() <= MAX_ENCODED_BYTES) {
            return Err(Error::Invalid("a schema's names and shapes take at most 32 KiB".into()));
        }
        Ok(())
    }
}

impl std::fmt::Display for Schema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.fields.iter().map(Field::describe).collect::<Vec<_>>().join(", "))
    }
}
