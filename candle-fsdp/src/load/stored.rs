//! Reading one of a model's tensors from a catalog, where it is one entry or, for a stack of
//! layers, one entry for each layer.

use std::cell::OnceCell;
use std::ops::Range;

use candle_core::{DType, Device, Shape, Tensor};

use candle_fsdp_kernels::Code;

use super::catalog::{Catalog, Entry, EntryData, Location};
use super::fp8::Decoder;
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::memory::{Float, float_of, to_bytes};
use crate::shard::FileTensor;

/// Reading this many bytes costs less than another system call.
const SKIPPABLE_BYTES: usize = 16 << 10;

/// A tensor that was found in a catalog. An entry from memory, or a transposed one from a pickle, is read in
/// full and kept, so drop this when its weight is filled.
pub(crate) struct StoredTensor<'a> {
    catalog: &'a Catalog,
    pub(super) name: String,
    /// The dtype in which it is read, which is f32 for fp8 codes.
    pub(super) dtype: DType,
    /// The tensor's entries. There is at least one, and all have the same dtype and size.
    parts: Vec<(&'a Entry, OnceCell<Opened<'a>>)>,
    /// Set if the model's tensor has more rows than the entry. It caches the bytes that each of those starts with.
    new_row: Option<OnceCell<Vec<u8>>>,
}

/// An entry's bytes and, if they are fp8 codes, the way to their values.
type Opened<'a> = (EntryData<'a>, Option<Decoder>);

impl Catalog {
    /// The entries that would hold a tensor. A stack may also be there in one piece.
    pub fn parts_of(&self, name: &str, shape: &Shape) -> Vec<FileTensor> {
        match self.key(name) {
            Some(name) => vec![FileTensor {
                name,
                shape: shape.dims().into(),
                elements: 0..shape.elem_count(),
            }],
            None => {
                let as_key = |part: FileTensor| FileTensor {
                    name: self.key(&part.name).unwrap_or(part.name),
                    ..part
                };
                FileTensor::list(name, shape).into_iter().map(as_key).collect()
            }
        }
    }

    /// Takes `second` for another name of `first`, unless both are stored with different values.
    /// Every member of `group` must call this, and member 0 compares the values.
    pub fn tie(&self, first: &str, second: &str, group: &Group) -> Result<bool> {
        let keys = [first, second].map(|name| self.lookup.own_key(name, &self.entries));
        if let [Some(first_key), Some(second_key)] = keys
            && !group.share(|| self.are_equal([(first, &first_key), (second, &second_key)]))?
        {
            return Ok(false);
        }
        self.lookup.tied.lock().insert(first.into(), second.into());
        Ok(true)
    }

    /// The entries that only repeat a tied weight.
    pub fn tied_duplicates(&self) -> Vec<String> {
        self.lookup
            .tied
            .lock()
            .values()
            .filter_map(|name| self.lookup.own_key(name, &self.entries))
            .collect()
    }

    /// Compares the values of two tensors, each given by its name and its key.
    fn are_equal(&self, tensors: [(&str, &String); 2]) -> Result<bool> {
        const PIECE: usize = 1 << 20;
        let [shape, other] = tensors.map(|(_, key)| Shape::from_dims(&self.entries[key].shape));
        let both = [self.get(tensors[0].0, &shape)?, self.get(tensors[1].0, &other)?];
        for start in (0..shape.elem_count()).step_by(PIECE).filter(|_| shape == other) {
            let within = start..shape.elem_count().min(start + PIECE);
            let [one, other] = both.each_ref().map(|stored| {
                Result::Ok(stored.part(within.clone())?.to_dtype(DType::F32)?.to_vec1::<f32>()?)
            });
            if one? != other? {
                return Ok(false);
            }
        }
        Ok(shape == other)
    }

