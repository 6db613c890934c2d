//! The type of one element of a column.

use std::fmt;
use std::str::FromStr;

use super::Error;

/// The type of one element of a column, with its byte order. The constants are little-endian.
///
/// The cache never converts an element: it keeps the type so that readers can. Every NumPy type
/// string without objects parses, and whatever is displayed parses back.
///
/// ```
/// use ferrow_cache::ElementType;
///
/// assert_eq!("<f4".parse::<ElementType>()?, ElementType::F32);
/// assert_eq!(ElementType::I16.big_endian().to_string(), ">i2");
/// assert_eq!("<U10".parse::<ElementType>()?.bytes(), 40);
/// # Ok::<(), ferrow_cache::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ElementType {
    /// NumPy's letter, or [`BFLOAT`].
    kind: u8,
    big_endian: bool,
    /// A position in [`TIME_UNITS`].
    time_unit: u8,
    bytes: u32,
}

/// NumPy has no such type, and no such letter.
const BFLOAT: u8 = b'E';
const BIG_ENDIAN_BIT: u8 = 0x80;
const TIME_UNITS: [&str; 14] = [
    "", "[Y]", "[M]", "[W]", "[D]", "[h]", "[m]", "[s]", "[ms]", "[us]", "[ns]", "[ps]", "[fs]",
    "[as]",
];

macro_rules! named_types {
    ($($constant:ident $name:literal $kind:expr, $bytes:literal;)*) => {
        impl ElementType {
            $(
                #[doc = concat!("`", $name, "`.")]
                pub const $constant: Self = Self::plain($kind, $bytes);
            )*
        }

        const NAMED: &[(&str, ElementType)] = &[$(($name, ElementType::$constant)),*];
    };
}

named_types! {
    BOOL "bool" b'b', 1;
    U8 "uint8" b'u', 1;
    U16 "uint16" b'u', 2;
    U32 "uint32" b'u', 4;
    U64 "uint64" b'u', 8;
    I8 "int8" b'i', 1;
    I16 "int16" b'i', 2;
    I32 "int32" b'i', 4;
    I64 "int64" b'i', 8;
    F16 "float16" b'f', 2;
    BF16 "bfloat16" BFLOAT, 2;
    F32 "float32" b'f', 4;
    F64 "float64" b'f', 8;
    C64 "complex64" b'c', 8;
    C128 "complex128" b'c', 16;
}

impl ElementType {
    const fn plain(kind: u8, bytes: u32) -> Self {
        Self { kind, big_endian: false, time_unit: 0, bytes }
    }

    /// An opaque record of `bytes` bytes.
    pub const fn raw(bytes: u32) -> Self {
        Self::plain(b'V', bytes)
    }

    /// The same type with its most significant byte first, if it has a byte order.
    pub const fn big_endian(self) -> Self {
        Self { big_endian: self.alignment() > 1, ..self }
    }

    /// Whether the most significant byte comes first.
    pub const fn is_big_endian(self) -> bool {
        self.big_endian
    }

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        self.bytes as usize
    }

    /// What the address of an element is a multiple of: at most 16.
    pub(crate) const fn alignment(self) -> usize {
        match self.kind {
            b'S' | b'V' => 1,
            b'U' => 4,
            b'c' => self.bytes() / 2,
            _ => self.bytes(),
        }
    }

    fn checked(kind: u8, big_endian: bool, time_unit: u8, bytes: u32) -> Option<Self> {
        let exists = match (kind, bytes) {
            (b'M' | b'm', 8) => usize::from(time_unit) < TIME_UNITS.len(),
            (b'b', 1)
            | (b'i' | b'u', 1 | 2 | 4 | 8)
            | (b'f', 2 | 4 | 8 | 16)
            | (BFLOAT, 2)
            | (b'c', 8 | 16 | 32)
            | (b'S' | b'V', _) => time_unit == 0,
            (b'U', _) => time_unit == 0 && bytes.is_multiple_of(4),
            _ => false,
        };
        let little = Self { time_unit, ..Self::plain(kind, bytes) };
        exists.then_some(if big_endian { little.big_endian() } else { little })
    }

    pub(crate) fn encode(self) -> [u8; 6] {
        let flags = self.time_unit | if self.big_endian { BIG_ENDIAN_BIT } else { 0 };
        let [a, b, c, d] = self.bytes.to_le_bytes();
        [self.kind, flags, a, b, c, d]
    }

    pub(crate) fn decode([kind, flags, bytes @ ..]: [u8; 6]) -> Option<Self> {
        let big_endian = flags & BIG_ENDIAN_BIT != 0;
        Self::checked(kind, big_endian, flags & !BIG_ENDIAN_BIT, u32::from_le_bytes(bytes))
    }

    fn parse_numpy(text: &str) -> Option<Self> {
        let big_endian = text.starts_with('>');
        let text = text.strip_prefix(['<', '>', '|', '=']).unwrap_or(text);
        let (text, unit) = text.split_at(text.find('[').unwrap_or(text.len()));
        let time_unit = TIME_UNITS.iter().position(|&known| known == unit)? as u8;
        let (kind, count) = text.split_at_checked(1)?;
        let bytes = count.parse::<u32>().ok()?.checked_mul(if kind == "U" { 4 } else { 1 })?;
        Self::checked(kind.as_bytes()[0], big_endian, time_unit, bytes)
    }
}

impl FromStr for ElementType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let named = NAMED.iter().find(|(name, _)| *name == text.trim());
        named.map(|&(_, element)| element).or_else(|| Self::parse_numpy(text.trim())).ok_or_else(
            || {
                Error::Invalid(format!(
                    "{text:?} is not an element type of fixed size, such as \"float32\" or \">i2\""
                ))
            },
        )
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((name, _)) = NAMED.iter().find(|(_, element)| element == self) {
            return f.write_str(name);
        }
        let order = match (self.alignment(), self.big_endian) {
            (1, _) => '|',
            (_, true) => '>',
            (_, false) => '<',
        };
        let count = if self.kind == b'U' { self.bytes / 4 } else { self.bytes };
        let unit = TIME_UNITS[usize::from(self.time_unit)];
        write!(f, "{order}{}{count}{unit}", char::from(self.kind))
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numpy_type_strings_keep_their_meaning() {
        for (typed, shown, bytes) in [
            ("|u1", "uint8", 1),
            (">u1", "uint8", 1),
            ("|b1", "bool", 1),
            ("=f8", "float64", 8),
            (" bfloat16\n", "bfloat16", 2),
            (">c16", ">c16", 16),
            ("<f16", "<f16", 16),
            ("S10", "|S10", 10),
            ("|V0", "|V0", 0),
            (">U3", ">U3", 12),
            ("<M8[ns]", "<M8[ns]", 8),
            ("<m8", "<m8", 8),
        ] {
            let element: ElementType = typed.parse().unwrap();
            assert_eq!((element.to_string().as_str(), element.bytes()), (shown, bytes));
            assert_eq!(shown.parse::<ElementType>().unwrap(), element);
            assert_eq!(ElementType::decode(element.encode()), Some(element));
        }
    }

    #[test]
    fn types_without_a_fixed_size_or_a_meaning_are_refused() {
        for typed in ["", "|O", "|O8", "<i3", "<f4[s]", "<M8[eon]", "<U4294967295", "é4", "<"] {
            assert!(typed.parse::<ElementType>().is_err(), "{typed}");
        }
    }
}
