//! Sending tokens to the ranks that hold their experts, and back.

use std::sync::{Arc, Weak};

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::memory::ledger;
use candle_nn::VarBuilder;

use super::call::Replay;
use super::engine::Engine;
use super::exchange::Exchange;
use super::{ModelSpec, Unit};
use crate::autograd::grad_enabled;
use crate::comm::{Routes, check_counts};
use crate::error::refuse;
use crate::memory::float_of;
use crate::random::RandomState;

/// The experts of one layer of a mixture-of-experts model.
pub trait Experts: Send + Sync + 'static {
    /// Maps `[rows, width]` to `[rows, any width]`, each row on its own. The first `counts[0]` rows are the
    /// first expert's, and so on. Under a [`crate::ParallelPlan`] the experts are this rank's alone, as
    /// its weights are, and the rows are those of all ranks. Any count may be zero.
    fn forward(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor>;
}

impl<M: Experts> Unit<M> {
    /// [`Unit::new`] for experts, whose weights a [`crate::ParallelPlan`] may split over ranks.
    pub fn of_experts<'a>(
        vb: VarBuilder<'a>,
        build: impl FnOnce(VarBuilder<'a>) -> Result<M>,
    ) -> Result<Self> {
        let unit = Self::new(vb, build)?;
        // Weak, since the module holds the engine. A rank with no data of its own runs it through this.
        let experts: Weak<M> = Arc::downgrade(&unit.module);
        if let Some(place) = unit.place {
            ModelSpec::with_current(|spec| spec.modules.all[place].experts = Some(experts));
        }
        Ok(unit)
    }

    /// [`Experts::forward`] for rows that are sorted by expert, with a count for every expert of the layer.
    /// Where the experts are split over ranks, each row goes to its expert's rank and its result comes back.
    /// None is dropped, and a rank that skips the model still computes for the others.
    pub fn dispatch(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor> {
        rows.dims2()?;
        check_counts(rows, counts)?;
        let counts: Arc<[usize]> = if ledger::is_kept() { evened(counts) } else { counts.into() };
        let Some(binding) = self
            .binding
            .get()
            .filter(|binding| binding.engine.units[binding.unit].experts.is_some())
        else {
            return self.call_replayable(rows.clone(), move |experts, rows| {
                experts.forward(&rows, &counts)
            });
        };
        let (engine, unit) = (&binding.engine, binding.unit);
        let (body, replay) = engine.expert_bodies(unit, Some(counts));
        let mut outputs = engine.call(unit, vec![rows.clone()], body, Some(replay))?;
        outputs.pop().ok_or(candle_core::Error::UnwrapNone)
    }
}

/// A rehearsal's router sees only zeros, and would send every token to the first experts.
fn evened(counts: &[usize]) -> Arc<[usize]> {
    let (rows, experts) = (counts.iter().sum::<usize>(), counts.len());
    (0..experts).map(|at| rows * (at + 1) / experts - rows * at / experts).collect()
}

/// What a rank with no rows must learn from the others: the number of experts, and the width and dtype of a row.
type Form = [usize; 3];
const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

impl Engine {
    /// The body of a unit of split experts, and its replay. Without `counts` it has no rows, and no input or output.
    pub fn expert_bodies(
        self: &Arc<Self>,
        unit: usize,
        counts: Option<Arc<[usize]>>,
    ) -> (Replay, Replay) {
        let (engine, random) = (self.clone(), RandomState::current());
        let body = move |mut inputs: Vec<Tensor>| {
            let output = engine.run_experts(unit, inputs.pop().zip(counts.as_deref()))?;
            Ok(counts.map(|_| output).into_iter().collect())
        };
        (Box::new(body.clone()), Box::new(move |inputs| random.during(|| body(inputs))))
    }

