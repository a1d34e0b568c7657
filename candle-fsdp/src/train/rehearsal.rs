//! Finding out what a run needs, by making its first steps without computing anything.

use candle_core::{DType, Device, Shape, Tensor, Var};
use candle_fsdp_kernels::memory::ledger::{self, Purpose, Scope};
use candle_fsdp_kernels::{Code, Fp8Format};
use candle_nn::{Init, ParamsAdamW, VarBuilder};

use super::forecast::{Footprint, Forecast};
use super::step::{Accumulation, StepOptions};
use crate::comm::{Hardware, Traffic, World, as_first_rank};
use crate::error::{Result, refuse};
use crate::memory::{Float, Place, float_of, has_kernels};
use crate::mesh::Mesh;
use crate::optim::{OptimizerConfig, ShardedOptimizer};
use crate::random::ForwardState;
use crate::shard::{FullyShard, ModelSpec, ShardConfig, Sharded, WeightSource};

const MAX_RANKS: usize = 1 << 14;
/// With more parameters, weights and their state may not fit in a process's addresses.
const MAX_PARAMETERS: usize = 1 << 41;

/// Tells what each rank of a run will hold and send, without weights, data, GPUs or other ranks.
///
/// It builds the model and trains it for a few steps, with AdamW by default, as the first of all the ranks. The
/// engine, the layers and the collectives are the real ones, but no kernel runs, nothing is sent, and
/// memory is counted but never touched. So the program's global allocator must be a
/// [`ReusingAllocator`](crate::ReusingAllocator).
///
/// candle's own ops do run, on zeros. A model of stock `candle_nn` layers therefore takes as long as
/// real steps do, and one that branches on values takes the branch of zeros. Experts get even loads.
///
/// Only the calling thread is affected, and only until this returns. Meanwhile it computes nothing for any
/// model, so the closures must not use a real one or keep a result. A thread of rayon's is refused.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_fsdp::train::Rehearsal;
/// use candle_fsdp::{FullyShard, Mesh, ReusingAllocator, ShardConfig, Sharder, nn};
///
/// #[global_allocator]
/// static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();
///
/// struct Huge(nn::Linear);
///
/// impl FullyShard for Huge {
///     fn fully_shard(&self, _: &mut Sharder) -> candle_core::Result<()> {
///         Ok(())
///     }
/// }
///
/// fn main() -> candle_fsdp::Result<()> {
///     let x = Tensor::zeros((8, 1 << 17), DType::F32, &Device::Cpu)?;
///     let forecast = Rehearsal::new(512).run(
///         |world| Mesh::sharded(world),
///         ShardConfig::new(),
///         |vb| nn::linear_no_bias(1 << 17, 1 << 17, vb).map(Huge),
///         |model| model.run(|huge| huge.0.forward(&x))?.sum_all(),
///     )?;
///     assert_eq!(forecast.peak.gathered >> 30, 64);
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Rehearsal<C = ParamsAdamW> {
    optimizer: C,
    ranks: usize,
    ranks_per_host: usize,
    hardware: Hardware,
    stored: DType,
    micro_batches: usize,
    accumulation: Accumulation,
    ema: bool,
    asynchronous_checkpoints: bool,
}

impl Rehearsal {
    /// A rehearsal of up to 16,384 CPU ranks on one host, with one micro-batch a step.
    pub fn new(ranks: usize) -> Self {
        Self {
            optimizer: ParamsAdamW::default(),
            ranks,
            ranks_per_host: ranks,
            hardware: Hardware::Cpu,
            stored: DType::F32,
            micro_batches: 1,
            accumulation: Accumulation::default(),
            ema: false,
            asynchronous_checkpoints: false,
        }
    }
}

impl<C: OptimizerConfig> Rehearsal<C> {
    /// Trains with another optimizer than AdamW. The candle ops of its step really run, so its state is
    /// really allocated, for this one rank.
    pub fn optimizer<New: OptimizerConfig>(self, optimizer: New) -> Rehearsal<New> {
        Rehearsal {
            optimizer,
            ranks: self.ranks,
            ranks_per_host: self.ranks_per_host,
            hardware: self.hardware,
            stored: self.stored,
            micro_batches: self.micro_batches,
            accumulation: self.accumulation,
            ema: self.ema,
            asynchronous_checkpoints: self.asynchronous_checkpoints,
        }
    }

    /// Sets how many ranks share a host, which decides what traffic is between hosts.
    pub fn ranks_per_host(self, ranks: usize) -> Self {
        Self { ranks_per_host: ranks, ..self }
    }