    /// Finds a tensor, or gives `None` if none of it is stored. Another shape, or only part of a
    /// stack, is an error.
    pub fn find(&self, name: &str, shape: &Shape) -> Result<Option<StoredTensor<'_>>> {
        let (wanted, source) = (self.parts_of(name, shape), &self.name);
        let Some(first) = wanted.iter().find_map(|part| self.entries.get(&part.name)) else {
            return Ok(None);
        };
        let part = |FileTensor { name, shape, .. }: &FileTensor| match self.entries.get(name) {
            None => Err(format!("{source} has no tensor `{name}`")),
            Some(entry) if !self.fits(entry, shape) => Err(format!(
                "`{name}` is {:?} in {source}, but the model needs {shape:?}",
                entry.shape
            )),
            Some(entry) if entry.dtype != first.dtype => Err(format!(
                "`{name}` is {} in {source}, but the rest of its stack is {}",
                entry.dtype, first.dtype
            )),
            Some(entry) => Ok((entry, OnceCell::new())),
        };
        let parts =
            wanted.iter().map(part).collect::<std::result::Result<_, _>>().map_err(Error::Load)?;
        let dtype =
            first.code().map_or(first.dtype, |_| safetensors::Dtype::F32).try_into().map_err(
                |_| {
                    Error::Load(format!(
                        "`{name}` is stored as {} in {source}, which candle cannot read",
                        first.dtype
                    ))
                },
            )?;
        let new_row = (first.shape != wanted[0].shape).then(OnceCell::new);
        Ok(Some(StoredTensor { catalog: self, name: name.into(), dtype, parts, new_row }))
    }

    /// [`Self::find`] for a tensor that must be there.
    pub fn get(&self, name: &str, shape: &Shape) -> Result<StoredTensor<'_>> {
        self.find(name, shape)?.ok_or_else(|| {
            let first = self.parts_of(name, shape).into_iter().next().map(|part| part.name);
            Error::Load(format!(
                "{} has no tensor `{}`",
                self.name,
                first.as_deref().unwrap_or(name)
            ))
        })
    }
}

impl<'a> StoredTensor<'a> {
    /// The stored dtype. One that a weight cannot have is an error.
    pub fn float(&self) -> Result<Float> {
        float_of(self.dtype).map_err(|_| {
            Error::Load(format!(
                "`{}` is stored as {} in {}; weights must be F32, BF16 or F16, or else F8_E4M3 or F8_E5M2",
                self.name, self.parts[0].0.dtype, self.catalog.name
            ))
        })
    }

    /// The form of its codes, if each of our blocks of them would have a single scale.
    pub(super) fn code(&self) -> Option<Code> {
        let (first, is_alone) = (self.parts[0].0, self.parts.len() == 1);
        let run = first.scaled_run();
        let fits = run.is_multiple_of(Code::BLOCK) || is_alone && run == first.len();
        let fits = fits && self.new_row.is_none();
        first.code().filter(|_| fits && self.parts.iter().all(|(part, _)| part.scaled_run() == run))
    }

    /// For a tensor with a [`Self::code`]: its scales, and how many elements share each. Member 0 reads them.
    pub(super) fn scales(&self, group: &Group) -> Result<(Vec<f32>, usize)> {
        let mut scales = Vec::new();
        group.share(|| {
            let mut parts = self.parts.iter().map(|(part, _)| self.catalog.scales_of(part));
            parts.try_for_each(|part| part.map(|part| scales.extend(part)))
        })?;
        let what = format!("the scales of `{}`", self.name);
        let bytes =
            group.broadcast_unsized(&what, 0, false, bytemuck::cast_slice(&scales).into())?;
        Ok((bytemuck::pod_collect_to_vec(&bytes), self.parts[0].0.scaled_run()))
    }

