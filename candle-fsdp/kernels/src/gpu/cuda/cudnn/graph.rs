//! Building one of cuDNN's operation graphs.

use super::backend::attribute::*;
use super::backend::{Descriptor, Raw, Result, kind};

/// Virtual tensors are numbered from here, above every tensor that has memory.
const FIRST_VIRTUAL_ID: i64 = 100;
const RNG_DISTRIBUTION_BERNOULLI: i32 = 0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DataType {
    Float = 0,
    Half = 2,
    Int32 = 4,
    Bfloat16 = 9,
    Int64 = 10,
    Boolean = 11,
}

#[derive(Clone, Copy)]
pub(super) enum Pointwise {
    Add = 0,
    Mul = 1,
    Div = 6,
    Sub = 9,
    Exp = 13,
    Log = 15,
    Identity = 21,
    Tanh = 101,
    CmpGt = 302,
    CmpGe = 303,
    CmpLt = 304,
    LogicalAnd = 400,
    GenIndex = 501,
    BinarySelect = 601,
}

#[derive(Clone, Copy)]
pub(super) enum Reduction {
    Add = 0,
    Max = 3,
}

/// Where a tensor's values are. The first two have the id by which a call gives their address.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Device(i64),
    /// A scalar, which cuDNN reads on the host during the call.
    ByValue(i64),
    /// The tensor exists only inside the fused kernel.
    Virtual,
}

pub(super) type Dims = [usize; 4];

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    raw: Raw,
    pub dims: Dims,
}

#[derive(Default)]
pub(super) struct Graph {
    operations: Vec<Raw>,
    /// The descriptors that the operations refer to, which must stay alive.
    descriptors: Vec<Descriptor>,
}

pub(super) fn packed([_, heads, rows, columns]: Dims) -> Dims {
    [heads * rows * columns, rows * columns, columns, 1]
}

impl Graph {
    pub fn tensor(
        &mut self,
        home: Home,
        of: DataType,
        dims: Dims,
        strides: Dims,
    ) -> Result<Tensor> {
        let id = match home {
            Home::Device(id) | Home::ByValue(id) => id,
            Home::Virtual => FIRST_VIRTUAL_ID + self.descriptors.len() as i64,
        };
        let tensor = Descriptor::new(kind::TENSOR)?
            .set(TENSOR_UNIQUE_ID, &[id])?
            .set(TENSOR_DATA_TYPE, &[of as i32])?
            .set(TENSOR_DIMENSIONS, &dims.map(|dim| dim as i64))?
            .set(TENSOR_STRIDES, &strides.map(|stride| stride as i64))?
            .set(TENSOR_BYTE_ALIGNMENT, &[16])?
            .set(TENSOR_IS_VIRTUAL, &[matches!(home, Home::Virtual).into()])?
            .set(TENSOR_IS_BY_VALUE, &[matches!(home, Home::ByValue(_)).into()])?;
        Ok(Tensor { raw: self.keep(tensor)?, dims })
    }

    pub fn packed(&mut self, home: Home, of: DataType, dims: Dims) -> Result<Tensor> {
        self.tensor(home, of, dims, packed(dims))
    }

    /// Adds a pointwise operation. `axis` is only for `GenIndex`.
    pub fn pointwise(
        &mut self,
        (mode, axis): (Pointwise, Option<i64>),
        precision: DataType,
        operands: &[Tensor],
        out: Tensor,
    ) -> Result<Tensor> {
        let mut settings = Descriptor::new(kind::POINTWISE)?
            .set(POINTWISE_MODE, &[mode as i32])?
            .set(POINTWISE_MATH_PREC, &[precision as i32])?;
        if let Some(axis) = axis {
            settings = settings.set(POINTWISE_AXIS, &[axis])?;
        }
        let mut operation = Descriptor::new(kind::OPERATION_POINTWISE)?
            .set(POINTWISE_PW_DESCRIPTOR, &[self.keep(settings)?])?
            .set(POINTWISE_YDESC, &[out.raw])?;
        for (place, operand) in
            [POINTWISE_XDESC, POINTWISE_BDESC, POINTWISE_TDESC].iter().zip(operands)
        {
            operation = operation.set(*place, &[operand.raw])?;
        }
        self.add(operation, out)
    }

    /// A pointwise operation into a new virtual tensor, which has the shape of the first operand.
    pub fn map(&mut self, mode: Pointwise, of: DataType, operands: &[Tensor]) -> Result<Tensor> {
        let out = self.packed(Home::Virtual, of, operands[0].dims)?;
        self.pointwise((mode, None), of, operands, out)
    }

