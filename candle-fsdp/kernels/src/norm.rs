//! RMS and layer norm of each row, then a scale and a shift.

use crate::isa::vectorized;
use crate::{Rows, Target, Values, math};

/// `y = normalize(x) * scale + shift`, where each group of rows has its own row of both.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub rows: Rows,
    pub remove_mean: bool,
    pub eps: f32,
}

impl Norm {
    pub fn forward(self, x: Values, scale: &[f32], shift: Option<&[f32]>, y: Target) {
        let width = self.rows.width;
        self.rows.map(y, |rows, mut y| {
            let group = self.rows.group_of(rows.start) * width;
            let mut row = vec![0.; width];
            vectorized(
                #[inline(always)]
                || {
                    for (at, index) in rows.enumerate() {
                        self.normalize(x, index, &mut row);
                        for (value, scale) in row.iter_mut().zip(&scale[group..]) {
                            *value *= scale;
                        }
                        if let Some(shift) = shift {
                            math::add_to(&mut row, &shift[group..]);
                        }
                        y.write(at * width, &row);
                    }
                },
            )
        });
    }

    /// Returns the gradients of the scale and of the shift.
    pub fn backward(self, x: Values, scale: &[f32], dy: Values, dx: Target) -> [Vec<f32>; 2] {
        let width = self.rows.width;
        let partials = self.rows.map(dx, |rows, mut dx| {
            let scale = &scale[self.rows.group_of(rows.start) * width..];
            let [mut normal, mut gradient, mut d_scale, mut d_shift] =
                [(); 4].map(|()| vec![0.; width]);
            vectorized(
                #[inline(always)]
                || {
                    for (at, index) in rows.enumerate() {
                        let inverse_deviation = self.normalize(x, index, &mut normal);
                        dy.widen(index * width, &mut gradient);
                        math::add_to(&mut d_shift, &gradient);
                        math::add_products_to(&mut d_scale, &gradient, &normal);
                        for (gradient, scale) in gradient.iter_mut().zip(scale) {
                            *gradient *= scale;
                        }
                        let along = math::dot(&gradient, &normal) / width as f32;
                        let mean = self.mean(&gradient);
                        for (gradient, normal) in gradient.iter_mut().zip(&normal) {
                            *gradient = (*gradient - mean - normal * along) * inverse_deviation;
                        }
                        dx.write(at * width, &gradient);
                    }
                },
            );
            [d_scale, d_shift]
        });
        [0, 1].map(|which| self.rows.total(partials.iter().map(|partial| &partial[which])))
    }

    #[inline(always)]
    fn mean(self, row: &[f32]) -> f32 {
        if self.remove_mean { math::sum(row) / row.len() as f32 } else { 0. }
    }

    /// Fills `row` with row `index` of `x`, normalized, and returns the factor that did it.
    #[inline(always)]
    fn normalize(self, x: Values, index: usize, row: &mut [f32]) -> f32 {
        x.widen(index * row.len(), row);
        let mean = self.mean(row);
        let squares = math::sum_of(row, row, |value, _| (value - mean) * (value - mean));
        let inverse_deviation = 1. / (squares / row.len() as f32 + self.eps).sqrt();
        for value in row {
            *value = (*value - mean) * inverse_deviation;
        }
        inverse_deviation
    }
}
