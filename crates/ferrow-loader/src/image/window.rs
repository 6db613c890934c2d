//! The part of an image that the steps so far have left.

use std::ops::Range;

use super::check_size;
use super::steps::{Border, Size};
use crate::Problem;

/// Stands for a row or column of constant padding.
pub(super) const FILL: u32 = u32::MAX;

/// For each row and column of the result, the one of the source that it shows.
#[derive(Default)]
pub(super) struct Window {
    pub(super) rows: Vec<u32>,
    pub(super) columns: Vec<u32>,
}

/// A rectangle of an image.
#[derive(Clone, Debug)]
pub(super) struct Area {
    pub(super) rows: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl Area {
    pub(super) fn size(&self) -> Size {
        Size { height: self.rows.len(), width: self.columns.len() }
    }
}

impl Window {
    /// Shows the whole of an image.
    pub(super) fn reset(&mut self, size: Size) {
        for (axis, length) in [(&mut self.rows, size.height), (&mut self.columns, size.width)] {
            axis.clear();
            axis.extend(0..length as u32);
        }
    }

    pub(super) fn size(&self) -> Size {
        Size { height: self.rows.len(), width: self.columns.len() }
    }

    pub(super) fn crop(&mut self, top: usize, left: usize, size: Size) {
        self.rows.drain(..top);
        self.rows.truncate(size.height);
        self.columns.drain(..left);
        self.columns.truncate(size.width);
    }

    pub(super) fn pad(&mut self, sides: [usize; 4], border: Border) -> Result<(), Problem> {
        let ([left, top, right, bottom], Size { height, width }) = (sides, self.size());
        check_size(Size { height: top + height + bottom, width: left + width + right })?;
        pad(&mut self.columns, left, right, border)?;
        pad(&mut self.rows, top, bottom, border)
    }

    /// The smallest area of the source that holds all that is shown. It is never empty.
    pub(super) fn bounds(&self) -> Area {
        let bounds = |axis: &[u32]| {
            let shown = || axis.iter().filter(|&&it| it != FILL).map(|&it| it as usize);
            shown().min().unwrap_or(0)..shown().max().unwrap_or(0) + 1
        };
        Area { rows: bounds(&self.rows), columns: bounds(&self.columns) }
    }

    /// The area, if that is shown just as it is.
    pub(super) fn as_area(&self) -> Option<Area> {
        let is_run = |axis: &[u32]| {
            !axis.contains(&FILL) && axis.windows(2).all(|pair| pair[1] == pair[0] + 1)
        };
        (is_run(&self.rows) && is_run(&self.columns)).then(|| self.bounds())
    }

    /// Shows the same pixels of a source that has been cut down to `area`.
    pub(super) fn move_into(&mut self, area: &Area) {
        for (axis, range) in [(&mut self.rows, &area.rows), (&mut self.columns, &area.columns)] {
            axis.iter_mut().filter(|it| **it != FILL).for_each(|it| *it -= range.start as u32);
        }
    }
}

fn pad(axis: &mut Vec<u32>, before: usize, after: usize, border: Border) -> Result<(), Problem> {
    let length = axis.len();
    if matches!(border, Border::Reflect | Border::Symmetric) && before.max(after) >= length {
        return Err(Problem::Unusual("has an image that is smaller than its mirrored padding"));
    }
    // How far from the edge the pixel lies that is shown at `distance` outside it.
    let inwards = |distance: usize| match border {
        Border::Constant => None,
        Border::Edge => Some(0),
        Border::Reflect => Some(distance + 1),
        Border::Symmetric => Some(distance),
    };
    let head = (0..before).rev().map(|it| inwards(it).map_or(FILL, |it| axis[it]));
    let tail = (0..after).map(|it| inwards(it).map_or(FILL, |it| axis[length - 1 - it]));
    *axis = head.chain(axis.iter().copied()).chain(tail).collect();
    Ok(())
}