    /// Each element's index along `axis`.
    pub fn indices(&mut self, like: Tensor, axis: i64) -> Result<Tensor> {
        let out = self.packed(Home::Virtual, DataType::Int32, like.dims)?;
        self.pointwise((Pointwise::GenIndex, Some(axis)), DataType::Int32, &[like], out)
    }

    /// A virtual tensor of zeros and, with this `probability`, ones.
    pub fn bernoulli(
        &mut self,
        probability: f64,
        [seed, offset]: [Tensor; 2],
        dims: Dims,
    ) -> Result<Tensor> {
        let out = self.packed(Home::Virtual, DataType::Float, dims)?;
        let settings = Descriptor::new(kind::RNG)?
            .set(RNG_DISTRIBUTION, &[RNG_DISTRIBUTION_BERNOULLI])?
            .set(RNG_BERNOULLI_DIST_PROBABILITY, &[probability])?;
        let operation = Descriptor::new(kind::OPERATION_RNG)?
            .set(RNG_DESC, &[self.keep(settings)?])?
            .set(RNG_SEED, &[seed.raw])?
            .set(RNG_OFFSET_DESC, &[offset.raw])?
            .set(RNG_YDESC, &[out.raw])?;
        self.add(operation, out)
    }

    /// `lengths` has, for the rows, the columns and the summed axis, how much of it each sample uses.
    pub fn matmul(
        &mut self,
        [a, b]: [Tensor; 2],
        lengths: [Option<Tensor>; 3],
        out: Tensor,
    ) -> Result<Tensor> {
        let settings =
            Descriptor::new(kind::MATMUL)?.set(MATMUL_COMP_TYPE, &[DataType::Float as i32])?;
        let mut operation = Descriptor::new(kind::OPERATION_MATMUL)?
            .set(MATMUL_DESC, &[self.keep(settings)?])?
            .set(MATMUL_ADESC, &[a.raw])?
            .set(MATMUL_BDESC, &[b.raw])?
            .set(MATMUL_CDESC, &[out.raw])?;
        let overrides =
            [MATMUL_GEMM_M_OVERRIDE_DESC, MATMUL_GEMM_N_OVERRIDE_DESC, MATMUL_GEMM_K_OVERRIDE_DESC];
        for (place, lengths) in overrides.into_iter().zip(lengths) {
            if let Some(lengths) = lengths {
                operation = operation.set(place, &[lengths.raw])?;
            }
        }
        self.add(operation, out)
    }

    /// Reduces over the axes on which `out` is shorter than `x`.
    pub fn reduce(&mut self, mode: Reduction, x: Tensor, out: Tensor) -> Result<Tensor> {
        let settings = Descriptor::new(kind::REDUCTION)?
            .set(REDUCTION_OPERATOR, &[mode as i32])?
            .set(REDUCTION_COMP_TYPE, &[DataType::Float as i32])?;
        let operation = Descriptor::new(kind::OPERATION_REDUCTION)?
            .set(REDUCTION_DESC, &[self.keep(settings)?])?
            .set(REDUCTION_XDESC, &[x.raw])?
            .set(REDUCTION_YDESC, &[out.raw])?;
        self.add(operation, out)
    }

    /// `x`, which has `strides`, with its last two axes swapped.
    pub fn transpose(&mut self, x: Tensor, of: DataType, strides: Dims) -> Result<Tensor> {
        let out = self.tensor(Home::Virtual, of, swapped(x.dims), swapped(strides))?;
        let operation = Descriptor::new(kind::OPERATION_RESHAPE)?
            .set(RESHAPE_XDESC, &[x.raw])?
            .set(RESHAPE_YDESC, &[out.raw])?;
        self.add(operation, out)
    }

    /// The operation graph, which lives as long as `self`. Only a plan for no real device has no handle.
    pub fn finish(&mut self, handle: Option<Raw>) -> Result<Raw> {
        let graph =
            Descriptor::new(kind::OPERATIONGRAPH)?.set(OPERATIONGRAPH_OPS, &self.operations)?;
        self.keep(
            handle
                .iter()
                .try_fold(graph, |graph, handle| graph.set(OPERATIONGRAPH_HANDLE, &[*handle]))?,
        )
    }

    /// Finalizes a descriptor, and keeps it alive.
    pub fn keep(&mut self, descriptor: Descriptor) -> Result<Raw> {
        let descriptor = descriptor.finalize()?;
        let raw = descriptor.0;
        self.descriptors.push(descriptor);
        Ok(raw)
    }

    fn add(&mut self, operation: Descriptor, out: Tensor) -> Result<Tensor> {
        let operation = self.keep(operation)?;
        self.operations.push(operation);
        Ok(out)
    }
}

pub(super) fn swapped([batch, heads, rows, columns]: Dims) -> Dims {
    [batch, heads, columns, rows]
}