    /// What the ranks would compute on. A GPU needs no `cuda` feature, and the model's device stays the CPU.
    pub fn hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// The dtype of the model's files, which frozen weights are kept in: f32 by default, bf16, f16 or `F8E4M3`.
    pub fn stored_dtype(self, dtype: DType) -> Self {
        Self { stored: dtype, ..self }
    }

    /// How many micro-batches each rank takes in a step.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: count, ..self }
    }

    /// As [`super::Booster::accumulation`].
    pub fn accumulation(self, accumulation: Accumulation) -> Self {
        Self { accumulation, ..self }
    }

    /// Whether the run keeps a moving average of the weights.
    pub fn ema(self, ema: bool) -> Self {
        Self { ema, ..self }
    }

    /// Whether the run writes checkpoints from a copy of its state.
    pub fn asynchronous_checkpoints(self, asynchronous_checkpoints: bool) -> Self {
        Self { asynchronous_checkpoints, ..self }
    }

    /// `mesh` arranges the ranks, `construct` is the model's constructor, and `loss` gives the loss of one
    /// micro-batch of the real size, whose values do not matter.
    pub fn run<M: FullyShard>(
        &self,
        mesh: impl FnOnce(&World) -> Result<Mesh>,
        config: ShardConfig,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
        loss: impl Fn(&Sharded<M>) -> candle_core::Result<Tensor>,
    ) -> Result<Forecast> {
        self.check()?;
        let train =
            |world: &World| self.train(&self.build(&mesh(world)?, &config, construct)?, loss);
        let rehearse = || ledger::keep(|| as_first_rank(self.ranks, self.hardware, train));
        // A run that follows must draw what it would have drawn anyway.
        let Some((forecast, ledger)) = ForwardState::current().during(rehearse) else {
            refuse!("a rehearsal needs a ReusingAllocator as the program's #[global_allocator]");
        };
        let has_gpu = self.hardware != Hardware::Cpu;
        let gaps = if has_gpu { 0 } else { ledger.fragmentation() };
        let [peak, highest] = ledger
            .peaks(|on_host| !(has_gpu && on_host))
            .map(|amounts| Footprint::new(amounts, gaps));
        let host = has_gpu.then(|| Footprint::new(ledger.peaks(|on_host| on_host)[0], 0));
        Ok(Forecast { peak, highest, host, ..forecast? })
    }

    fn check(&self) -> Result<()> {
        let Self { ranks, ranks_per_host, .. } = *self;
        if !(1..=MAX_RANKS).contains(&ranks) {
            refuse!("1 to {MAX_RANKS} ranks can be rehearsed, not {ranks}");
        }
        if !(1..=ranks).contains(&ranks_per_host) {
            refuse!("a job of {ranks} rank(s) cannot have {ranks_per_host} on each host");
        }
        if self.micro_batches == 0 {
            refuse!("a step needs a micro-batch");
        }
        // While it waits, a thread of rayon's takes up the pool's other jobs, whose kernels would not run.
        if rayon::current_thread_index().is_some() {
            refuse!("a rehearsal cannot run on a thread of rayon's; use one of std::thread");
        }
        if ledger::is_kept() {
            refuse!("a rehearsal cannot run inside another");
        }
        if !has_kernels(&Device::Cpu) {
            refuse!("with CANDLE_FSDP_KERNELS=candle, a rehearsal would compute everything");
        }
        Ok(())
    }

    fn build<M: FullyShard>(
        &self,
        mesh: &Mesh,
        config: &ShardConfig,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
    ) -> Result<Sharded<M>> {
        let weight_source = std::sync::Arc::new(Zeros(self.stored));
        let (model, spec) = ModelSpec::record(mesh, config, weight_source, construct)?;
        let sizes = spec.tensors().map(|(_, shape, _)| shape.elem_count());
        if sizes.fold(0, usize::saturating_add) > MAX_PARAMETERS {
            refuse!("a model of more than 2^41 parameters cannot be rehearsed");
        }
        Sharded::new(model, M::fully_shard, spec, "no weights")
    }

    /// Returns the forecast without its memory figures, which the caller reads from the ledger.
    fn train<M>(
        &self,
        model: &Sharded<M>,
        loss: impl Fn(&Sharded<M>) -> candle_core::Result<Tensor>,
    ) -> Result<Forecast> {
        // Like the trainer, this refuses an accumulation that cannot apply, even with one micro-batch.
        drop(self.accumulation.scope(model)?);
        let (mut optimizer, _copies) = self.state_of(model)?;
        let mut step = |micro_batches| self.step(model, &mut optimizer, &loss, micro_batches);

        // The first step teaches prefetch the order of the units, and gathers what then stays.
        step(1)?;
        let mut sent = step(self.micro_batches.min(2))?;
        if self.micro_batches > 2 {
            // Each further micro-batch sends what the second did, and needs no more memory.
            for (sent, one) in sent.iter_mut().zip(step(1)?) {
                let further = *sent - one;
                *sent = (2..self.micro_batches).fold(*sent, |sum, _| sum + further);
            }
        }
        let trained = model.params().iter().filter(|param| param.is_trainable());
        Ok(Forecast {
            parameters: model.stats().parameters,
            trained_parameters: trained.map(|param| param.layout.shape.elem_count()).sum(),
            units: model.units(),
            peak: Footprint::default(),
            highest: Footprint::default(),
            host: None,
            traffic: sent[0],
            traffic_between_hosts: sent[1],
        })
    }

    /// The optimizer, and placeholders as large as the moving average and a checkpoint's copy. Making the
    /// real ones would touch their memory.
    fn state_of<M>(&self, model: &Sharded<M>) -> Result<(C::Optimizer, Vec<Vec<f32>>)> {
        let (vars, _optimizer) = (model.vars(), Scope::of(Purpose::Optimizer));
        let is_offloaded =
            vars.iter().all(|var| Place::holding(var).is_ok_and(|place| place.gpu().is_none()));
        let optimizer = {
            let _place = Scope::on_host(is_offloaded);
            self.optimizer.build(vars.clone())?
        };
        let placeholders = |len: &dyn Fn(&Var) -> usize, on_host| {
            let _place = Scope::on_host(on_host);
            Vec::from_iter(vars.iter().map(|var| bytemuck::zeroed_vec(len(var))))
        };
        let average_len = |var: &Var| usize::from(self.ema) * var.elem_count();
        let mut copies = placeholders(&average_len, is_offloaded);
        if self.asynchronous_checkpoints {
            let state_len = |var: &Var| optimizer.state_bytes(var).div_ceil(size_of::<f32>());
            let saved_len = |var: &Var| var.elem_count() + state_len(var) + average_len(var);
            copies.extend(placeholders(&saved_len, true));
        }
        Ok((optimizer, copies))
    }

    /// Makes one step as the trainer does. Returns what it sent: in all, and between hosts.
    fn step<M>(
        &self,
        model: &Sharded<M>,
        optimizer: &mut C::Optimizer,
        loss: impl Fn(&Sharded<M>) -> candle_core::Result<Tensor>,
        micro_batches: usize,
    ) -> Result<[Traffic; 2]> {
        let options = StepOptions { accumulation: self.accumulation, ..StepOptions::default() };
        let ranks = model.mesh().all();
        let sent =
            || Result::Ok([ranks.total_traffic()?, ranks.traffic_past(self.ranks_per_host)?]);
        let before = sent()?;
        let sharing = model.mesh().sequence_group();
        options.accumulate(model, 0..micro_batches, |_| {
            // The trainer asks here whether all the ranks that share the micro-batch could read it.
            if sharing.size() > 1 {
                sharing.any(false)?;
            }
            Ok(loss(model)?)
        })?;
        model.check_settings_are_used()?;
        // The trainer sums its loss over the ranks here.
        ranks.all_reduce(&Tensor::new(0f64, &Device::Cpu)?)?;
        options.update(optimizer, None, &model.take_gradients()?, model.mesh())?;
        let after = sent()?;
        Ok([after[0] - before[0], after[1] - before[1]])
    }
}

/// Stands in for model files of this dtype that hold every tensor that is asked for.
struct Zeros(DType);

impl WeightSource for Zeros {
    fn shape_of(&self, _: &str) -> Option<Shape> {
        None
    }

    fn check(&self, _: &str, _: &Shape) -> candle_core::Result<Float> {
        if self.0 == DType::F8E4M3 { Ok(Float::F32) } else { float_of(self.0) }
    }

    fn code_of(&self, _: &str, _: &Shape) -> candle_core::Result<Option<Code>> {
        Ok((self.0 == DType::F8E4M3).then_some(Code::Fp8(Fp8Format::E4m3)))
    }

    fn buffer(&self, _: &str, shape: &Shape, _: Init) -> candle_core::Result<Tensor> {
        Tensor::zeros(shape, DType::F32, &Device::Cpu)
    }
}
