//! Weights that files hold in fp8, as ComfyUI, Kijai and musubi-tuner write them.
//!
//! A value is its code times a scale, which lies beside the weight. The catalog joins the two, so that whatever
//! reads such a weight gets its values, in f32.

use candle_core::{DType, Device, Tensor};
use candle_fsdp_kernels::cpu::numbers_of;
use candle_fsdp_kernels::{Code, Fp8Format};
use safetensors::Dtype;
use serde_json::Value;

use super::catalog::{Catalog, Entry};
use crate::comm::Group;
use crate::error::{Error, Result};

/// The names of a weight's scale, within its layer.
const SCALES: [&str; 2] = ["scale_weight", "weight_scale"];
/// These concern only products in fp8.
const INPUT_SCALES: [&str; 2] = ["scale_input", "input_scale"];
/// The JSON in which newer versions of ComfyUI name a layer's format.
const DECLARATION: &str = "comfy_quant";
/// The same for all layers, in a file's header.
const DECLARATIONS: &str = "_quantization_metadata";
/// A tensor whose presence says that a file has scales.
const MARKER: &str = "scaled_fp8";
/// The most bytes of a layer's declaration.
const DECLARATION_LIMIT: usize = 1 << 16;

impl Entry {
    pub(super) fn code(&self) -> Option<Code> {
        match self.dtype {
            Dtype::F8_E4M3 => Some(Code::Fp8(Fp8Format::E4m3)),
            Dtype::F8_E5M2 => Some(Code::Fp8(Fp8Format::E5m2)),
            _ => None,
        }
    }

    /// How many consecutive codes share a scale.
    pub(super) fn scaled_run(&self) -> usize {
        (self.len() / self.scale.as_ref().map_or(1, |scale| scale.len())).max(1)
    }

    /// Whether `scale` is floats for this whole weight, for each of its rows, or for equal parts of each row.
    fn can_take(&self, scale: &Self) -> bool {
        let fits = match (&self.shape[..], &scale.shape[..]) {
            _ if scale.len() == 1 => true,
            ([rows, ..], [scales] | [scales, 1]) => rows == scales,
            ([rows, width], [scales, parts, 1]) => rows == scales && width.is_multiple_of(*parts),
            _ => false,
        };
        fits && scale.len() > 0 && matches!(scale.dtype, Dtype::F32 | Dtype::BF16 | Dtype::F16)
    }
}

impl Catalog {
    /// Moves each fp8 weight's scale into its entry, and drops what else only describes it. A weight whose form
    /// is not known is an error, as one without its scale would load in silence. Every member must call it.
    pub(super) fn with_scales(mut self, group: &Group) -> Result<Self> {
        let is_declaration = |name: &&String| name.rsplit('.').next() == Some(DECLARATION);
        let declared = Vec::from_iter(self.entries.keys().filter(is_declaration).cloned());
        if !declared.is_empty() || self.metadata.contains_key(DECLARATIONS) {
            group.share(|| self.check_declarations(&declared))?;
        }
        let is_marker = |name: &String| name.rsplit('.').next() == Some(MARKER);
        self.entries.retain(|name, _| !is_marker(name) && !is_declaration(&name));
        let in_fp8 = self.entries.iter().filter(|(_, entry)| entry.code().is_some());
        let layers = in_fp8.filter_map(|(name, _)| name.strip_suffix("weight").map(String::from));
        for layer in Vec::from_iter(layers) {
            let mut take = |names: [&str; 2]| {
                names.into_iter().find_map(|name| self.entries.remove(&format!("{layer}{name}")))
            };
            let (scale, _) = (take(SCALES), take(INPUT_SCALES));
            let (weight, source) = (format!("{layer}weight"), &self.name);
            let beside = self
                .entries
                .range(layer.clone()..)
                .map_while(|(name, _)| name.strip_prefix(&layer));
            let is_of_weight =
                |name: &&str| name.starts_with("weight") || name.starts_with("scale");
            if let Some(other) = beside.filter(is_of_weight).find(|name| *name != "weight") {
                return Err(unknown(source, &weight, format!("it comes with `{layer}{other}`")));
            }
            let entry = self.entries.get_mut(&weight).ok_or(candle_core::Error::UnwrapNone)?;
            if let Some(scale) = scale.as_ref().filter(|scale| !entry.can_take(scale)) {
                let (shape, Entry { dtype, shape: scales, .. }) = (&entry.shape, scale);
                let why = format!("it is {shape:?}, and its scale is {scales:?} of {dtype}");
                return Err(unknown(source, &weight, why));
            }
            entry.scale = scale.map(Box::new);
        }
        Ok(self)
    }