    fn run_experts(&self, unit: usize, own: Option<(Tensor, &[usize])>) -> Result<Tensor> {
        let Some(experts) = self.units[unit].experts.as_ref().and_then(Weak::upgrade) else {
            refuse!("its experts have been dropped");
        };
        let (name, group) =
            (format!("the tokens of {}", self.unit_name(unit)), self.mesh.expert_group());
        let [count, width, dtype] = self.agree_on_form(&name, own.as_ref())?;
        if !count.is_multiple_of(group.size()) || count == 0 {
            refuse!("{count} experts cannot be shared equally among {} ranks", group.size());
        }
        let (rows, counts) = match own {
            Some((rows, counts)) => (rows, counts.to_vec()),
            None => (Tensor::zeros((0, width), DTYPES[dtype], &group.device())?, vec![0; count]),
        };
        let by_sender = group.all_gather_integers(format!("the counts of {name}"), &counts)?;
        let local = count / group.size();
        let to_each =
            |counts: &Vec<usize>| counts.chunks(local).map(|counts| counts.iter().sum()).collect();
        let routes = Routes::new(group.rank(), by_sender.iter().map(to_each).collect());
        let arriving = by_sender.iter().map(|counts| &counts[group.rank() * local..][..local]);
        let (order, counts) = sorted_by_expert(arriving, local);

        let exchange = Exchange::new(group, name, routes, Some(order));
        let rows = self.in_order(&exchange, &rows)?;
        let results = experts.forward(&rows, &counts)?;
        if results.rank() != 2 || results.dim(0)? != rows.dim(0)? {
            refuse!("its experts turned rows of {:?} into {:?}", rows.shape(), results.shape());
        }
        self.in_order(&exchange.reversed(), &results)
    }

    /// As a unit's call is, an exchange is chained to what came before it, so every rank runs its backward, and in turn.
    fn in_order(&self, exchange: &Exchange, rows: &Tensor) -> Result<Tensor> {
        let earlier =
            self.scopes.lock().last().filter(|_| grad_enabled()).map(|scope| scope.last.clone());
        let (arrived, core) = exchange.run(rows, earlier)?;
        if let Some((scope, core)) = self.scopes.lock().last_mut().zip(core) {
            scope.last = core;
        }
        Ok(arrived)
    }

    /// Over the whole mesh, since a whole expert group may have no rows.
    fn agree_on_form(&self, name: &str, own: Option<&(Tensor, &[usize])>) -> Result<Form> {
        const NONE: Form = [usize::MAX; 3];
        let form = match own {
            Some((rows, counts)) => {
                float_of(rows.dtype())?;
                [
                    counts.len(),
                    rows.dim(1)?,
                    DTYPES.iter().take_while(|dtype| **dtype != rows.dtype()).count(),
                ]
            }
            None => NONE,
        };
        let forms =
            self.mesh.all().all_gather_integers(format!("the shape of {name}"), &form)?.concat();
        let mut known = forms.as_chunks().0.iter().enumerate().filter(|(_, form)| **form != NONE);
        let (first, form) = known.next().ok_or(candle_core::Error::UnwrapNone)?;
        if let Some((rank, other)) = known.find(|(_, other)| *other != form) {
            let show = |[count, width, dtype]: Form| {
                format!("{count} experts and rows of {width} {}", DTYPES[dtype].as_str())
            };
            refuse!("rank {first} has {}, but rank {rank} has {}", show(*form), show(*other));
        }
        Ok(*form)
    }
}

/// Rows arrive by sender and then by expert. Returns their order by expert and then by sender, and each expert's count.
fn sorted_by_expert<'a>(
    by_sender: impl Iterator<Item = &'a [usize]>,
    experts: usize,
) -> (Vec<usize>, Vec<usize>) {
    let (mut rows_of, mut next) = (vec![Vec::new(); experts], 0);
    for (expert, count) in by_sender.flat_map(|counts| counts.iter().enumerate()) {
        rows_of[expert].extend(next..next + count);
        next += count;
    }
    (rows_of.concat(), rows_of.iter().map(Vec::len).collect())
}
