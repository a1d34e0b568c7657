//! Routing tokens to experts, and combining the experts' outputs.

use std::iter::repeat_n;
use std::sync::Arc;

use candle_core::{D, DType, Device, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};

use super::TokenSplit;
use super::operand::{for_kernel, full_precision, in_full_precision};
use super::softmax::softmax_last_dim;
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::{Buffer, read};

/// Which experts each token goes to, and how much each counts. No token is dropped.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fsdp::nn::{Routing, ops};
/// let tokens = Tensor::new(&[[1f32], [10.]], &Device::Cpu)?;
/// let logits = Tensor::new(&[[0f32, 5., 5.], [5., 5., 0.]], &Device::Cpu)?;
/// let experts = Tensor::new(&[[[2f32]], [[4.]], [[6.]]], &Device::Cpu)?;
///
/// let routing = Routing::top_k(&logits, 2, true)?;
/// let rows = ops::grouped_linear(&routing.permute(&tokens)?, &experts, routing.counts())?;
/// assert_eq!(routing.combine(&rows)?.to_vec2::<f32>()?, [[5.], [30.]]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Routing {
    /// The dimensions of the logits, without the last.
    outer: Vec<usize>,
    /// The softmax of the logits, `[tokens, experts]`.
    probabilities: Tensor,
    /// The token of each row. Rows are sorted by expert, and then by token.
    tokens: Arc<[usize]>,
    /// How much each row counts in its token's sum, `[rows, 1]`.
    weights: Tensor,
    counts: Vec<usize>,
}

impl Routing {
    /// Sends each token to the `k` experts with the largest `logits`, which are `[..., experts]`. A tie
    /// goes to the first. An expert's weight is its softmax in f32, over all experts or, if `normalize`,
    /// over the chosen ones. The experts are chosen on the host, so this waits for a GPU.
    pub fn top_k(logits: &Tensor, k: usize, normalize: bool) -> Result<Self> {
        let sizes = logits.dims().split_last().filter(|(experts, _)| (1..=**experts).contains(&k));
        // Under a split, a rank may have no token of a short sample.
        let may_be_empty = TokenSplit::current().is_some();
        let Some((&experts, outer)) = sizes.filter(|_| logits.elem_count() > 0 || may_be_empty)
        else {
            refuse!("{k} experts a token cannot be chosen by logits of {:?}", logits.shape());
        };
        if logits.elem_count() == 0 {
            let none = |width| Tensor::zeros((0, width), DType::F32, logits.device());
            let (outer, tokens, counts) = (outer.into(), [].into(), vec![0; experts]);
            return Ok(Self {
                outer,
                probabilities: none(experts)?,
                tokens,
                weights: none(1)?,
                counts,
            });
        }
        let logits = logits.to_dtype(full_precision(logits.dtype()))?.reshape(((), experts))?;
        let probabilities = softmax_last_dim(&logits)?;
        let chosen = largest(&logits, k)?;

        let mut order: Vec<usize> = (0..chosen.len()).collect();
        order.sort_by_key(|choice| chosen[*choice]);
        let mut counts = vec![0; experts];
        chosen.iter().for_each(|expert| counts[*expert] += 1);

        let mut weights =
            probabilities.gather(&indices(&chosen, logits.device())?.reshape(((), k))?, 1)?;
        if normalize {
            weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
        }
        let tokens = order.iter().map(|choice| choice / k).collect();
        let weights = take_rows(&weights, order.into(), 1)?;
        Ok(Self { outer: outer.into(), probabilities, tokens, weights, counts })
    }

    /// How many rows each expert gets.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// From tokens `[..., width]` to `[tokens · k, width]`: a copy for each of its experts, sorted by expert.
    pub fn permute(&self, xs: &Tensor) -> Result<Tensor> {
        let Some((&width, _)) = xs.dims().split_last().filter(|(_, outer)| **outer == self.outer)
        else {
            refuse!("a routing of {:?} tokens cannot take {:?}", self.outer, xs.shape());
        };
        take_rows(xs, self.tokens.clone(), width)
    }

