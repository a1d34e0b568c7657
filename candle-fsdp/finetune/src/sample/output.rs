//! Decoding a clip into its file.

use std::collections::HashMap;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp_models::wan::vae::Decoder;
use tempfile::NamedTempFile;

use crate::video::{Frame, VideoWriter};

/// A file that appears only when it is whole.
pub enum Output {
    Video {
        path: PathBuf,
        writer: Box<VideoWriter>,
    },
    /// The latents and the unrounded frames.
    Tensors {
        path: PathBuf,
        draft: NamedTempFile,
    },
}

impl Output {
    /// Checks that `path` can be written.
    pub fn create(path: &Path, rate: f64) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        ensure!(
            ["mp4", "gif", "png", "safetensors"].iter().any(|known| extension == *known),
            "cannot write {}: its name does not end in .mp4, .gif, .png or .safetensors",
            path.display()
        );
        if extension != "safetensors" {
            return Ok(Self::Video {
                path: path.into(),
                writer: VideoWriter::create(path, rate)?.into(),
            });
        }
        let create = || {
            ensure!(!path.is_dir(), "it is a folder");
            // Models and LoRAs have this extension too.
            let is_clip =
                |(_, header): (u64, safetensors::tensor::Metadata)| header.info("video").is_some();
            ensure!(
                !path.metadata().is_ok_and(|file| file.len() > 0)
                    || candle_fsdp::read_header(path).is_ok_and(is_clip),
                "it exists, and is not an earlier sample"
            );
            let folder = std::path::absolute(path)?.with_file_name("");
            std::fs::create_dir_all(&folder)?;
            Ok(tempfile::Builder::new()
                .permissions(Permissions::from_mode(0o666))
                .tempfile_in(folder)?)
        };
        let draft = create().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self::Tensors { path: path.into(), draft })
    }

    /// `see` is shown each frame as it is decoded.
    pub fn write(
        mut self,
        latents: &Tensor,
        decoder: &Decoder,
        mut see: impl FnMut(&Frame),
    ) -> Result<()> {
        ensure!(
            latents.flatten_all()?.to_vec1::<f32>()?.iter().all(|value| value.is_finite()),
            "the latents are not finite: the model or a LoRA has diverged, or overflows in --param-dtype"
        );
        let mut pieces = Vec::new();
        let mut take = |frames: Tensor| {
            let frames = frames.to_device(&Device::Cpu)?;
            for nth in 0..frames.dim(1)? {
                let frame = Frame::from_tensor(&frames.get_on_dim(1, nth)?)?;
                if let Self::Video { writer, .. } = &mut self {
                    writer.push(&frame)?;
                }
                see(&frame);
            }
            pieces.extend(matches!(self, Self::Tensors { .. }).then_some(frames));
            anyhow::Ok(())
        };
        decoder.decode(latents, |frames| {
            take(frames).map_err(|cause| candle_fsdp::Error::Invalid(format!("{cause:#}")))
        })?;
        match self {
            Self::Video { path, writer } => keeping_earlier(&path, || writer.finish()),
            Self::Tensors { path, draft } => {
                let tensors = HashMap::from([
                    ("latents", latents.clone()),
                    ("video", Tensor::cat(&pieces, 1)?),
                ]);
                let save = || {
                    candle_core::safetensors::save(&tensors, draft.path())?;
                    anyhow::Ok(draft.persist(&path).map(drop)?)
                };
                save().with_context(|| format!("cannot write {}", path.display()))
            }
        }
    }
}

/// Runs `write`, and keeps any other picture that was at `path` as `NAME.old.mp4`, `NAME.old-2.mp4` and so on.
fn keeping_earlier(path: &Path, write: impl FnOnce() -> Result<()>) -> Result<()> {
    if !path.is_file() {
        return write();
    }
    let extension = path.extension().unwrap_or_default().to_string_lossy();
    let marks = ["old".into()].into_iter().chain((2..).map(|number| format!("old-{number}")));
    let mut names = marks.map(|mark| path.with_extension(format!("{mark}.{extension}")));
    let aside = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    std::fs::rename(path, &aside).with_context(|| format!("cannot rename {}", path.display()))?;
    write().with_context(|| format!("{} is now {}", path.display(), aside.display()))?;
    let same_size = path.metadata()?.len() == aside.metadata()?.len();
    if same_size && std::fs::read(path)? == std::fs::read(&aside)? {
        return Ok(std::fs::remove_file(aside)?);
    }
    candle_fsdp::warn!("the earlier {} is now {}", path.display(), aside.display());
    Ok(())
}
