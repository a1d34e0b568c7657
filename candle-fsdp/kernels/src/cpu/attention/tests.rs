use super::*;
use crate::testing::{assert_close, noise};

/// The sizes of an attention with one head.
fn sizes(queries: usize, keys: usize, head_size: usize, causal: bool) -> Attention {
    Attention {
        batch: 1,
        queries,
        keys,
        heads: 1,
        key_heads: 1,
        head_size,
        scale: 1.5,
        causal,
        ..Attention::default()
    }
}

/// Draws random `q`, `k`, `v` and `dy`.
fn draw(a: &Attention) -> [Vec<f32>; 4] {
    [(a.queries, 1), (a.keys, 2), (a.keys, 3), (a.queries, 4)]
        .map(|(tokens, seed)| noise(tokens * a.head_size, seed))
}

/// The log sums, the output and the gradients, straight from the definition.
fn naive(a: &Attention, padding: usize, [q, k, v, dy]: &[Vec<f32>; 4]) -> [Vec<f64>; 5] {
    let size = a.head_size;
    let row = |values: &[f32], i: usize| -> Vec<f64> {
        values[i * size..][..size].iter().map(|x| f64::from(*x)).collect()
    };
    let dot = |x: Vec<f64>, y: Vec<f64>| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
    let [mut y, mut dq, mut dk, mut dv] = [q, q, k, v].map(|values| vec![0.; values.len()]);
    let mut log_sums = Vec::new();
    for i in 0..a.queries {
        let seen = if a.causal { i + 1 + a.keys - a.queries } else { a.keys };
        let seen = seen.min(a.keys - padding);
        let e: Vec<f64> =
            (0..seen).map(|j| (dot(row(q, i), row(k, j)) * f64::from(a.scale)).exp()).collect();
        let total: f64 = e.iter().sum();
        log_sums.push(total.ln());
        let dp: Vec<f64> = (0..seen).map(|j| dot(row(dy, i), row(v, j))).collect();
        let mean = dot(e.clone(), dp.clone()) / total;
        for j in 0..seen {
            let p = e[j] / total;
            let ds = p * (dp[j] - mean) * f64::from(a.scale);
            for d in 0..size {
                y[i * size + d] += p * f64::from(v[j * size + d]);
                dv[j * size + d] += p * f64::from(dy[i * size + d]);
                dq[i * size + d] += ds * f64::from(k[j * size + d]);
                dk[j * size + d] += ds * f64::from(q[i * size + d]);
            }
        }
    }
    [log_sums, y, dq, dk, dv]
}

/// The kernel's results, in the order of [`naive`]'s.
fn computed(
    method: impl Method,
    a: &Attention,
    padding: usize,
    [q, k, v, dy]: [Values; 4],
) -> [Vec<f32>; 5] {
    let inputs = Inputs { q, k, v, bias: Values::F32(&[]) };
    let [mut y, mut dq] = [q, q].map(|like| vec![f32::NAN; like.len()]);
    let [mut dk, mut dv] = [k, v].map(|like| vec![0.; like.len()]);
    let mut log_sums = vec![f32::NAN; a.batch * a.heads * a.queries];
    let segments = a.segments(&Mask::Unpadded(vec![0..a.keys - padding; a.batch]));
    forward(method, &segments, inputs, Target::set(&mut y), Target::set(&mut log_sums));
    let outputs = Outputs { y: Values::F32(&y), log_sums: &log_sums, dy, wants_d_bias: false };
    let gradients = [&mut dq[..], &mut dk, &mut dv, &mut []].map(Target::set);
    backward(method, &segments, inputs, outputs, gradients);
    [log_sums, y, dq, dk, dv]
}