    fn check_declarations(&self, tensors: &[String]) -> Result<()> {
        let header = self.metadata.get(DECLARATIONS).map(|json| serde_json::from_str(json));
        let header: Value = header.unwrap_or(Ok(Value::Null)).map_err(|cause| {
            Error::Load(format!("`{DECLARATIONS}` in {} is not JSON: {cause}", self.name))
        })?;
        let mut layers = Vec::from_iter(header["layers"].as_object().cloned().unwrap_or_default());
        for name in tensors {
            let mut bytes = vec![0; self.entries[name].len().min(DECLARATION_LIMIT)];
            self.open(&self.entries[name])?.read(0, &mut bytes)?;
            layers.push((name.clone(), serde_json::from_slice(&bytes).unwrap_or_default()));
        }
        let is_known = |layer: &Value| {
            let format = layer.as_str().or(layer["format"].as_str());
            matches!(format, Some("float8_e4m3fn" | "float8_e5m2")) && layer["convrot"] != true
        };
        match layers.iter().find(|(_, layer)| !is_known(layer)) {
            Some((name, layer)) => {
                Err(unknown(&self.name, name, format!("it is declared as {layer}")))
            }
            None => Ok(()),
        }
    }

    /// The scales of an fp8 entry, in order. This rank must be able to open the files.
    pub(super) fn scales_of(&self, entry: &Entry) -> Result<Vec<f32>> {
        let Some(scale) = &entry.scale else { return Ok(vec![1.]) };
        let dtype = DType::try_from(scale.dtype)?;
        let mut bytes = vec![0; scale.len() * dtype.size_in_bytes()];
        self.open(scale)?.read(0, &mut bytes)?;
        let scales = Tensor::from_raw_buffer(&bytes, dtype, &[scale.len()], &Device::Cpu)?;
        Ok(scales.to_dtype(DType::F32)?.to_vec1()?)
    }
}

fn unknown(source: &str, name: &str, why: String) -> Error {
    Error::Load(format!(
        "`{name}` in {source} is quantised in a form that is not known: {why}. Known are fp8 weights with a \
         `scale_weight` or `weight_scale` for the tensor, for each row, or for equal parts of each row"
    ))
}

/// Turns the codes of one entry into its values.
pub(super) struct Decoder {
    numbers: [f32; 256],
    scales: Vec<f32>,
    run: usize,
}

impl Decoder {
    /// `None` if the entry is not in fp8.
    pub fn of(catalog: &Catalog, entry: &Entry) -> Result<Option<Self>> {
        let Some(code) = entry.code() else { return Ok(None) };
        let scales = catalog.scales_of(entry)?;
        Ok(Some(Self { numbers: numbers_of(code), scales, run: entry.scaled_run() }))
    }

    /// Writes the values of `codes`, which start at element `first`, as the bytes of f32.
    pub fn decode(&self, mut first: usize, mut codes: &[u8], out: &mut [u8]) {
        let mut out = out.as_chunks_mut().0.iter_mut();
        while !codes.is_empty() {
            let (run, rest) = codes.split_at(codes.len().min(self.run - first % self.run));
            let scale = self.scales[first / self.run];
            for (code, out) in run.iter().zip(&mut out) {
                *out = (self.numbers[usize::from(*code)] * scale).to_le_bytes();
            }
            (first, codes) = (first + run.len(), rest);
        }
    }
}
