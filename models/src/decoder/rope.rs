//! The rotary tables. Checkpoints do not hold them.

use candle_core::{Device, Result, Tensor};
use candle_fsdp::nn::TokenSplit;

use super::rope_config::RopeConfig;
use super::samples::{Sample, Samples};

/// The cosines and the sines.
pub(super) type Tables = (Tensor, Tensor);

/// A [`RopeConfig`] on the model's device.
pub(super) struct Rope {
    frequencies: Tensor,
    long: Option<(usize, Tensor)>,
    attention_factor: f64,
}

impl Rope {
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        let long = config
            .long
            .as_ref()
            .map(|(limit, long)| Tensor::new(&long[..], device).map(|long| (*limit, long)));
        Ok(Self {
            frequencies: Tensor::new(&config.frequencies[..], device)?,
            long: long.transpose()?,
            attention_factor: config.attention_factor,
        })
    }

    /// Whether a sample of this length takes long rope's second frequencies.
    pub fn is_long(&self, length: usize) -> bool {
        self.long.as_ref().is_some_and(|(limit, _)| length > *limit)
    }

    /// The tables of this rank's tokens: `[tokens, pairs]`, or `[batch, tokens, pairs]` if the rows differ.
    ///
    /// Each sample's own length chooses its frequencies, so its loss does not depend on what it is batched with.
    pub fn tables(&self, samples: &Samples, split: &TokenSplit) -> Result<Tables> {
        let (mut all, mut shape) = (&samples.all[..], vec![samples.tokens, 1]);
        let is_long = |sample: &Sample| self.is_long(sample.length);
        if samples.rows > 1 && all.iter().all(|sample| is_long(sample) == is_long(&all[0])) {
            all = &all[..1];
        } else if samples.rows != 1 {
            shape.insert(0, samples.rows);
        }
        // The samples that take the other frequencies get angles of zero.
        let angles = |frequencies: &Tensor, of_long: bool| {
            let positions = all.iter().flat_map(|sample| {
                let counts = is_long(sample) == of_long;
                sample.positions.clone().map(move |at| if counts { at as f32 } else { 0. })
            });
            Tensor::from_vec(positions.collect(), &shape[..], frequencies.device())?
                .broadcast_mul(frequencies)
        };
        let mut all_angles = angles(&self.frequencies, false)?;
        if let Some((_, long)) = &self.long {
            all_angles = (all_angles + angles(long, true)?)?;
        }
        let own = |table: Tensor| {
            let table =
                if self.attention_factor == 1. { table } else { (table * self.attention_factor)? };
            split.own(&table, shape.len() - 2)
        };
        Ok((own(all_angles.cos()?)?, own(all_angles.sin()?)?))
    }
}
