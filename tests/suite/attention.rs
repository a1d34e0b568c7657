//! Attention's masks, bias, cap and dropout against the definition, written with candle's own ops.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_fsdp::nn::{self, Attention, Mask, TokenSplit};
use candle_fsdp::{
    AutoWrap, Mesh, RandomState, ShardConfig, ShardedVarBuilder, World, check_against_unsharded,
    eval_mode,
};
use candle_nn::{Init, VarBuilder};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::layers::check;
use crate::support::*;

type Outcome = candle_core::Result<Tensor>;

const SIZE: usize = 6;

/// A batch of two samples, with four query heads and two key heads.
struct Case {
    tokens: [usize; 2],
    causal: bool,
    window: Option<usize>,
    cap: Option<f64>,
    /// The document of each key, or `None` for padding.
    keys: Vec<Option<usize>>,
    mask: Mask,
}

impl Case {
    fn draw(seed: u64) -> Result<Self> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        // The longer rows cross the kernels' tiles.
        let keys = if seed.is_multiple_of(4) {
            rng.random_range(260..300)
        } else {
            rng.random_range(8..40)
        };
        let (mut queries, mut of_keys) = (rng.random_range(1..=keys), Vec::new());
        let mask = match seed % 3 {
            0 => Mask::default(),
            1 => {
                // The second sample is padded only at the start. Its last query sees two keys, so that no
                // gradient is zero throughout, which would leave only rounding to compare.
                let start = rng.random_range(0..keys) * rng.random_range(0..2);
                let first = start..rng.random_range(start..keys) + 1;
                for unpadded in [first, rng.random_range(0..keys - 2)..keys] {
                    of_keys.extend((0..keys).map(|key| unpadded.contains(&key).then_some(0)));
                }
                let ones = Vec::from_iter(of_keys.iter().map(|key| u32::from(key.is_some())));
                Mask::from_attention_mask(&Tensor::from_vec(ones, (2, keys), &Device::Cpu)?)?
            }
            _ => {
                let mut lengths = Vec::new();
                while of_keys.len() < 2 * keys {
                    lengths.push(rng.random_range(1..=keys - of_keys.len() % keys));
                    of_keys.extend(vec![Some(lengths.len()); lengths[lengths.len() - 1]]);
                }
                queries = keys;
                Mask::documents(&lengths)
            }
        };
        of_keys.resize(2 * keys, Some(0));
        let window = rng.random_bool(0.5).then(|| rng.random_range(2..=2 + keys / 3));
        let (causal, cap) = (rng.random(), rng.random_bool(0.4).then_some(1.5));
        Ok(Self { tokens: [queries, keys], causal, window, cap, keys: of_keys, mask })
    }

    fn layer(&self) -> Attention {
        Attention::new(SIZE).causal(self.causal).window(self.window).cap(self.cap)
    }

    fn sees(&self, sample: usize, query: usize, key: usize) -> bool {
        let [queries, keys] = self.tokens;
        let aligned = query + keys - queries;
        let [own, theirs] = [aligned, key].map(|token| self.keys[sample * keys + token]);
        theirs == Some(own.unwrap_or(0))
            && (!self.causal || key <= aligned)
            && self.window.is_none_or(|window| key.abs_diff(aligned) < window)
    }

    /// The weights, as `[batch, heads, queries, keys]`.
    fn weights(&self, q: &Tensor, k: &Tensor, bias: Option<&Tensor>) -> Outcome {
        let [queries, keys] = self.tokens;
        let scores = (by_head(q)?.matmul(&by_head(k)?.t()?)? / (SIZE as f64).sqrt())?;
        let scores = self.cap.iter().try_fold(scores, |x, cap| (x / *cap)?.tanh()? * *cap)?;
        let scores = bias.iter().try_fold(scores, |x, bias| x.broadcast_add(bias))?;
        let seen = (0..2 * queries * keys)
            .map(|at| f64::from(self.sees(at / keys / queries, at / keys % queries, at % keys)));
        let seen = Tensor::from_iter(seen, &Device::Cpu)?.reshape((2, 1, queries, keys))?;
        let exponentials = scores.exp()?.broadcast_mul(&seen)?;
        exponentials.broadcast_div(&(exponentials.sum_keepdim(3)? + 1e-30)?)
    }
}

