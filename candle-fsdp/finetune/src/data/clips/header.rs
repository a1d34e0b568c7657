//! Finding tensors in a safetensors file now, and reading them later.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::read_header;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use serde::{Deserialize, Serialize};

use crate::data::checksum;
use crate::data::source::cannot_train_on;

pub struct Header {
    pub path: PathBuf,
    pub contents: Metadata,
    data_start: u64,
}

/// A tensor of floats that has not been read.
#[derive(Serialize, Deserialize)]
pub struct Stored {
    pub path: PathBuf,
    pub name: String,
    pub shape: Vec<usize>,
    /// A checksum of a sample of the tensor's bytes.
    pub checksum: u32,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        // Rank 0 sends the paths to the others as text.
        ensure!(path.to_str().is_some(), "its path is not UTF-8: rename it");
        let (data_start, contents) = read_header(path)?;
        Ok(Self { path: path.into(), contents, data_start })
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into()
    }

    pub fn find(&self, name: &str) -> Result<Option<Stored>> {
        let Some(TensorInfo { dtype, shape, data_offsets }) = self.contents.info(name) else {
            return Ok(None);
        };
        ensure!(
            matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::BF16 | Dtype::F16),
            "`{name}` is {dtype}, not floats of 16 bits or more"
        );
        let [start, end] = [data_offsets.0, data_offsets.1].map(|at| self.data_start + at as u64);
        let checksum = checksum::sampled(&File::open(&self.path)?, start..end)?;
        Ok(Some(Stored {
            path: self.path.clone(),
            name: name.into(),
            shape: shape.clone(),
            checksum,
        }))
    }
}

impl Stored {
    /// Reads the tensor as f32, and nothing else of its file.
    pub fn read(&self) -> Result<Tensor> {
        let read = || {
            let (data_start, contents) = read_header(&self.path)?;
            let info = contents.info(&self.name).filter(|info| info.shape == self.shape);
            let info = info.context("it has changed since training began")?;
            let (start, end) = info.data_offsets;
            let mut bytes = vec![0; end - start];
            File::open(&self.path)?.read_exact_at(&mut bytes, data_start + start as u64)?;
            let tensor =
                TensorView::new(info.dtype, info.shape.clone(), &bytes)?.load(&Device::Cpu)?;
            anyhow::Ok(tensor.to_dtype(DType::F32)?)
        };
        let tensor = read().with_context(|| cannot_train_on(&self.path))?;
        // The loss will show it too, but cannot say which file is to blame.
        if !tensor.sum_all()?.to_scalar::<f32>()?.is_finite() {
            candle_fsdp::warn!("`{}` in {} is not finite", self.name, self.path.display());
        }
        Ok(tensor)
    }
}
