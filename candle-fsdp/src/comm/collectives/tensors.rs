//! The collectives that users call on tensors.

use candle_core::{DType, Device, Tensor};

use super::group::Group;
use super::shards::Summand;
use crate::comm::backend::Route;
use crate::comm::profile::Collective;
use crate::error::{Error, Result};
use crate::memory::{Buffer, Place, float_of, read, to_bytes};

impl Group {
    /// Every member's tensor, joined along the first dimension. Scalars become a vector.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        self.gather_as(Collective::AllGather, "an all-gather", tensor)
    }

    fn gather_as(&self, kind: Collective, what: &str, tensor: &Tensor) -> Result<Tensor> {
        let mut dims = if tensor.rank() == 0 { vec![1] } else { tensor.dims().to_vec() };
        dims[0] *= self.size();
        let input = to_bytes(tensor)?;
        let bytes =
            self.move_counted(kind, describe(what, tensor), Route::default(), input.len(), input)?;
        Ok(Tensor::from_raw_buffer(&bytes, tensor.dtype(), &dims, tensor.device())?)
    }

    /// The sum of every member's tensor, the same to the last bit on each.
    pub fn all_reduce(&self, tensor: &Tensor) -> Result<Tensor> {
        let Ok(float) = float_of(tensor.dtype()) else {
            return Ok(self
                .gather_as(Collective::AllReduce, "an all-reduce", &tensor.unsqueeze(0)?)?
                .sum(0)?);
        };
        let (name, term) = (
            describe("an all-reduce", tensor),
            tensor.detach().to_device(&Device::Cpu)?.contiguous()?,
        );
        let sum = self.start(move |link, members| {
            let sums = link.counted(members, Collective::AllReduce, |link| {
                link.all_reduce(members, &name, float, &[read(&term)?.input().on_cpu()?])
            })?;
            Ok(sums.into_iter().next().ok_or(candle_core::Error::UnwrapNone)?)
        });
        Ok(sum.wait()?.into_tensor(tensor.shape()).to_device(tensor.device())?)
    }

    /// This member's equal part, along the first dimension, of the sum of every member's tensor.
    pub fn reduce_scatter(&self, tensor: &Tensor) -> Result<Tensor> {
        let mut dims = tensor.dims().to_vec();
        match dims.first_mut() {
            Some(rows) if rows.is_multiple_of(self.size()) => *rows /= self.size(),
            _ => {
                let (call, size) = (describe("a reduce-scatter", tensor), self.size());
                return Err(Error::Invalid(format!(
                    "{call} needs a first dimension that {size} ranks divide"
                )));
            }
        }
        let Ok(float) = float_of(tensor.dtype()) else {
            return Ok(self.all_reduce(tensor)?.narrow(0, self.rank() * dims[0], dims[0])?);
        };
        let (name, term) =
            (describe("a tensor", tensor), tensor.detach().to_device(&Device::Cpu)?.contiguous()?);
        let part = self.start(move |link, members| {
            let (unsharded, mut part) = (
                read(&term)?,
                Buffer::unfilled(&Place::Cpu, float, term.elem_count() / members.size())?,
            );
            let summand = Summand {
                unsharded: unsharded.input().on_cpu()?,
                shard: part.output(false).on_cpu()?,
            };
            link.counted(members, Collective::ReduceScatter, |link| {
                link.reduce_scatter(members, &name, float, 1., &mut [summand])
            })?;
            Ok(part)
        });
        Ok(part.wait()?.into_tensor(dims).to_device(tensor.device())?)
    }

    /// The tensor of member `root`. The others pass `None`, and need not know its shape.
    pub fn broadcast(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        self.send_from("a broadcast", tensor, root, false)
    }

    /// This member's equal part, along the first dimension, of the tensor of member `root`. The
    /// others pass `None`, and need not know its shape.
    pub fn scatter(&self, tensor: Option<&Tensor>, root: usize) -> Result<Tensor> {
        self.send_from("a scatter", tensor, root, true)
    }

    fn send_from(
        &self,
        what: &str,
        tensor: Option<&Tensor>,
        root: usize,
        per_receiver: bool,
    ) -> Result<Tensor> {
        let size = self.size();
        if root >= size {
            return Err(Error::Invalid(format!("{what} from member {root} of a group of {size}")));
        }
        let mut input = Vec::new();
        let (mut dims, dtype): (Vec<usize>, String) = self
            .share_from(root, what, false, || {
                let tensor =
                    tensor.ok_or(format!("{what} needs a tensor on its root, member {root}"))?;
                input = to_bytes(tensor).map_err(|error| error.to_string())?;
                Ok((tensor.dims().to_vec(), tensor.dtype().as_str().to_owned()))
            })?
            .map_err(Error::Invalid)?;
        let description = format!("{what} of {dims:?} {dtype}");
        match dims.first_mut() {
            _ if !per_receiver => {}
            Some(rows) if rows.is_multiple_of(size) => *rows /= size,
            _ => {
                return Err(Error::Invalid(format!(
                    "{description} needs a first dimension that {size} ranks divide"
                )));
            }
        }
        let dtype: DType = dtype.parse().map_err(candle_core::Error::wrap)?;
        let len = dims.iter().product::<usize>() * dtype.size_in_bytes();
        let bytes = self.move_from_root(
            description,
            Route { per_receiver, root: Some(root), untimed: false },
            len,
            input,
        )?;
        Ok(Tensor::from_raw_buffer(
            &bytes,
            dtype,
            &dims,
            tensor.map_or(&Device::Cpu, Tensor::device),
        )?)
    }
}

fn describe(what: &str, tensor: &Tensor) -> String {
    format!("{what} of {:?} {}", tensor.dims(), tensor.dtype().as_str())
}