#[test]
fn every_instruction_set_agrees_with_the_definition_across_tiles() {
    for (a, padding) in [
        (sizes(1, 1, 1, true), 0),
        (sizes(101, 300, 10, false), 0),
        (sizes(200, 290, 17, true), 0),
        (sizes(270, 290, 9, true), 215),
    ] {
        let inputs = draw(&a);
        let want = naive(&a, padding, &inputs);
        for isa in Isa::supported() {
            let got =
                computed(Widened(isa), &a, padding, inputs.each_ref().map(|x| Values::F32(x)));
            for (got, want) in got.iter().zip(&want) {
                assert_close(got, want, 2e-5, &format!("{isa:?} {a:?}"));
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod in_bf16 {
    use half::bf16;

    use super::*;
    use crate::cpu::attention::bf16::OnMatrixUnit;
    use crate::cpu::bf16::model::Path;

    fn in_bf16(path: Path, a: &Attention, padding: usize, inputs: &[Vec<f32>; 4]) -> [Vec<f32>; 5] {
        let narrow =
            inputs.each_ref().map(|x| Vec::from_iter(x.iter().copied().map(bf16::from_f32)));
        computed(OnMatrixUnit(path), a, padding, narrow.each_ref().map(|x| Values::Bf16(x)))
    }

    fn rounded(values: Vec<f32>) -> Vec<f32> {
        values.into_iter().map(|x| bf16::from_f32(x).to_f32()).collect()
    }

    fn check(a: &Attention, padding: usize, inputs: [Vec<f32>; 4]) {
        let inputs = inputs.map(rounded);
        check_against(a, padding, &inputs, naive(a, padding, &inputs));
    }

    fn check_against(a: &Attention, padding: usize, inputs: &[Vec<f32>; 4], want: [Vec<f64>; 5]) {
        for path in Path::all() {
            let (got, case) = (in_bf16(path, a, padding, inputs), format!("{path:?} {a:?}"));
            // Nothing is rounded to bf16 on the way to these, so one key too many or too few shows.
            assert_close(&got[0], &want[0], 4e-5, &case);
            for (got, want) in got.iter().zip(&want).skip(1) {
                let largest = want.iter().fold(1e-4, |largest, x| x.abs().max(largest));
                assert_close(got, want, largest * f64::from(bf16::EPSILON), &case);
            }
        }
    }

    #[test]
    fn it_agrees_with_the_definition_across_tiles_and_blocks() {
        for a in [
            sizes(1, 1, 1, true),
            sizes(32, 64, 32, false),
            sizes(37, 300, 71, false),
            sizes(290, 290, 10, true),
            Attention { scale: -0.7, ..sizes(161, 290, 33, true) },
        ] {
            check(&a, 0, draw(&a));
        }
        for (a, padding) in [(sizes(37, 300, 12, false), 263), (sizes(90, 100, 12, true), 45)] {
            check(&a, padding, draw(&a));
        }
    }

    #[test]
    fn samples_and_grouped_heads_agree_with_the_widened_way() {
        let a = Attention { batch: 2, heads: 4, key_heads: 2, ..sizes(35, 41, 40, true) };
        let inputs = [(35 * 4, 1), (41 * 2, 2), (41 * 2, 3), (35 * 4, 4)]
            .map(|(rows, seed)| rounded(noise(2 * rows * 40, seed)));
        let want =
            computed(Widened(Isa::current()), &a, 0, inputs.each_ref().map(|x| Values::F32(x)));
        check_against(&a, 0, &inputs, want.map(|x| x.into_iter().map(f64::from).collect()));
    }

    #[test]
    fn a_huge_score_gets_a_weight_of_exactly_one_both_ways() {
        let (a, [_, _, v, dy]) = (sizes(1, 2, 1, false), draw(&sizes(1, 2, 1, false)).map(rounded));
        for path in Path::all() {
            let inputs = [vec![3000.], vec![-1., 5100.], v.clone(), dy.clone()];
            let [_, y, _, _, dv] = in_bf16(path, &a, 0, &inputs);
            assert_eq!((y, dv), (vec![v[1]], vec![0., dy[0]]), "{path:?}");
        }
    }

    /// The padding's scores are zero, which here would outweigh every key.
    #[test]
    fn padding_gets_no_weight_beside_very_low_scores() {
        let a = sizes(5, 7, 8, false);
        let [mut q, mut k, v, dy] = draw(&a);
        q.iter_mut().step_by(8).for_each(|first| *first = -64.);
        k.iter_mut().step_by(8).for_each(|first| *first = 1.);
        check(&a, 0, [q, k, v, dy]);
    }

    #[test]
    fn a_later_key_changes_no_bit_of_an_earlier_query_and_a_nan_is_kept() {
        let a = sizes(70, 70, 8, true);
        for path in Path::all() {
            let mut inputs = draw(&a);
            let [_, before, ..] = in_bf16(path, &a, 0, &inputs);
            (inputs[1][40 * 8], inputs[2][40 * 8]) = (f32::NAN, 1e38);
            let [_, after, dq, ..] = in_bf16(path, &a, 0, &inputs);
            assert_eq!(before[..40 * 8], after[..40 * 8], "{path:?}");
            assert!(after[40 * 8..].iter().chain(&dq[40 * 8..]).all(|x| x.is_nan()), "{path:?}");
        }
    }
}
