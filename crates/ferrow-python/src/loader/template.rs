//! What all rows of a data set have in common, learned from one of them.

use ferrow::cache::{ElementType, Layout, RowRef};
use ferrow_loader::image::{Image, Shape, Size};
use ferrow_loader::{Field, Format, Problem};
use pyo3::prelude::*;

use super::batches::{Node, Output};
use super::recipe::Augmentation;
use crate::capture::{Step, field_name};
use crate::errors::UnsupportedRow;
use crate::format::{Elements, Flavour, Reader, Token, only_column};
use crate::restore::{Mode, next_value};

/// Each field is an array of its own in every batch.
const MAX_FIELDS: usize = 256;
const UNLIKE: Problem = Problem::Unusual("has other fields, types or shapes than the others");

/// What comes next in a row.
enum Expected {
    Same(Token<'static>),
    SameText(String),
    Bool,
    Int,
    Float,
    Text,
    Bytes,
    Elements(Flavour, ElementType, Vec<u64>),
    /// Elements of any height and width. An array's channels come last, and a tensor's first.
    Pixels(Flavour, ElementType, usize),
    File,
    /// All that follows the mode of a Pillow image with so many channels.
    Pillow(usize),
}

pub(super) struct Template {
    expected: Vec<Expected>,
    pub(super) whole: Option<Layout>,
}

impl Format for Template {
    #[inline]
    fn split(
        &self,
        row: RowRef<'_>,
        mut each: impl FnMut(Field<'_>) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let mut reader = Reader::new(row).map_err(|_| UNLIKE)?;
        for expected in &self.expected {
            match (expected, reader.next(0).map_err(|_| UNLIKE)?) {
                (Expected::Same(due), token) if *due == token => {}
                (Expected::SameText(due), Token::Text(text)) if due == text => {}
                (Expected::Bool, Token::Bool(it)) => each(Field::Fixed(&[it.into()]))?,
                (Expected::Int, Token::Int(it)) => each(Field::Fixed(&it.to_ne_bytes()))?,
                (Expected::Float, Token::Float(it)) => each(Field::Fixed(&it.to_ne_bytes()))?,
                (Expected::Text, Token::Text(text)) => each(Field::Text(text.as_bytes()))?,
                (Expected::Pillow(channels), Token::Tuple(2)) => {
                    each(Field::Image(pillow_image(&mut reader, *channels).ok_or(UNLIKE)?))?;
                }
                (_, Token::Elements(elements)) => each(field(expected, &elements).ok_or(UNLIKE)?)?,
                _ => return Err(UNLIKE),
            }
        }
        Ok(())
    }

    fn whole(&self) -> Option<&Layout> {
        self.whole.as_ref()
    }
}

fn field<'a>(expected: &Expected, found: &Elements<'a>) -> Option<Field<'a>> {
    let Elements { flavour, element, ref shape, bytes } = *found;
    match *expected {
        Expected::Bytes if flavour == Flavour::Bytes => Some(Field::Text(bytes)),
        Expected::Elements(a, b, ref c) if (a, b, &c[..]) == (flavour, element, shape) => {
            Some(Field::Fixed(bytes))
        }
        Expected::File if (element, shape.len()) == (ElementType::U8, 1) => {
            Some(Field::Image(Image::Encoded(bytes)))
        }
        Expected::Pixels(a, b, c) if (a, b, c) == (flavour, element, shape.len()) => {
            let is_interleaved = flavour == Flavour::Array;
            let [channels, height, width] = match shape[..] {
                [height, width] => [1, height, width],
                [height, width, channels] if is_interleaved => [channels, height, width],
                [channels, height, width] => [channels, height, width],
                _ => return None,
            }
            .map(|length| length as usize);
            let (size, element_bytes) = (Size { height, width }, element.bytes());
            let shape = Shape { channels, size, element_bytes, is_interleaved };
            Some(Field::Image(Image::Pixels(shape, bytes)))
        }
        _ => None,
    }
}