/// `[batch, 4, tokens, size]`, with a key head repeated for its query heads.
fn by_head(x: &Tensor) -> Outcome {
    let heads = x.dim(2)? / SIZE;
    let head = |at: usize| x.narrow(2, at * heads / 4 * SIZE, SIZE);
    Tensor::stack(&(0..4).map(head).collect::<Result<Vec<_>, _>>()?, 1)?.contiguous()
}

fn mixed(weights: &Tensor, v: &Tensor) -> Outcome {
    weights.matmul(&by_head(v)?)?.transpose(1, 2)?.flatten_from(2)
}

#[test]
fn random_masks_windows_caps_and_biases_follow_the_definition() -> Result<()> {
    for seed in 0..36 {
        let case @ Case { tokens: [queries, keys], .. } = &Case::draw(seed)?;
        println!("seed {seed}");
        let (q, kv) = ([2, *queries, 4 * SIZE], [2, *keys, 2 * SIZE]);
        let biases = [[1, 4, *queries, *keys], [2, 4, *queries, *keys], [2, 1, 1, *keys]];
        match biases.get(seed as usize % 5) {
            None => check(
                [&q, &kv, &kv],
                |[q, k, v]| case.layer().forward_masked(q, k, v, &case.mask),
                |[q, k, v]| mixed(&case.weights(q, k, None)?, v),
            ),
            Some(bias) => check(
                [&q, &kv, &kv, bias],
                |[q, k, v, bias]| case.layer().forward_with_bias(q, k, v, &case.mask, bias),
                |[q, k, v, bias]| mixed(&case.weights(q, k, Some(bias))?, v),
            ),
        }?;
    }
    Ok(())
}

#[test]
fn a_constant_bias_of_minus_infinity_hides_keys() -> Result<()> {
    let (hidden, layer) = (f32::NEG_INFINITY, Attention::new(SIZE));
    let bias = Tensor::new(&[[0., 0., hidden], [hidden; 3]], &Device::Cpu)?;
    check(
        [&[2, 2, SIZE], &[2, 3, SIZE]],
        |[q, kv]| layer.forward_with_bias(q, kv, kv, &Mask::default(), &bias),
        |[q, kv]| {
            let seen = kv.narrow(1, 0, 2)?;
            layer.forward(&q.narrow(1, 0, 1)?, &seen, &seen)?.pad_with_zeros(1, 0, 1)
        },
    )
}

/// Values that are rows of the identity make the output show the weights, and so the mask.
#[test]
fn dropout_drops_a_share_of_the_weights_and_backward_draws_the_same_mask() -> Result<()> {
    let case = Case::draw(8)?;
    let ([tokens, _], state) = (case.tokens, RandomState::new(5));
    let shown = |state: RandomState| {
        state.install();
        let zeros = Tensor::zeros((2, tokens, 4 * tokens), DType::F32, &Device::Cpu)?;
        let identity = Tensor::eye(tokens, DType::F32, &Device::Cpu)?.repeat((2, 1, 4))?;
        let layer = Attention::new(tokens).dropout(0.25);
        let y = layer.forward_masked(&zeros, &zeros, &identity, &case.mask)?;
        y.reshape((2, tokens, 4, tokens))?.transpose(1, 2)?.gt(0.)?.to_dtype(DType::F64)
    };
    let (kept, other) = (shown(state)?, shown(RandomState::new(6))?);
    let all = {
        let _evaluating = eval_mode();
        shown(state)?
    };
    let share = |kept: &Tensor| values(kept).iter().sum::<f64>() / values(&all).iter().sum::<f64>();
    let head = |at| kept.narrow(1, at, 1)?.repeat((1, 4, 1, 1));
    assert!((share(&kept) - 0.75).abs() < 0.01, "{}", share(&kept));
    for both in [&kept * &other, head(0)? * head(1)?, &kept * kept.t()?] {
        assert!((share(&both?) - 0.75 * 0.75).abs() < 0.015, "two masks are not independent");
    }
    check(
        [&[2, tokens, 4 * SIZE], &[2, tokens, 2 * SIZE], &[2, tokens, 2 * SIZE]],
        |[q, k, v]| {
            state.install();
            case.layer().dropout(0.25).forward_masked(q, k, v, &case.mask)
        },
        |[q, k, v]| mixed(&((case.weights(q, k, None)? * &kept)? / 0.75)?, v),
    )
}

