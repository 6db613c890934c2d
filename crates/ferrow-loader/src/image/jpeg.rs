//! JPEG files, by libjpeg-turbo.

use std::ffi::{CStr, c_int};

use turbojpeg_sys as tj;

use super::augmenter::room;
use super::steps::Size;
use super::window::Area;
use crate::Problem;

/// Each scan of a progressive file is a pass over the whole image. Real files have about ten.
const MAX_SCANS: c_int = 500;
/// Colour is interpolated from neighbours, so this many columns at a cut edge come out differently.
const MARGIN: usize = 4;
/// The warnings after which the image is whole. Pillow passes over them too. Their text must tell,
/// since libjpeg-turbo reports a fatal error that follows a warning as one more warning.
const HARMLESS: [&str; 5] = [
    "Corrupt JPEG data",
    "Inconsistent progression",
    "Invalid SOS parameters",
    "Unknown Adobe color",
    "Warning:",
];
const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
const START_OF_SCAN: u8 = 0xda;

/// A file with a decompressor of its own, so that no table is left over from another file.
pub(super) struct Jpeg<'a> {
    handle: tj::tjhandle,
    bytes: &'a [u8],
}

impl<'a> Jpeg<'a> {
    pub(super) fn open(bytes: &'a [u8]) -> Result<Self, Problem> {
        // SAFETY: it takes no pointer.
        let handle = unsafe { tj::tj3Init(tj::TJINIT_TJINIT_DECOMPRESS as c_int) };
        if handle.is_null() {
            return Err(Problem::Broken("there is no memory to decode its image with".into()));
        }
        let jpeg = Self { handle, bytes };
        // SAFETY: the handle is live, and the pointer and the length are those of a slice.
        jpeg.check(unsafe {
            tj::tj3Set(handle, tj::TJPARAM_TJPARAM_SCANLIMIT as c_int, MAX_SCANS);
            tj::tj3Set(handle, tj::TJPARAM_TJPARAM_SAVEMARKERS as c_int, 0);
            tj::tj3DecompressHeader(handle, bytes.as_ptr(), bytes.len() as _)
        })?;
        // Decoding stops below the crop, and would notice this only for some draws.
        if jpeg.get(tj::TJPARAM_TJPARAM_JPEGWIDTH) < 1 || is_cut_short(bytes) {
            return Err(Problem::Broken("its JPEG file is cut short".into()));
        }
        if jpeg.get(tj::TJPARAM_TJPARAM_PRECISION) != 8
            || jpeg.get(tj::TJPARAM_TJPARAM_LOSSLESS) != 0
        {
            return Err(Problem::Unusual("has a JPEG file that is lossless or not of 8 bits"));
        }
        Ok(jpeg)
    }

    pub(super) fn size(&self) -> Size {
        let [height, width] = [tj::TJPARAM_TJPARAM_JPEGHEIGHT, tj::TJPARAM_TJPARAM_JPEGWIDTH]
            .map(|side| self.get(side) as usize);
        Size { height, width }
    }

    pub(super) fn channels(&self) -> usize {
        match self.get(tj::TJPARAM_TJPARAM_COLORSPACE) as tj::TJCS {
            tj::TJCS_TJCS_GRAY => 1,
            tj::TJCS_TJCS_CMYK | tj::TJCS_TJCS_YCCK => 4,
            _ => 3,
        }
    }

    /// Decodes at least `area`, which lies in the image, and says how much that was.
    pub(super) fn decode(
        &mut self,
        area: Area,
        channels: usize,
        buffer: &mut Vec<u8>,
    ) -> Result<Area, Problem> {
        // With unusual sampling factors a block has another width, and cannot be cut there.
        let from_the_left = Area { rows: area.rows.clone(), columns: 0..area.columns.end };
        self.try_decode(area, channels, buffer)
            .or_else(|_| self.try_decode(from_the_left, channels, buffer))
    }

    fn try_decode(
        &mut self,
        area: Area,
        channels: usize,
        buffer: &mut Vec<u8>,
    ) -> Result<Area, Problem> {
        let area = self.limit_to(area)?;
        let (format, pixel_bytes) = match (self.channels(), channels) {
            (4, _) => (tj::TJPF_TJPF_CMYK, 4),
            (_, 1) => (tj::TJPF_TJPF_GRAY, 1),
            _ => (tj::TJPF_TJPF_RGB, 3),
        };
        let (Self { handle, bytes }, Size { height, width }) = (&*self, area.size());
        let out = room(buffer, height * width * pixel_bytes);
        // SAFETY: the header that gave the size is read again from the same bytes, and `out` has
        // room for the area that the handle is limited to, in this format and without gaps.
        self.check(unsafe {
            tj::tj3Decompress8(
                *handle,
                bytes.as_ptr(),
                bytes.len() as _,
                out.as_mut_ptr(),
                0,
                format,
            )
        })?;
        if pixel_bytes == 4 {
            cmyk_to_rgb(out);
        }
        Ok(area)
    }

    /// Limits decoding to `area` and the little more that it takes, and returns that.
    fn limit_to(&mut self, Area { rows, columns }: Area) -> Result<Area, Problem> {
        let Size { height, width } = self.size();
        let block_width = match self.get(tj::TJPARAM_TJPARAM_SUBSAMP) {
            tj::TJSAMP_TJSAMP_UNKNOWN => return Ok(Area { rows: 0..height, columns: 0..width }),
            tj::TJSAMP_TJSAMP_411 => 32,
            _ => 16,
        };
        let left = columns.start.saturating_sub(MARGIN) / block_width * block_width;
        let columns = left..width.min(columns.end + MARGIN);
        let [x, y, w, h] = [left, rows.start, columns.len(), rows.len()].map(|it| it as c_int);
        // SAFETY: the handle is live.
        self.check(unsafe { tj::tj3SetCroppingRegion(self.handle, tj::tjregion { x, y, w, h }) })?;
        Ok(Area { rows, columns })
    }

    fn get(&self, parameter: tj::TJPARAM) -> c_int {
        // SAFETY: the handle is live.
        unsafe { tj::tj3Get(self.handle, parameter as c_int) }
    }

    fn check(&self, status: c_int) -> Result<(), Problem> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a C string that stays until the handle's or the thread's next call.
        let cause = unsafe { CStr::from_ptr(tj::tj3GetErrorStr(self.handle)) }.to_string_lossy();
        match HARMLESS.iter().any(|warning| cause.starts_with(warning)) {
            true => Ok(()),
            false => Err(Problem::Broken(format!("its JPEG file is broken: {cause}"))),
        }
    }
}

impl Drop for Jpeg<'_> {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { tj::tj3Destroy(self.handle) }
    }
}

/// Whether the end marker is missing. A thumbnail has one too, and anything may follow the image.
fn is_cut_short(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    loop {
        rest = match *rest {
            [0xff, START_OF_SCAN, ..] => {
                return !rest.windows(2).rev().any(|it| it == END_OF_IMAGE);
            }
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref others @ ..] => others,
            [] => return true,
        };
    }
}

/// In place. The inks are stored inverted, as Photoshop does and as Pillow assumes.
fn cmyk_to_rgb(pixels: &mut [u8]) {
    for at in 0..pixels.len() / 4 {
        let white = u32::from(pixels[at * 4 + 3]);
        for channel in 0..3 {
            let ink = 255 - u32::from(pixels[at * 4 + channel]);
            pixels[at * 3 + channel] = (white - (ink * white + 127) / 255) as u8;
        }
    }
}
