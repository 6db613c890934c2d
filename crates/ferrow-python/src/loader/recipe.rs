//! Reads the `Augmentation` that `_loader/recognise.py` makes of torchvision's transforms.

use ferrow::cache::ElementType;
use ferrow_loader::image::{Border, Filter, Recipe, Size, Step, Target};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::array::Dense;

#[derive(FromPyObject)]
pub(super) struct Augmentation<'py> {
    /// The keys that lead from a row to its image.
    pub(super) place: Vec<Bound<'py, PyAny>>,
    /// Whether the image is the bytes of a file.
    pub(super) is_file: bool,
    /// The shape of the result without its height and width: its channels, or nothing.
    pub(super) channels: Vec<u64>,
    pub(super) channels_last: bool,
    steps: Vec<(String, Vec<f64>, String)>,
    fill: u8,
    table: Option<Bound<'py, PyAny>>,
}

impl Augmentation<'_> {
    /// The recipe but for the size of its result, and the type of its table if it has one.
    pub(super) fn recipe(&self) -> PyResult<(Recipe, Option<ElementType>)> {
        let steps = self.steps.iter().map(|(name, numbers, mode)| {
            step(name, numbers, mode)
                .ok_or_else(|| PyValueError::new_err(format!("no step {name}")))
        });
        let table = self.table.as_ref().map(Dense::of_tensor).transpose()?.flatten();
        let mut recipe = Recipe {
            steps: steps.collect::<PyResult<_>>()?,
            fill: self.fill,
            table: table.as_ref().map(|it| it.bytes().to_vec()).unwrap_or_default(),
            ..Recipe::default()
        };
        recipe.shape.channels = self.channels.iter().product::<u64>() as usize;
        recipe.shape.is_interleaved = self.channels_last;
        Ok((recipe, table.map(|it| it.element())))
    }
}

fn step(name: &str, numbers: &[f64], mode: &str) -> Option<Step> {
    // Through 32 bits, so that no sum or product of two overflows.
    let whole = |number: f64| number as i32 as usize;
    let size = |height, width| Size { height: whole(height), width: whole(width) };
    let border = match mode {
        "constant" => Some(Border::Constant),
        "edge" => Some(Border::Edge),
        "reflect" => Some(Border::Reflect),
        "symmetric" => Some(Border::Symmetric),
        _ => None,
    };
    let filter = match mode {
        "bilinear" => Some(Filter::Bilinear),
        "aliased" => Some(Filter::Aliased),
        "bicubic" => Some(Filter::Bicubic),
        _ => None,
    };
    Some(match (name, numbers) {
        ("pad", &[a, b, c, d]) => Step::Pad([a, b, c, d].map(whole), border?),
        ("pad if needed", &[height, width]) => Step::PadIfNeeded(size(height, width), border?),
        ("random crop", &[height, width]) => Step::RandomCrop(size(height, width)),
        ("center crop", &[height, width]) => Step::CenterCrop(size(height, width)),
        ("random area", &[a, b, c, d]) => Step::RandomArea([a, b], [c, d]),
        ("resize", &[height, width]) => Step::Resize(Target::Exact(size(height, width)), filter?),
        ("resize shorter", &[short, most]) => {
            Step::Resize(Target::Shorter(whole(short), whole(most)), filter?)
        }
        ("horizontal flip", &[chance]) => Step::HorizontalFlip(chance),
        ("vertical flip", &[chance]) => Step::VerticalFlip(chance),
        _ => return None,
    })
}
