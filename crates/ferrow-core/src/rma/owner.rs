//! Holding a caller's memory, whatever its type, while it is reached only through atomics.

use std::any::{Any, TypeId};
use std::marker::PhantomData;

use bytes::Bytes;
use self_cell::{MutBorrow, self_cell};
use zerocopy::IntoBytes;

use super::atomic_bytes::AtomicBytes;

/// An integer or a float. Any bytes are a valid one, so a peer may write it.
pub trait Number: sealed::Sealed {}

mod sealed {
    use zerocopy::{FromBytes, Immutable, IntoBytes};

    pub trait Sealed: FromBytes + IntoBytes + Immutable + 'static {}
}

macro_rules! numbers {
    ($($number:ty),*) => {
        $(impl sealed::Sealed for $number {} impl Number for $number {})*
    };
}
numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);

trait Owner: AsRef<[u8]> + Send {
    fn bytes_mut(&mut self) -> &mut [u8];
    fn into_any(self: Box<Self>) -> Box<dyn Any>;
}

struct Typed<O, N>(O, PhantomData<fn() -> N>);

impl<O: AsRef<[N]>, N: Number> AsRef<[u8]> for Typed<O, N> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref().as_bytes()
    }
}

impl<O: AsRef<[N]> + AsMut<[N]> + Send + 'static, N: Number> Owner for Typed<O, N> {
    fn bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_mut().as_mut_bytes()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        Box::new(self.0)
    }
}

self_cell!(
    /// The owner is borrowed exclusively, once, for as long as this lives. So nothing that it does
    /// in safe code can move, free or read the bytes meanwhile.
    struct Borrowed {
        owner: MutBorrow<Box<dyn Owner>>,
        #[covariant]
        dependent: AtomicBytes,
    }
);

/// Memory that anyone who shares this may write.
pub(super) struct Writable {
    borrowed: Borrowed,
    owner_type: TypeId,
}

/// An owner whose memory nothing else can reach any more.
struct Released(Box<dyn Owner>);

impl AsRef<[u8]> for Released {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl Writable {
    pub(super) fn new<N: Number, O>(owner: O) -> Self
    where
        O: AsRef<[N]> + AsMut<[N]> + Send + 'static,
    {
        let owner = MutBorrow::<Box<dyn Owner>>::new(Box::new(Typed(owner, PhantomData)));
        let borrowed = Borrowed::new(owner, |it| AtomicBytes::new(it.borrow_mut().bytes_mut()));
        Self { borrowed, owner_type: TypeId::of::<O>() }
    }

    pub(super) fn bytes(&self) -> &AtomicBytes<'_> {
        self.borrowed.borrow_dependent()
    }

    pub(super) fn is_owned_by<O: 'static>(&self) -> bool {
        self.owner_type == TypeId::of::<O>()
    }

    pub(super) fn into_any(self) -> Box<dyn Any> {
        self.borrowed.into_owner().into_inner().into_any()
    }

    pub(super) fn into_bytes(self) -> Bytes {
        Bytes::from_owner(Released(self.borrowed.into_owner().into_inner()))
    }
}
