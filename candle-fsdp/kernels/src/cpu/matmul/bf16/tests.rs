//! Each test runs both kinds of tile on a software model of the instructions, and on the real instructions
//! where the CPU has them.

use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use super::*;
use crate::cpu::bf16::model::Path;
use crate::cpu::{Values, ValuesMut};
use crate::testing::{assert_close, noise};

/// With blocks this small, small products cross every kind of boundary.
const TINY: Blocks = Blocks { rows: 64, depth: 128, right: 128 * 64, near_depth: 64, columns: 128 };

impl Path {
    fn multiply(self, blocks: Blocks, case: &Case, bias: Option<&[f32]>, out: Target) {
        let (a, b) = case.matrices();
        parallel::map(cells(blocks, a, b, bias, out), |cell| self.run(cell));
    }

    fn product(self, blocks: Blocks, case: &Case) -> Vec<f32> {
        let mut out = vec![f32::NAN; case.sizes[0] * case.sizes[2]];
        self.multiply(blocks, case, None, Target::set(&mut out));
        out
    }
}

struct Case {
    sizes: [usize; 3],
    transposed: [bool; 2],
    a: Vec<bf16>,
    b: Vec<bf16>,
}

impl Case {
    fn forms(sizes: [usize; 3], draw: fn(usize, u64) -> Vec<f32>) -> [Self; 4] {
        let [m, k, n] = sizes;
        let draw = |len, seed| draw(len, seed).into_iter().map(bf16::from_f32).collect();
        [[false, true], [false, false], [true, false], [true, true]].map(|transposed| Self {
            sizes,
            transposed,
            a: draw(m * k, 1),
            b: draw(k * n, 2),
        })
    }

    fn matrices(&self) -> (Matrix<'_>, Matrix<'_>) {
        let [m, k, n] = self.sizes;
        (
            Matrix::stored(Values::Bf16(&self.a), m, k, self.transposed[0]),
            Matrix::stored(Values::Bf16(&self.b), k, n, self.transposed[1]),
        )
    }

    /// candle's product, in f64.
    fn expected(&self) -> Vec<f64> {
        let tensor = |values: &[bf16], rows, columns, transposed| {
            let values = Tensor::new(values, &Device::Cpu)?.to_dtype(DType::F64)?;
            match transposed {
                true => values.reshape((columns, rows))?.t()?.contiguous(),
                false => values.reshape((rows, columns)),
            }
        };
        let [m, k, n] = self.sizes;
        let a = tensor(&self.a, m, k, self.transposed[0]).unwrap();
        let b = tensor(&self.b, k, n, self.transposed[1]).unwrap();
        a.matmul(&b).unwrap().flatten_all().unwrap().to_vec1().unwrap()
    }

    fn name(&self, path: impl std::fmt::Debug) -> String {
        format!("{path:?} {:?} {:?}", self.sizes, self.transposed)
    }
}

/// Random multiples of 1/16. Sums of their products are exact in f32, in any order, and most are not in
/// bf16.
fn sixteenths(len: usize, seed: u64) -> Vec<f32> {
    noise(len, seed).into_iter().map(|value| (value * 16.).round() / 16.).collect()
}

#[test]
fn every_form_edge_and_output_is_exact_where_f32_is() {
    let sizes = [[1, 1, 1], [7, 15, 3], [32, 32, 32], [17, 128, 49], [9, 129, 65], [75, 261, 135]];
    for path in Path::all() {
        for case in sizes.into_iter().flat_map(|sizes| Case::forms(sizes, sixteenths)) {
            let ([m, _, n], product, name) = (case.sizes, case.expected(), case.name(path));
            let (bias, before) = (sixteenths(n, 3), sixteenths(m * n, 4));
            let plus = |terms: &[f32]| -> Vec<f32> {
                product.iter().zip(terms.iter().cycle()).map(|(a, b)| *a as f32 + b).collect()
            };
            assert_eq!(path.product(TINY, &case), plus(&[0.]), "{name}");

            let mut wide = before.clone();
            path.multiply(TINY, &case, None, Target::new(ValuesMut::F32(&mut wide), true));
            assert_eq!(wide, plus(&before), "{name}");

            let mut narrow: Vec<_> = before.iter().copied().map(bf16::from_f32).collect();
            path.multiply(TINY, &case, None, Target::new(ValuesMut::Bf16(&mut narrow), true));
            assert!(narrow.into_iter().eq(wide.into_iter().map(bf16::from_f32)), "{name}");

            let mut biased = vec![f16::NAN; m * n];
            path.multiply(
                TINY,
                &case,
                Some(&bias),
                Target::new(ValuesMut::F16(&mut biased), false),
            );
            assert!(biased.into_iter().eq(plus(&bias).into_iter().map(f16::from_f32)), "{name}");
        }
    }
}

#[test]
fn sums_are_in_f32_and_depend_on_neither_blocks_nor_threads() {
    let pool = |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    let (one, four) = (pool(1), pool(4));
    for path in Path::all() {
        for case in Case::forms([35, 1570, 161], noise) {
            let want = one.install(|| path.product(TINY, &case));
            assert_close(&want, &case.expected(), 1e-4, &case.name(path));
            for (unit, pool) in [(Bf16Unit::Dots, &one), (Bf16Unit::Tiles, &four)] {
                let got = pool.install(|| path.product(Blocks::of(unit), &case));
                assert!(got == want, "{}", case.name(path));
            }
        }
    }
}

#[test]
fn an_infinity_reaches_only_its_own_row_and_column() {
    let [m, k, n] = [33, 131, 35];
    for path in Path::all() {
        for mut case in Case::forms([m, k, n], noise) {
            // In every form this is the last of the depth, and so lies beside the padding.
            (case.a[m * k - 1], case.b[k * n - 1]) = (bf16::INFINITY, bf16::INFINITY);
            for (at, value) in path.product(TINY, &case).into_iter().enumerate() {
                let is_reached = at / n == m - 1 || at % n == n - 1;
                let is_right = if is_reached { value.is_infinite() } else { value.is_finite() };
                assert!(is_right, "{}: element {at} is {value}", case.name(path));
            }
        }
    }
}

/// Only the matrix units read a subnormal as zero, which shows which path multiplied.
#[test]
fn matmul_uses_the_unit_of_its_instruction_set() {
    let (a, b) = ([bf16::MIN_POSITIVE_SUBNORMAL, bf16::ONE], [bf16::MAX, bf16::ONE]);
    let widened = a[0].to_f32() * b[0].to_f32() + 3.;
    let (a, b) = (Matrix::new(Values::Bf16(&a), 1, 2), Matrix::new(Values::Bf16(&b), 2, 1));
    for isa in Isa::supported() {
        let mut out = [f32::NAN];
        super::super::matmul_with(isa, a, b, Some(&[2.]), Target::set(&mut out));
        assert_eq!(out, [if isa.bf16_unit().is_some() { 3. } else { widened }], "{isa:?}");
    }
}
