//! What can go into and come out of a unit.

use candle_core::{Result, Tensor};

use crate::memory::placeholder;

/// Any number of tensors: a tensor, `()`, or tuples, arrays, `Vec`s and `Option`s of these.
///
/// Implement it to pass a struct of your own through a [`crate::Unit`].
pub trait Tensors {
    /// Calls `visitor` on each tensor, always in the same order. It may replace them.
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Tensor));
}

pub(crate) fn flatten(tensors: &mut impl Tensors) -> Vec<Tensor> {
    let mut flat = Vec::new();
    tensors.visit(&mut |tensor| flat.push(tensor.clone()));
    flat
}

pub(crate) fn refill<T: Tensors>(mut tensors: T, flat: Vec<Tensor>) -> T {
    let mut flat = flat.into_iter();
    tensors.visit(&mut |tensor| {
        if let Some(replacement) = flat.next() {
            *tensor = replacement;
        }
    });
    tensors
}

/// The same form for [`refill`], which keeps none of the tensors alive.
pub(crate) fn emptied<T: Tensors>(mut tensors: T) -> Result<T> {
    let nothing = placeholder()?;
    tensors.visit(&mut |tensor| *tensor = nothing.clone());
    Ok(tensors)
}

impl Tensors for Tensor {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
        visitor(self);
    }
}

impl Tensors for () {
    fn visit(&mut self, _: &mut dyn FnMut(&mut Tensor)) {}
}

macro_rules! collection {
    ($($type:ty $(, $len:ident)?;)*) => {$(
        impl<T: Tensors $(, const $len: usize)?> Tensors for $type {
            fn visit(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
                self.iter_mut().for_each(|item| item.visit(visitor));
            }
        }
    )*};
}

collection!(Option<T>; Vec<T>; [T; N], N;);

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Tensors, $($rest: Tensors),*> Tensors for ($first, $($rest),*) {
            #[allow(non_snake_case)]
            fn visit(&mut self, visitor: &mut dyn FnMut(&mut Tensor)) {
                let ($first, $($rest),*) = self;
                $first.visit(visitor);
                $($rest.visit(visitor);)*
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);
