//! Flow matching on a folder of encoded clips.

use std::fs::File;

use std::io::{BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::safetensors::BufferedSafetensors;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::World;
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp_models::wan::WanConfig;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use crate::args::DataArgs;
use crate::task::Data;

const TIMESTEPS: f64 = 1000.;

/// Clips of one size, as the model sees them.
pub struct Noised {
    pub latents: Tensor,
    pub timesteps: Tensor,
    pub text: Tensor,
    /// From the clean latents to the noise: what the model should predict.
    pub flow: Tensor,
}

pub struct Clips {
    clips: Vec<Clip>,
    seed: u64,
}

#[derive(Serialize, Deserialize)]
struct Clip {
    path: PathBuf,
    /// Frames, height, width and tokens of text.
    size: [usize; 4],
}

impl Clips {
    /// Rank 0 checks every file's header and `sigma`. Each rank reads a clip when its turn comes.
    pub fn open(args: &DataArgs, config: &WanConfig, world: &World) -> Result<Self> {
        ensure!(args.seq_len.is_none(), "--seq-len packs text, and this model trains on clips");
        ensure!(
            config.branches() == 0,
            "`enable_mcp` is set, but clips hold no later chunks for its branches: set it to false, or train with `Wan::forward_with_branches`"
        );
        let (inputs, outputs) = (config.in_channels(), config.out_channels());
        ensure!(
            inputs == outputs,
            "`in_channels` is {inputs} but `out_channels` is {outputs}: only text-to-video training is implemented"
        );
        let clips = world.share(|| {
            let paths = list(&args.path)
                .with_context(|| format!("cannot train on {}", args.path.display()))?;
            let clip = |path: PathBuf| {
                let size = size_of_clip(&path, config)
                    .with_context(|| format!("cannot train on {}", path.display()))?;
                anyhow::Ok(Clip { path, size })
            };
            paths.into_iter().map(clip).collect::<Result<Vec<_>>>()
        })?;
        Ok(Self { clips, seed: args.seed })
    }

    /// The latents, noise, sigma and text of a draw, in f32.
    fn read(&self, draw: Draw) -> Result<[Tensor; 4]> {
        let tensors = BufferedSafetensors::new(std::fs::read(&self.clips[draw.sample].path)?)?;
        let get = |name: &str| {
            tensors
                .get(name)
                .is_ok()
                .then(|| tensors.load(name, &Device::Cpu)?.to_dtype(DType::F32))
                .transpose()
        };
        let (latents, text) = get("latents")?
            .zip(get("prompt_embeds")?)
            .context("it has changed since training began")?;
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(draw.position);
        let drawn_sigma = random.random::<f32>();
        let sigma =
            get("sigma")?.map_or(Ok(drawn_sigma), |sigma| sigma.reshape(())?.to_scalar())?;
        check_sigma(sigma)?;
        let noise = match get("noise")? {
            Some(noise) => noise,
            None => {
                let values: Vec<f32> = random
                    .sample_iter(rand_distr::StandardNormal)
                    .take(latents.elem_count())
                    .collect();
                Tensor::from_vec(values, latents.shape(), &Device::Cpu)?
            }
        };
        Ok([latents, noise, Tensor::new(sigma, &Device::Cpu)?, text])
    }
}

fn check_sigma(sigma: f32) -> Result<()> {
    ensure!((0. ..=1.).contains(&sigma), "`sigma` is {sigma}, but must be from 0 to 1");
    Ok(())
}

fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    ensure!(!folder.is_file(), "a Wan trains on a folder with a .safetensors file for each clip");
    let mut paths = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        // macOS leaves a hidden twin beside each file that it copies.
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".safetensors") && !name.starts_with('.') {
            paths.push(entry.path());
        }
    }
    ensure!(!paths.is_empty(), "it has no .safetensors files");
    paths.sort();
    Ok(paths)
}