    /// Each token's weighted sum, `[..., width]`, of the experts' outputs for the rows of
    /// [`permute`](Self::permute).
    pub fn combine(&self, rows: &Tensor) -> Result<Tensor> {
        let (tokens, (count, width)) = (self.tokens.clone(), rows.dims2()?);
        if count != tokens.len() {
            refuse!("a routing of {} rows cannot combine {:?}", tokens.len(), rows.shape());
        }
        let (sums, shape) = (self.probabilities.dim(0)?, [&self.outer[..], &[width]].concat());
        // candle's CUDA kernels fail on an empty tensor.
        if count == 0 {
            return rows.reshape(shape);
        }
        let Some([rows, weights]) = for_kernel([rows, &self.weights])? else {
            return in_full_precision([rows, &self.weights], |[rows, weights]| {
                let zeros = Tensor::zeros((sums, width), rows.dtype(), rows.device())?;
                let tokens = indices(&tokens, rows.device())?;
                zeros.index_add(&tokens, &rows.broadcast_mul(&weights)?, 0)?.reshape(shape)
            });
        };
        let saved = (rows.detach(), weights.detach());
        let weighted = saved.0.to_dtype(DType::F32)?.broadcast_mul(&saved.1)?;
        // The rows are summed in f32, and rounded once.
        let sum = Buffer::like(&weighted, sums * width, |sum| {
            kernels::spread_rows(&all_some(&tokens), width, read(&weighted)?.input(), sum)
        })?;
        let y = Buffer::like(&rows, sum.len(), |y| kernels::copy(sum.input(), y))?;
        record([&rows, &weights], y, shape, move |dy, input_grads| {
            let (rows, weights) = saved;
            let d_weighted = Buffer::like(&weights, count * width, |out| {
                kernels::take_rows(&tokens, width, dy.input(), out)
            })?
            .into_tensor((count, width));
            input_grads.add(0, Buffer::take_from(&d_weighted.broadcast_mul(&weights)?)?)?;
            let d_weights = (d_weighted * rows.to_dtype(DType::F32)?)?.sum_keepdim(1)?;
            input_grads.add(1, Buffer::take_from(&d_weights)?)
        })
    }

    /// `[2, experts]`, for [`super::loss::load_balancing`]: the share of the tokens that went to each expert,
    /// and its mean probability. Under a [`TokenSplit`] the shares are the whole sample's and the probabilities
    /// are this rank's part, so the ranks' losses [sum](TokenSplit::sum) to the sample's.
    pub fn load(&self) -> Result<Tensor> {
        self.load_of(&vec![true; self.probabilities.dim(0)?])
    }

    /// The [`load`](Self::load) of the tokens that are `counted`, which should leave out padding.
    pub fn load_of(&self, counted: &[bool]) -> Result<Tensor> {
        let groups = Vec::from_iter(counted.iter().map(|counted| counted.then_some(0)));
        self.loads_of(&groups, 1)?.squeeze(0)
    }

    /// `[count, 2, experts]`: the [`load`](Self::load) of each of `count` groups of tokens, such as the samples of
    /// a packed row. `groups` has each token's group, unless it counts in none.
    pub fn loads_of(&self, groups: &[Option<usize>], count: usize) -> Result<Tensor> {
        let (Self { probabilities, .. }, experts) = (self, self.counts.len());
        if groups.len() != probabilities.dim(0)? || groups.iter().flatten().any(|at| *at >= count) {
            refuse!(
                "a routing of {:?} tokens cannot count among {}, in {count} group(s)",
                self.outer,
                groups.len()
            );
        }
        // For each group, its rows of each expert and then its tokens.
        let mut counts = vec![0; count * (experts + 1)];
        let expert_of_row =
            self.counts.iter().enumerate().flat_map(|(at, rows)| repeat_n(at, *rows));
        let rows = self.tokens.iter().map(|token| groups[*token]).zip(expert_of_row);
        for (group, column) in rows.chain(groups.iter().map(|group| (*group, experts))) {
            group.into_iter().for_each(|group| counts[group * (experts + 1) + column] += 1);
        }
        if let Some(split) = TokenSplit::current() {
            counts = split.total(counts)?;
        }
        let (mut shares, mut inverses) = (Vec::new(), Vec::new());
        for counts in counts.chunks(experts + 1) {
            let tokens = counts[experts].max(1) as f64;
            shares.extend(counts[..experts].iter().map(|rows| *rows as f64 / tokens));
            inverses.push(1. / tokens);
        }
        let column = |values: Vec<f64>, width| {
            let on_host = Tensor::from_vec(values, (count, width), &Device::Cpu)?;
            on_host.to_dtype(probabilities.dtype())?.to_device(probabilities.device())
        };
        let means =
            sums_by_group(probabilities, groups, count)?.broadcast_mul(&column(inverses, 1)?)?;
        Tensor::stack(&[column(shares, experts)?, means], 1)
    }
}

