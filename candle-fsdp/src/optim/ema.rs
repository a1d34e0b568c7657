//! Exponential moving averages of weights.

use candle_core::{DType, Tensor, Var};

use crate::error::{Error, Result};
use crate::memory::{Buffer, swap_storage};
use crate::shard::{Handle, Network, Param, Sharded};

/// A moving average of a model's [`vars`](Sharded::vars). It is sharded as they are, so an update needs no
/// communication and the average takes four bytes a trainable parameter, over all ranks.
///
/// For an average that is a network of its own, see [`Sharded::follow`].
pub struct Ema {
    model: Handle,
    decay: f64,
    /// Each trainable shard, and its average.
    pub(crate) averages: Vec<(Var, Var)>,
}

impl Ema {
    /// Starts from the weights as they are. `decay`, from 0 to 1, is the share of the average that an update keeps.
    pub fn new<M>(model: &Sharded<M>, decay: f64) -> Result<Self> {
        check_decay(decay)?;
        let averages =
            model.vars().into_iter().map(|shard| Ok((Var::from_tensor(&shard.detach())?, shard)));
        let averages =
            averages.map(|pair: Result<_>| pair.map(|(average, shard)| (shard, average)));
        Ok(Self { model: model.handle(), decay, averages: averages.collect::<Result<_>>()? })
    }

    /// Moves the average towards the weights. Call it after each optimizer step.
    pub fn update(&mut self) -> Result<()> {
        self.averages
            .iter()
            .try_for_each(|(shard, average)| Ok(average.set(&blend(average, shard, self.decay)?)?))
    }

    /// Runs `body` with the average in the place of the model's weights, to evaluate or export it. The
    /// weights are put back afterwards, also after an error. Every rank must call it.
    pub fn with_average<T, E: From<Error>>(
        &mut self,
        body: impl FnOnce() -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        self.swap()?;
        let outcome = body();
        self.swap()?;
        outcome
    }

    fn swap(&self) -> Result<()> {
        self.model.forget_gathered()?;
        // An unneeded prefetch may still be reading a shard. In a failed job none is, so the error is ignored.
        let _ = self.model.mesh().all().flush();
        for (shard, average) in &self.averages {
            swap_storage(
                average,
                swap_storage(shard, Buffer::take_from(average)?.into_storage())?,
            )?;
        }
        Ok(())
    }
}

impl std::fmt::Debug for Ema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ema").field("of", &self.model.name()).field("decay", &self.decay).finish()
    }
}

impl<M> Sharded<M> {
    /// Moves this network towards `source`: each weight that trains in `source` becomes
    /// `decay · own + (1 - decay) · source`. So do ignored weights and running statistics. A decay of 0
    /// copies. Every rank must call it.
    ///
    /// Weights that are sharded alike in both need no communication. The others are gathered one at a time.
    pub fn follow(&self, source: &dyn Network, decay: f64) -> Result<()> {
        check_decay(decay)?;
        let (own, source) = (self.handle(), source.handle());
        let lacks = |name: &str, like: &candle_core::Shape| {
            Error::Invalid(format!(
                "`{}` cannot follow `{}`: it needs an f32 master `{name}` of shape {like:?}; frozen weights have one only in a network named `ema`, or like `ema_2`",
                own.name(),
                source.name()
            ))
        };
        let by_name: std::collections::HashMap<&str, &Param> =
            own.params().iter().map(|param| (&*param.name, param)).collect();
        let pairs = source.params().iter().filter(|from| from.is_state()).map(|from| {
            let fits = |to: &&&Param| {
                to.layout.shape == from.layout.shape
                    && to.shard.dtype() == DType::F32
                    && to.code.is_none()
            };
            Ok((
                *by_name
                    .get(&*from.name)
                    .filter(fits)
                    .ok_or_else(|| lacks(&from.name, &from.layout.shape))?,
                from,
            ))
        });
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        if pairs.is_empty() {
            return Err(Error::Invalid(format!(
                "`{}` has no weight that changes, so there is nothing to follow",
                source.name()
            )));
        }
        own.forget_gathered()?;
        for (to, from) in pairs {
            let shard = match to.layout.is_like(&from.layout) {
                true => from.values()?,
                false => to.layout.own_region().cut(&from.gather()?)?.reshape(to.shard.shape())?,
            };
            to.shard.set(&blend(&to.shard, &shard, decay)?)?;
            to.mark_changed();
        }
        for (name, from) in source.buffers().iter().filter(|(_, buffer)| buffer.is_variable()) {
            let to = own
                .buffers()
                .get(name)
                .filter(|to| to.shape() == from.shape())
                .ok_or_else(|| lacks(name, from.shape()))?;
            to.flatten_all()?.slice_set(&blend(to, from, decay)?.flatten_all()?, 0, 0)?;
        }
        Ok(())
    }
}

fn blend(average: &Tensor, new: &Tensor, decay: f64) -> candle_core::Result<Tensor> {
    let (average, new) =
        (average.detach(), new.detach().to_device(average.device())?.to_dtype(average.dtype())?);
    // In this form a weight that does not change stays the same to the bit.
    &new + ((average - &new)? * decay)?
}

fn check_decay(decay: f64) -> Result<()> {
    match (0. ..=1.).contains(&decay) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "the decay of a moving average must be from 0 to 1, not {decay}"
        ))),
    }
}