fn size_of_clip(path: &Path, config: &WanConfig) -> Result<[usize; 4]> {
    let (mut file, mut len) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut len).context("it is not a safetensors file")?;
    let (header_len, file_len) = (u64::from_le_bytes(len), file.metadata()?.len());
    let header: Metadata = serde_json::from_reader(BufReader::new((&file).take(header_len)))
        .context("it is not a safetensors file")?;
    ensure!(
        file_len.checked_sub(header.data_len() as u64) == header_len.checked_add(8),
        "it is cut short, or has bytes past its end"
    );

    let shape = |name: &str| match header.info(name) {
        Some(info) if matches!(info.dtype, Dtype::F64 | Dtype::F32 | Dtype::BF16 | Dtype::F16) => {
            Ok(Some(&info.shape[..]))
        }
        Some(info) => bail!("`{name}` is {}, not floats", info.dtype),
        None => Ok(None),
    };
    let (latents, text) = (
        shape("latents")?.context("it has no `latents`")?,
        shape("prompt_embeds")?.context("it has no `prompt_embeds`")?,
    );
    let (channels, text_dim) = (config.in_channels(), config.text_dim());
    let size = match (latents, text) {
        (&[c, frames, height, width], &[tokens @ (1..), dim])
            if c == channels && dim == text_dim =>
        {
            [frames, height, width, tokens]
        }
        _ => bail!(
            "`latents` is {latents:?} and `prompt_embeds` is {text:?}, but the model takes \
             [{channels}, frames, height, width] and [tokens, {text_dim}]"
        ),
    };
    config.grid([size[0], size[1], size[2]])?;
    ensure!(
        shape("noise")?.is_none_or(|noise| noise == latents),
        "`noise` does not have the shape of `latents`"
    );
    ensure!(
        shape("sigma")?.is_none_or(|sigma| sigma.iter().all(|dim| *dim == 1)),
        "`sigma` is not one number"
    );
    if let Some(info) = header.info("sigma") {
        let dtype = DType::try_from(info.dtype)?;
        let mut bytes = vec![0; dtype.size_in_bytes()];
        file.read_exact_at(&mut bytes, 8 + header_len + info.data_offsets.0 as u64)?;
        let sigma = Tensor::from_raw_buffer(&bytes, dtype, &[], &Device::Cpu)?;
        check_sigma(sigma.to_dtype(DType::F32)?.to_scalar()?)?;
    }
    Ok(size)
}

impl Dataset for Clips {
    type MicroBatch = Noised;

    fn samples(&self) -> usize {
        self.clips.len()
    }

    fn fit_together(&self, sample: usize, other: usize) -> bool {
        self.clips[sample].size == self.clips[other].size
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Noised> {
        let read = |draw: &Draw| {
            self.read(*draw).map_err(|cause| {
                let path = self.clips[draw.sample].path.display();
                candle_core::Error::Msg(format!("cannot train on {path}: {cause:#}"))
            })
        };
        let clips = draws.iter().map(read).collect::<candle_core::Result<Vec<_>>>()?;
        let stacked = |part: usize| {
            Tensor::stack(&clips.iter().map(|clip| &clip[part]).collect::<Vec<_>>(), 0)
        };
        let (latents, noise, sigma, text) = (stacked(0)?, stacked(1)?, stacked(2)?, stacked(3)?);

        let share = sigma.reshape((draws.len(), 1, 1, 1, 1))?;
        Ok(Noised {
            latents: (latents.broadcast_mul(&(1. - &share)?)? + noise.broadcast_mul(&share)?)?,
            timesteps: (sigma * TIMESTEPS)?,
            text,
            flow: (noise - latents)?,
        })
    }
}

impl Data for Clips {
    /// Names and sizes only, as the clips may be too large to read for this.
    fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for Clip { path, size } in &self.clips {
            hasher.update(path.file_name().unwrap_or_default().as_bytes());
            hasher.update(size.map(|dim| (dim as u64).to_le_bytes()).as_flattened());
        }
        hasher.finalize()
    }
}
