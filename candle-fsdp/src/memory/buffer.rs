//! Floats that nothing else refers to, so they can be written in place and become a tensor.

use candle_core::{Result, Shape, Storage, Tensor};
use candle_fsdp_kernels::cpu::Values;
use candle_fsdp_kernels::{self as kernels, Input, Output};

use super::place::StorageMut;
use super::{Float, Place, float_of, leaf, read, swap_storage};

pub(crate) struct Buffer {
    /// Floats of `place`, at least `len` of them.
    storage: Storage,
    place: Place,
    float: Float,
    len: usize,
}

impl Buffer {
    pub fn unfilled(place: &Place, float: Float, len: usize) -> Result<Self> {
        Ok(Self { storage: place.allocate(float, len)?, place: place.clone(), float, len })
    }

    /// A buffer that `write` fills.
    pub fn filled(
        place: &Place,
        float: Float,
        len: usize,
        write: impl FnOnce(Output) -> Result<()>,
    ) -> Result<Self> {
        let mut buffer = Self::unfilled(place, float, len)?;
        write(buffer.output(false))?;
        Ok(buffer)
    }

    /// As [`Self::filled`], on the device and in the dtype of `model`.
    pub fn like(
        model: &Tensor,
        len: usize,
        write: impl FnOnce(Output) -> Result<()>,
    ) -> Result<Self> {
        Self::filled(&Place::holding(model)?, float_of(model.dtype())?, len, write)
    }

    pub fn zeros(place: &Place, len: usize) -> Result<Self> {
        Self::filled(place, Float::F32, len, kernels::clear)
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let tensor = tensor.detach().contiguous()?;
        Self::like(&tensor, tensor.elem_count(), |out| kernels::copy(read(&tensor)?.input(), out))
    }

    /// Takes over the memory of a tensor that shares it with no other, and leaves it hollow. A gradient
    /// that candle has finished with is one, since candle makes each by an addition.
    pub fn take_from(tensor: &Tensor) -> Result<Self> {
        // candle takes the strides of some empty tensors for a broadcast, and will not swap their storage.
        let Some((0, len @ 1..)) = tensor.layout().contiguous_offsets() else {
            return Self::copy_of(tensor);
        };
        let (place, float) = (Place::holding(tensor)?, float_of(tensor.dtype())?);
        read(tensor)?;
        Ok(Self { storage: swap_storage(tensor, place.hollow()?)?, place, float, len })
    }

    /// Copies `values` to `place`, which must be a GPU.
    pub fn upload(place: &Place, values: Values) -> Result<Self> {
        Self::filled(place, values.float(), values.len(), |out| {
            kernels::gpu::upload(values, out.on_gpu()?)
        })
    }

    /// Uploads a CPU's buffer if `place` is a GPU, and otherwise returns it as it is.
    pub fn uploaded_to(self, place: &Place) -> Result<Self> {
        match (self.input(), place.gpu()) {
            (Input::Cpu(values), Some(_)) => Self::upload(place, values),
            _ => Ok(self),
        }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn float(&self) -> Float {
        self.float
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn input(&self) -> Input<'_> {
        self.place
            .input(&self.storage)
            .expect("a buffer holds floats of its place")
            .slice(0..self.len)
    }

    pub fn output(&mut self, add: bool) -> Output<'_> {
        let storage = match &mut self.storage {
            Storage::Cpu(storage) => Some(StorageMut::Cpu(storage)),
            Storage::Cuda(storage) => Some(StorageMut::Cuda(storage)),
            Storage::Metal(_) => None,
        };
        let output = storage.and_then(|storage| self.place.output(storage, add));
        output.expect("a buffer holds floats of its place").narrow(0..self.len)
    }

    pub fn into_storage(self) -> Storage {
        self.storage
    }

    /// The shape may leave out padding at the end.
    pub fn into_tensor(self, shape: impl Into<Shape>) -> Tensor {
        leaf(self.storage, shape, false)
    }
}
