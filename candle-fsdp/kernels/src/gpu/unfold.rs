//! From images to the columns of a convolution, and back.

use super::launch::{Argument, Grid, Packed, Scalars, launch};
use super::{Result, Span, SpanMut};
use crate::Windows;

impl Argument for Windows {
    fn push(&self, packed: &mut Packed) {
        let Self { batch, channels, image, positions, kernel, stride, padding, dilation } = *self;
        let sizes = [[batch, channels], image, positions, kernel, stride, padding, dilation];
        sizes.as_flattened().iter().for_each(|size| size.push(packed));
    }
}

pub fn unfold(windows: Windows, images: Span, columns: SpanMut) -> Result {
    assert!(images.len == windows.image_len() && columns.span.len == windows.columns_len());
    let grid = Grid::Threads(columns.span.len);
    // SAFETY: both spans have the sizes of the windows, and the kernel skips pixels outside an image.
    unsafe {
        launch(images.gpu, "unfold", grid, &[], &[&windows, &Scalars(images), &Scalars(columns)])
    }
}

pub fn fold(windows: Windows, columns: Span, bias: Span, images: SpanMut) -> Result {
    assert!(images.span.len == windows.image_len() && columns.len == windows.columns_len());
    assert!([0, windows.channels].contains(&bias.len));
    let grid = Grid::Threads(images.span.len);
    let arguments: [&dyn Argument; _] =
        [&windows, &Scalars(columns), &Scalars(bias), &Scalars(images)];
    // SAFETY: the spans have the sizes of the windows, and the kernel skips positions that do not exist.
    unsafe { launch(columns.gpu, "fold", grid, &[], &arguments) }
}