/// Reads its width, height, palette, notes and pixels.
fn pillow_image<'a>(reader: &mut Reader<'a>, channels: usize) -> Option<Image<'a>> {
    let mut side = || match reader.next(0) {
        Ok(Token::Int(side)) => u16::try_from(side).ok().map(usize::from),
        _ => None,
    };
    let size = Size { width: side()?, height: side()? };
    let shape = Shape { channels, size, element_bytes: 1, is_interleaved: true };
    let mut to_skip = 2;
    while to_skip > 0 {
        to_skip = to_skip - 1 + reader.next(0).ok()?.values_inside();
    }
    match reader.next(0).ok()? {
        Token::Elements(Elements { bytes, .. }) if bytes.len() == shape.bytes() => {
            Some(Image::Pixels(shape, bytes))
        }
        _ => None,
    }
}

/// Walks the sample row.
pub(super) struct Learner<'a, 'py> {
    py: Python<'py>,
    reader: Reader<'a>,
    image: Option<&'a Augmentation<'py>>,
    path: Vec<Step<'py>>,
    expected: Vec<Expected>,
    outputs: Vec<Output>,
    texts: usize,
}

/// The sample's template, the shape of its batches, and the arrays and the number of texts in them.
/// The image's array has no shape yet.
pub(super) type Learned = (Template, Node, Vec<Output>, usize);

impl<'a, 'py> Learner<'a, 'py> {
    /// With `is_split` the sample is a pair: the row, and the steps that are left to do on it.
    pub(super) fn learn(
        py: Python<'py>,
        (sample, is_split): (RowRef<'a>, bool),
        image: Option<&'a Augmentation<'py>>,
    ) -> PyResult<Learned> {
        let (path, expected, outputs) = Default::default();
        let mut it =
            Self { py, reader: Reader::new(sample)?, image, path, expected, outputs, texts: 0 };
        if is_split {
            it.same_token()?;
        }
        let node = it.value()?;
        if is_split {
            it.same_value()?;
        }
        let is_whole = matches!(it.expected[..], [Expected::Elements(..)]);
        let whole =
            only_column(sample.layout()).filter(|_| is_whole).map(|_| sample.layout().clone());
        Ok((Template { expected: it.expected, whole }, node, it.outputs, it.texts))
    }

    fn value(&mut self) -> PyResult<Node> {
        if self.outputs.len() + self.texts >= MAX_FIELDS {
            return Err(UnsupportedRow::new_err(format!("a row has over {MAX_FIELDS} fields")));
        }
        let (expected, element, shape) = match self.peek()? {
            Token::Tuple(length) | Token::List(length) if length > 0 => return self.items(length),
            Token::Dict(length) => return self.entries(length),
            Token::Adapted => return self.adapted(),
            Token::Elements(found) if self.is_at_image()? => {
                let expected = match self.image.is_some_and(|it| it.is_file) {
                    true => Expected::File,
                    false => Expected::Pixels(found.flavour, found.element, found.shape.len()),
                };
                self.reader.next(0)?;
                return Ok(self.image(expected, found.element));
            }
            Token::Text(_) => return self.text(Expected::Text),
            Token::Elements(Elements { flavour: Flavour::Bytes, .. }) => {
                return self.text(Expected::Bytes);
            }
            Token::Elements(Elements { flavour, element, shape, .. }) => {
                (Expected::Elements(flavour, element, shape.to_vec()), element, shape.to_vec())
            }
            Token::Bool(_) => (Expected::Bool, ElementType::BOOL, Vec::new()),
            Token::Int(_) => (Expected::Int, ElementType::I64, Vec::new()),
            Token::Float(_) => (Expected::Float, ElementType::F64, Vec::new()),
            Token::None | Token::Tuple(_) | Token::List(_) => return Err(self.refusal("is empty")),
        };
        self.reader.next(0)?;
        self.expected.push(expected);
        self.outputs.push(Output { element, shape, is_image: false, channels_last: false });
        Ok(Node::Array(self.outputs.len() - 1))
    }

    fn image(&mut self, expected: Expected, element: ElementType) -> Node {
        self.expected.push(expected);
        let channels_last = self.image.is_some_and(|it| it.channels_last);
        self.outputs.push(Output { element, shape: Vec::new(), is_image: true, channels_last });
        Node::Array(self.outputs.len() - 1)
    }

    fn text(&mut self, expected: Expected) -> PyResult<Node> {
        let is_bytes = matches!(expected, Expected::Bytes);
        let in_sequence = matches!(self.path.last(), Some(Step::Index(_)));
        self.reader.next(0)?;
        self.expected.push(expected);
        self.texts += 1;
        Ok(Node::Texts { field: self.texts - 1, is_bytes, in_sequence })
    }

    fn items(&mut self, length: usize) -> PyResult<Node> {
        self.same_token()?;
        let items = (0..length).map(|index| self.inside(Step::Index(index)));
        items.collect::<PyResult<_>>().map(Node::List)
    }

    fn entries(&mut self, length: usize) -> PyResult<Node> {
        self.same_token()?;
        let entries = (0..length).map(|_| {
            let key = self.same_value()?;
            Ok((key.clone().unbind(), self.inside(Step::Key(key))?))
        });
        entries.collect::<PyResult<_>>().map(Node::Dict)
    }

    fn inside(&mut self, step: Step<'py>) -> PyResult<Node> {
        self.path.push(step);
        self.value().inspect(|_| _ = self.path.pop())
    }

    fn adapted(&mut self) -> PyResult<Node> {
        self.same_token()?;
        let kind = self.same_value()?;
        match kind.extract::<&str>()? {
            "namedtuple" | "OrderedDict" => {
                let details = self.same_value()?.unbind();
                Ok(Node::Adapted(kind.unbind(), details, self.value()?.into()))
            }
            // Stacking makes plain tensors of these.
            "tv_tensor" => {
                let mut skipped = self.reader.clone();
                skipped.next(0)?;
                match skipped.next(0)? {
                    Token::Text("Image" | "Mask" | "Video") => {
                        self.same_value().and_then(|_| self.value())
                    }
                    _ => Err(self.refusal("holds boxes or key points")),
                }
            }
            "PIL" if self.is_at_image()? => {
                self.same_token()?;
                let channels = self.same_value()?.len()?;
                self.reader.next(0)?;
                pillow_image(&mut self.reader, channels)
                    .ok_or_else(|| self.refusal("is too large"))?;
                Ok(self.image(Expected::Pillow(channels), ElementType::U8))
            }
            _ => Err(self.refusal("is no number, text, array or tensor")),
        }
    }

    /// Takes a value that every row must have too.
    fn same_value(&mut self) -> PyResult<Bound<'py, PyAny>> {
        let value = next_value(self.py, &mut self.reader.clone(), Mode::Copy, 0)?;
        let mut left = 1;
        while left > 0 {
            left = left - 1 + self.same_token()?;
        }
        Ok(value)
    }

