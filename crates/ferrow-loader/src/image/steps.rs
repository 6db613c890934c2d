//! What each step draws, and what it does to the window. The rules are torchvision's.

use fastrand::Rng;

use super::window::Window;
use crate::Problem;

/// How often a random resized crop draws before it settles for the centre.
const ATTEMPTS: usize = 10;

/// An extent in pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

/// What padding shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Border {
    /// The recipe's fill.
    Constant,
    /// The outermost pixel.
    Edge,
    /// The image, mirrored at the middle of the outermost pixel.
    Reflect,
    /// The image, mirrored at its edge.
    Symmetric,
}

/// How pixels are resampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Bilinear, and as much wider as the image shrinks.
    Bilinear,
    /// Bilinear, between the four nearest pixels.
    Aliased,
    /// Catmull-Rom, and as much wider as the image shrinks.
    Bicubic,
}

/// The size that a resize gives.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// This one.
    Exact(Size),
    /// The first is the shorter side, unless the longer would then exceed the second.
    Shorter(usize, usize),
}

/// A step that moves pixels.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// Adds so much at the left, top, right and bottom.
    Pad([usize; 4], Border),
    /// Pads both ends of a side that is too short by all that it lacks.
    PadIfNeeded(Size, Border),
    /// A crop at any place.
    RandomCrop(Size),
    /// A crop in the middle, padded if the image is smaller.
    CenterCrop(Size),
    /// The crop of a random resized crop: the bounds of its share of the area, and of its ratio.
    RandomArea([f64; 2], [f64; 2]),
    /// Resamples.
    Resize(Target, Filter),
    /// Mirrors left and right, with this probability.
    HorizontalFlip(f64),
    /// Mirrors top and bottom, with this probability.
    VerticalFlip(f64),
}

impl Step {
    /// Returns what the window's pixels must then be resampled to, if anything.
    pub(super) fn apply(
        self,
        window: &mut Window,
        random: &mut Rng,
    ) -> Result<Option<(Size, Filter)>, Problem> {
        let now = window.size();
        let lack = |size: Size| {
            (size.width.saturating_sub(now.width), size.height.saturating_sub(now.height))
        };
        match self {
            Self::Pad(sides, border) => window.pad(sides, border)?,
            Self::PadIfNeeded(size, border) => {
                let (across, down) = lack(size);
                window.pad([across, down, across, down], border)?;
            }
            Self::RandomCrop(size) if lack(size) != (0, 0) => {
                return Err(Problem::Unusual("has an image that is smaller than the crop"));
            }
            Self::RandomCrop(size) => crop_anywhere(window, size, random),
            Self::CenterCrop(size) => {
                let (across, down) = lack(size);
                let sides = [across / 2, down / 2, across.div_ceil(2), down.div_ceil(2)];
                window.pad(sides, Border::Constant)?;
                let margin = |whole: usize, part| round(whole.saturating_sub(part) as f64 / 2.0);
                window.crop(margin(now.height, size.height), margin(now.width, size.width), size);
            }
            Self::RandomArea(scale, ratio) => crop_random_area(window, scale, ratio, random),
            Self::Resize(target, filter) => {
                return Ok(Some((target.of(now), filter)).filter(|(size, _)| *size != now));
            }
            Self::HorizontalFlip(chance) if random.f64() < chance => window.columns.reverse(),
            Self::VerticalFlip(chance) if random.f64() < chance => window.rows.reverse(),
            Self::HorizontalFlip(_) | Self::VerticalFlip(_) => {}
        }
        Ok(None)
    }
}

impl Target {
    fn of(self, Size { height, width }: Size) -> Size {
        let (short, most) = match self {
            Self::Exact(size) => return size,
            Self::Shorter(short, most) => (short, most),
        };
        let long = short * height.max(width) / height.min(width).max(1);
        let (short, long) = if long > most { (most * short / long, most) } else { (short, long) };
        if width <= height {
            Size { height: long, width: short }
        } else {
            Size { height: short, width: long }
        }
    }
}

fn crop_anywhere(window: &mut Window, size: Size, random: &mut Rng) {
    let now = window.size();
    let top = random.usize(..=now.height - size.height);
    window.crop(top, random.usize(..=now.width - size.width), size);
}

fn crop_random_area(window: &mut Window, scale: [f64; 2], ratio: [f64; 2], random: &mut Rng) {
    let now = window.size();
    let (height, width) = (now.height as f64, now.width as f64);
    for _ in 0..ATTEMPTS {
        let mut between = |[low, high]: [f64; 2]| low + (high - low) * random.f64();
        let (area, ratio) = (height * width * between(scale), between(ratio.map(f64::ln)).exp());
        let size =
            Size { height: round((area / ratio).sqrt()), width: round((area * ratio).sqrt()) };
        if (1..=now.height).contains(&size.height) && (1..=now.width).contains(&size.width) {
            return crop_anywhere(window, size, random);
        }
    }
    let size = Size {
        height: round(width / ratio[0]).min(now.height),
        width: round(height * ratio[1]).min(now.width),
    };
    window.crop((now.height - size.height) / 2, (now.width - size.width) / 2, size);
}

/// As Python's `round`.
fn round(value: f64) -> usize {
    value.round_ties_even() as usize
}