#[test]
fn masks_and_settings_that_do_not_fit_are_refused() -> Result<()> {
    let (x, layer) = (noise((2, 5, SIZE), 0), Attention::new(SIZE));
    for lengths in [&[5, 4][..], &[4, 6], &[5, 5, 1], &[usize::MAX, 11]] {
        let masked = layer.forward_masked(&x, &x, &x, &Mask::documents(lengths));
        assert_fails(masked, &["do not fill 2 row(s)"]);
    }
    for row in [[1u32, 0, 1], [0, 0, 0], [1, 2, 2]] {
        let mask = Tensor::new(&[[1, 1, 1], row], &Device::Cpu)?;
        assert_fails(Mask::from_attention_mask(&mask), &["row 1", "bias"]);
    }
    let bias = Var::from_tensor(&noise((3, 5, 5), 1))?;
    assert_fails(layer.forward_with_bias(&x, &x, &x, &Mask::default(), &bias), &["[1, 3, 5, 5]"]);
    assert_fails(layer.window(Some(0)).forward(&x, &x, &x), &["above zero"]);
    assert_fails(layer.cap(Some(0.)).forward(&x, &x, &x), &["above zero"]);
    assert_fails(layer.dropout(1.).forward(&x, &x, &x), &["less than 1"]);
    Ok(())
}

/// Self-attention on documents and then cross-attention on padded keys, each with a learned bias.
struct Biased {
    input: nn::Linear,
    biases: [Tensor; 2],
}

impl Biased {
    fn new(vb: VarBuilder) -> candle_core::Result<Self> {
        let bias =
            |keys, name| vb.get_with_hints((4, 7, keys), name, Init::Randn { mean: 0., stdev: 1. });
        let biases = [bias(7, "own")?, bias(3, "cross")?];
        Ok(Self { input: nn::linear(5, 4 * SIZE, vb.pp("input"))?, biases })
    }

    fn forward(&self, x: &Tensor) -> Outcome {
        let (split, [own, cross]) = (TokenSplit::new(7)?, &self.biases);
        let (text, x) =
            (self.input.forward(&x.narrow(1, 0, 3)?)?, split.own(x, 1)?.apply(&self.input)?);
        let layer = Attention::new(SIZE).cap(Some(2.));
        let documents = Mask::documents(&[3, 4, 1, 6]);
        let x =
            layer.causal(true).window(Some(3)).forward_with_bias(&x, &x, &x, &documents, own)?;
        let x = layer.cross(true).forward_with_bias(
            &x,
            &text,
            &text,
            &Mask::key_lengths(&[2, 3]),
            cross,
        )?;
        split.gather(&x, 1)
    }
}

#[test]
fn every_option_holds_under_sequence_parallelism() -> Result<()> {
    // On five ranks one has no head.
    for ranks in [2, 3, 5] {
        World::threads(ranks, |world| {
            let mesh = Mesh::sharded(world)?.with_sequence(ranks)?;
            let builder = ShardedVarBuilder::from_seed(0, &mesh, ShardConfig::new());
            let mut model = builder.build_auto(AutoWrap::default(), Biased::new)?;
            let x = noise((2, 7, 5), 1);
            check_against_unsharded(&mut model, Biased::new, |model| model.forward(&x), 1e-4)?;
            anyhow::Ok(())
        })?;
    }
    Ok(())
}