    /// Likewise for a token. It returns how many values lie inside that.
    fn same_token(&mut self) -> PyResult<usize> {
        let token = self.reader.next(0)?;
        self.expected.push(match token {
            Token::Text(text) => Expected::SameText(text.into()),
            Token::Elements(_) => return Err(self.refusal("has a key that is no number or text")),
            Token::None => Expected::Same(Token::None),
            Token::Bool(it) => Expected::Same(Token::Bool(it)),
            Token::Int(it) => Expected::Same(Token::Int(it)),
            Token::Float(it) => Expected::Same(Token::Float(it)),
            Token::Tuple(it) => Expected::Same(Token::Tuple(it)),
            Token::List(it) => Expected::Same(Token::List(it)),
            Token::Dict(it) => Expected::Same(Token::Dict(it)),
            Token::Adapted => Expected::Same(Token::Adapted),
        });
        Ok(token.values_inside())
    }

    fn peek(&self) -> PyResult<Token<'a>> {
        self.reader.clone().next(self.path.len())
    }

    fn is_at_image(&self) -> PyResult<bool> {
        let Some(image) = self.image.filter(|it| it.place.len() == self.path.len()) else {
            return Ok(false);
        };
        image.place.iter().zip(&self.path).try_fold(true, |is_same, (key, step)| match step {
            Step::Index(index) => Ok(is_same && key.eq(index)?),
            Step::Key(own) => Ok(is_same && key.eq(own)?),
            _ => Ok(false),
        })
    }

    fn refusal(&self, problem: &str) -> PyErr {
        UnsupportedRow::new_err(format!("{} {problem}", field_name(&self.path)))
    }
}
