//! Choosing the form in which each frozen weight is held.

use candle_core::Result;
use candle_fsdp_kernels::{Code, Fp8Format};

use super::spec::ModelSpec;
use crate::error::refuse;
use crate::memory::{Float, float_of};
use crate::shard::config::BaseDtype;
use crate::shard::param::is_stack;

impl ModelSpec {
    /// The matrices of the blocks are nearly all of a model. The other weights are few, and matter more.
    pub fn choose_base(&mut self) -> Result<()> {
        let (wanted, compute) = (self.config.base_dtype, float_of(self.config.precision.compute)?);
        let (blocks, mut is_matrix) = (self.blocks(), vec![false; self.params.len()]);
        for (at, module) in self.modules.all.iter().enumerate() {
            let stacks =
                module.weights.iter().copied().filter(|at| is_stack(&self.params[*at].name));
            for weight in stacks.chain(module.linear.as_ref().map(|linear| linear.weight)) {
                is_matrix[weight] |= self.modules.lineage(at).any(|at| blocks[at]);
            }
        }
        let mut has_any = false;
        for (param, is_matrix) in self.params.iter_mut().zip(is_matrix) {
            if param.trainable || self.config.is_average() {
                continue;
            }
            // A block of codes must lie within one expert, or it would depend on how the experts are split.
            let fills_blocks = !is_stack(&param.name)
                || param.shape.dims()[1..].iter().product::<usize>().is_multiple_of(Code::BLOCK);
            let is_matrix = is_matrix && param.compute_dtype == compute && !param.is_embedding;
            has_any |= is_matrix;
            let in_file = self.weight_source.code_of(&param.name, &param.shape)?;
            param.code = match wanted {
                _ if !(is_matrix && fills_blocks) => None,
                None | Some(BaseDtype::Computed) => in_file,
                Some(BaseDtype::Bf16) => None,
                Some(BaseDtype::Fp8) => in_file.or(Some(Code::Fp8(Fp8Format::E4m3))),
                Some(BaseDtype::Int8) => Some(Code::Int8),
            };
            let is_rounded = is_matrix && wanted == Some(BaseDtype::Bf16);
            let is_rounded_anyway = wanted.is_some() && param.compute_dtype == Float::Bf16;
            if param.code.is_some() {
                param.master = Float::F32;
            } else if param.master == Float::F32 && (is_rounded || is_rounded_anyway) {
                param.master = Float::Bf16;
            }
        }
        if !has_any && wanted.is_some_and(|dtype| dtype != BaseDtype::Computed) {
            refuse!(
                "a base dtype is for the frozen linear weights in a model's blocks, and there are none"
            );
        }
        Ok(())
    }
}
