use super::launch::{Grid, launch};
use super::{Result, Span, SpanMut};
use crate::{Rope, Rows};

pub fn rope(rope: Rope, x: Span, cos: Span, sin: Span, y: SpanMut) -> Result {
    let Rope {
        outer_heads,
        tokens,
        inner_heads,
        head_size,
        pairs,
        interleaved,
        table_stride,
        backwards,
    } = rope;
    let (rows, per_sample, half) =
        (Rows::of(x.len, inner_heads * head_size), outer_heads * tokens, head_size / 2);
    let needed = rows
        .count
        .checked_sub(1)
        .map_or(0, |last| last / per_sample * table_stride + tokens * pairs);
    assert!(head_size.is_multiple_of(2) && pairs <= half);
    assert!(y.span.len == x.len && cos.len.min(sin.len) >= needed);
    // SAFETY: the tables reach the last sample's last token, and `y` is as long as `x`.
    unsafe {
        launch(
            x.gpu,
            "rope",
            Grid::of(rows),
            &[half, pairs],
            &[
                &rows.width,
                &half,
                &pairs,
                &tokens,
                &per_sample,
                &table_stride,
                &interleaved,
                &if backwards { -1f32 } else { 1. },
                &x,
                &cos,
                &sin,
                &y,
            ],
        )
    }
}