    pub(super) fn location(&self) -> &'a Location {
        &self.parts[0].0.location
    }

    /// Reads some elements, flat and on the CPU. This rank must be able to open the files.
    pub fn part(&self, elements: Range<usize>) -> Result<Tensor> {
        let mut bytes = vec![0; elements.len() * self.dtype.size_in_bytes()];
        self.read(elements.start * self.dtype.size_in_bytes(), &mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, self.dtype, &[elements.len()], &Device::Cpu)?)
    }

    /// Reads the full tensor on member 0 of `group`, and gives every member a copy on the CPU.
    pub fn broadcast(&self, shape: &Shape, group: &Group) -> Result<Tensor> {
        let mut bytes = vec![0; shape.elem_count() * self.dtype.size_in_bytes()];
        group.share(|| self.read(0, &mut bytes))?;
        let what = format!("the loading of `{}`", self.name);
        let bytes = group.receive_from_first(what, false, bytes.len(), bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, self.dtype, shape.dims(), &Device::Cpu)?)
    }

    /// Copies each run of elements to its offset in `out`. Neighbours share one read, so a weight that
    /// is cut along its last dimension takes no more reads than any other.
    pub(super) fn read_runs(
        &self,
        mut runs: Vec<(usize, Range<usize>)>,
        out: &mut [u8],
    ) -> Result<()> {
        let (size, mut span) = (self.dtype.size_in_bytes(), Vec::new());
        runs.sort_by_key(|(_, run)| run.start);
        for near in runs.chunk_by(|(_, a), (_, b)| b.start <= a.end + SKIPPABLE_BYTES / size) {
            let (start, end) = (near[0].1.start, near[near.len() - 1].1.end);
            if let [(at, run)] = near {
                self.read(start * size, &mut out[at * size..][..run.len() * size])?;
                continue;
            }
            span.resize((end - start) * size, 0);
            self.read(start * size, &mut span)?;
            for (at, run) in near {
                let bytes = &span[(run.start - start) * size..][..run.len() * size];
                out[at * size..][..bytes.len()].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    /// The mean of the stored rows, which is where transformers starts a new token too. The new token's logit is
    /// then the mean of the others, so it takes little probability from them.
    fn mean_row(&self) -> Result<Vec<u8>> {
        let (len, count) = (self.parts[0].0.len(), self.parts[0].0.shape[0]);
        let mut sums = vec![0.; len / count.max(1)];
        let piece = (1usize << 20).next_multiple_of(sums.len().max(1));
        for start in (0..len).step_by(piece) {
            let rows = self.part(start..len.min(start + piece))?.to_dtype(DType::F64)?;
            for row in rows.to_vec1::<f64>()?.chunks(sums.len()) {
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
            }
        }
        let mean = (Tensor::new(sums, &Device::Cpu)? / count as f64)?;
        Ok(to_bytes(&mean.to_dtype(self.dtype)?)?)
    }

    /// Fills `out` from byte `start` of the flattened tensor on.
    fn read(&self, mut start: usize, mut out: &mut [u8]) -> Result<()> {
        let part_len = self.parts[0].0.shape.iter().product::<usize>() * self.dtype.size_in_bytes();
        while !out.is_empty() {
            if let Some(cache) = self.new_row.as_ref().filter(|_| start >= part_len) {
                let row = match cache.get() {
                    Some(row) => row,
                    None => self.mean_row().map(|row| cache.get_or_init(|| row))?,
                };
                out.iter_mut().zip(start..).for_each(|(byte, at)| *byte = row[at % row.len()]);
                return Ok(());
            }
            let ((entry, contents), within) = (&self.parts[start / part_len], start % part_len);
            let (contents, decoder) = match contents.get() {
                Some(opened) => opened,
                None => {
                    let opened = (self.catalog.open(entry)?, Decoder::of(self.catalog, entry)?);
                    contents.get_or_init(|| opened)
                }
            };
            let (front, rest) = out.split_at_mut(out.len().min(part_len - within));
            if let Some(decoder) = decoder {
                let [first, len] = [within, front.len()].map(|bytes| bytes / size_of::<f32>());
                let mut codes = vec![0; len];
                contents.read(first, &mut codes)?;
                decoder.decode(first, &codes, front);
            } else {
                contents.read(within, front)?;
            }
            (start, out) = (start + front.len(), rest);
        }
        Ok(())
    }
}