/// The loss that spreads tokens evenly over experts, from the [`Routing::load`] of each layer, as in
/// transformers: the loads are averaged over the layers first. With even loads the loss is `k`.
/// From [`Routing::loads_of`] it gives a loss for each group.
pub fn load_balancing(loads: &[Tensor]) -> Result<Tensor> {
    let mean = Tensor::stack(loads, 0)?.mean(0)?;
    let (shares, probabilities) = (mean.get_on_dim(D::Minus2, 0)?, mean.get_on_dim(D::Minus2, 1)?);
    (shares * probabilities)?.sum(D::Minus1)? * mean.dim(D::Minus1)? as f64
}

/// `[count, width]`: the sum of each group's rows of `xs`.
fn sums_by_group(xs: &Tensor, groups: &[Option<usize>], count: usize) -> Result<Tensor> {
    let kept = Vec::from_iter((0..groups.len()).filter(|row| groups[*row].is_some()));
    let (width, groups) = (xs.dim(1)?, Vec::from_iter(groups.iter().flatten().copied()));
    let zeros = || Tensor::zeros((count, width), xs.dtype(), xs.device());
    let xs = match kept.len() {
        0 => return zeros(),
        all if all == xs.dim(0)? => xs.clone(),
        _ => take_rows(xs, kept.into(), width)?,
    };
    // A GPU adds up a group's rows one after another, so for one group candle's reduction is quicker.
    if count == 1 {
        return xs.sum_keepdim(0);
    }
    let Some([x]) = for_kernel([&xs])? else {
        return zeros()?.index_add(&indices(&groups, xs.device())?, &xs, 0);
    };
    let sums = Buffer::like(&x, count * width, |sums| {
        kernels::spread_rows(&all_some(&groups), width, read(&x)?.input(), sums)
    })?;
    record([&x], sums, (count, width), move |d_sums, input_grads| {
        kernels::take_rows(&groups, width, d_sums.input(), input_grads.term(0)?.output())
    })
}

/// The `rows` of `xs`, which is taken as rows of `width`. The backward of candle's `index_select` has a GPU
/// thread for each column, so for narrow rows it would be serial.
fn take_rows(xs: &Tensor, rows: Arc<[usize]>, width: usize) -> Result<Tensor> {
    let Some([x]) = for_kernel([xs])? else {
        return xs.reshape(((), width))?.index_select(&indices(&rows, xs.device())?, 0);
    };
    let taken = Buffer::like(&x, rows.len() * width, |taken| {
        kernels::take_rows(&rows, width, read(&x)?.input(), taken)
    })?;
    record([&x], taken, (rows.len(), width), move |d_taken, input_grads| {
        kernels::spread_rows(
            &all_some(&rows),
            width,
            d_taken.input(),
            input_grads.term(0)?.output(),
        )
    })
}

/// The columns of the `k` largest values of each row, row after row.
fn largest(values: &Tensor, k: usize) -> Result<Vec<usize>> {
    let of_row = |row: Vec<f64>| {
        let mut columns: Vec<usize> = (0..row.len()).collect();
        columns.select_nth_unstable_by(k - 1, |a, b| row[*b].total_cmp(&row[*a]).then(a.cmp(b)));
        columns.into_iter().take(k)
    };
    let rows = values.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_vec2()?;
    Ok(rows.into_iter().flat_map(of_row).collect())
}

fn indices(values: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::from_iter(values.iter().map(|value| *value as i64), device)
}

fn all_some(rows: &[usize]) -> Vec<Option<usize>> {
    rows.iter().copied().map(Some).collect()
}
