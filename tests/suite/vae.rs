//! Wan's VAEs against diffusers, from each layout of their files.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;

use candle_core::{DType, Device, Shape, Tensor};
use candle_fsdp::{Group, Result, Source, World};
use candle_fsdp_models::wan::vae::{Decoder, Encoder, Vae, VaeConfig};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use serde_json::{Value, json};

use crate::support::*;

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
/// The fixtures were computed in f64.
const LIMIT: f64 = 1e-5;

fn alone<T: Send>(body: impl Fn(&Group) -> Result<T> + Sync) -> Result<T> {
    Ok(World::threads(1, |world| body(world))?.remove(0))
}

fn load(path: impl AsRef<Path> + Sync) -> Result<Vae> {
    alone(|ranks| Vae::load(Source::new(path.as_ref()), ranks))
}

/// A copy of a fixture as `vae`.
fn copy(case: &str) -> Folder {
    let folder = Folder::with("wan-vaes");
    copy_folder(&fixture("wan-vaes").join(case), &folder.path("vae"));
    folder
}

fn recorded(case: &str, name: &str) -> Tensor {
    let file = fixture("wan-vaes").join(case).join("clip.safetensors");
    candle_core::safetensors::load(file, &Device::Cpu).unwrap()[name].clone()
}

fn encode(encoder: &Encoder, clip: &Tensor) -> Result<Tensor> {
    encoder.encode((0..clip.dim(1)?).map(|at| Ok(clip.get_on_dim(1, at)?)))
}

fn decode(decoder: &Decoder, latents: &Tensor) -> Result<Tensor> {
    let mut frames = Vec::new();
    decoder.decode(latents, |frame| {
        frames.push(frame);
        Ok(())
    })?;
    Ok(Tensor::cat(&frames, 1)?)
}

fn assert_matches_diffusers(vae: &Vae, case: &str) -> Result<()> {
    // The shorter clips come later, so they would show anything that a clip leaves behind.
    for latent_frames in [4, 1, 2] {
        let first = |name, count| recorded(case, name).narrow(1, 0, count);
        let frames = 4 * latent_frames - 3;
        let encoded = encode(&vae.encoder, &first("frames", frames)?)?;
        assert_close(
            &encoded,
            &first("encoded", latent_frames)?,
            LIMIT,
            &format!("{case} encoded"),
        );
        let decoded = decode(&vae.decoder, &first("latents", latent_frames)?)?;
        assert_close(&decoded, &first("decoded", frames)?, LIMIT, &format!("{case} decoded"));
    }
    Ok(())
}

#[test]
fn each_vae_encodes_and_decodes_as_diffusers_does_on_every_rank() -> Result<()> {
    for case in ["2.1", "2.2", "odd"] {
        let source = Source::new(fixture("wan-vaes").join(case));
        World::threads(2, |world| {
            assert_matches_diffusers(&Vae::load(source.clone(), world)?, case)
        })?;
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn each_vae_matches_diffusers_on_a_gpu() -> anyhow::Result<()> {
    for case in ["2.1", "2.2"] {
        let source = Source::new(fixture("wan-vaes").join(case));
        on_gpus(1, 1, |mesh| {
            Ok(assert_matches_diffusers(&Vae::load(source.clone(), mesh.all())?, case)?)
        })?;
    }
    Ok(())
}

#[test]
fn a_pipeline_and_single_files_under_either_names_give_the_same_vae() -> Result<()> {
    for case in ["2.1", "2.2"] {
        let folder = copy(case);
        folder.write("model_index.json", json!({"transformer": [], "vae": []}).to_string());
        folder.write("transformer/config.json", r#"{"_class_name": "WanTransformer3DModel"}"#);
        let pickle = format!("vae/Wan{case}_VAE.pth");
        let original = candle_core::pickle::read_all(folder.path(&pickle))?.into_iter();
        let prefixed = original.clone().map(|(name, weight)| (format!("vae.{name}"), weight));
        let other = ("model.diffusion_model.head.modulation".into(), recorded(case, "latents"));
        candle_core::safetensors::save(&original.collect(), folder.path("vae/comfy.safetensors"))?;
        candle_core::safetensors::save(
            &prefixed.chain([other]).collect(),
            folder.path("vae/all.safetensors"),
        )?;
        for path in ["", &pickle, "vae/comfy.safetensors", "vae/all.safetensors"] {
            assert_matches_diffusers(&load(folder.path(path))?, case)?;
        }
    }
    Ok(())
}

#[test]
fn a_file_without_a_config_gets_its_sizes_from_its_shapes_and_the_released_statistics() -> Result<()>
{
    // The fixture of Wan 2.1 has diffusers' default statistics. Its file lies beside a transformer's config, as in
    // Wan-AI's releases.
    let folder = copy("2.1");
    folder.write("vae/config.json", r#"{"_class_name": "WanModel", "dim": 1536}"#);
    assert_matches_diffusers(&load(folder.path("vae/Wan2.1_VAE.pth"))?, "2.1")?;

    let (folder, frames) = (copy("2.2"), recorded("2.2", "frames"));
    let config = read_json(&folder.path("vae/config.json"));
    std::fs::remove_file(folder.path("vae/config.json")).unwrap();
    let encoder =
        alone(|ranks| Encoder::load(Source::new(folder.path("vae/Wan2.2_VAE.pth")), ranks))?;
    let encoded = encode(&encoder, &frames)?;
    for (channel, mean, deviation) in [(0, -0.2289, 0.4765), (47, -0.0667, 0.7744)] {
        let own = |key: &str| config[key][channel].as_f64().unwrap();
        let raw = recorded("2.2", "encoded")
            .get(channel)?
            .affine(own("latents_std"), own("latents_mean"))?;
        assert_close(
            &encoded.get(channel)?.affine(deviation, mean)?,
            &raw,
            LIMIT,
            "2.2 with no config",
        );
    }
    Ok(())
}

/// Notes what a constructor asks for, and gives it tensors of one channel.
struct Asked<'a>(&'a Mutex<BTreeMap<String, Vec<usize>>>);

impl SimpleBackend for Asked<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.0.lock().unwrap().insert(name.into(), shape.dims().into());
        let mut small = shape.into_dims();
        small.iter_mut().take(2).for_each(|channels| *channels = 1);
        Tensor::zeros(small, dtype, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("{name} was asked for without a shape")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        false
    }
}

/// A safetensors file of zeros that takes no room on the disk.
fn write_sparse<'a>(path: &Path, shapes: impl Iterator<Item = (&'a String, &'a Vec<usize>)>) {
    let mut end = 0;
    let header = Value::from_iter(shapes.map(|(name, shape)| {
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        (name.clone(), json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]}))
    }))
    .to_string();
    std::fs::write(path, [&header.len().to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
}

#[test]
fn names_and_shapes_at_the_released_sizes_are_those_of_diffusers() -> Result<()> {
    for (case, channels, factor) in [("2.1", 16, 8), ("2.2", 48, 16)] {
        let rows = read_lines(&fixture(&format!("wan-vaes/released-{case}.jsonl")));
        let rows: Vec<(String, String, Vec<usize>)> = serde_json::from_value(rows.into()).unwrap();
        let folder = Folder::with("wan-vaes");
        let path = folder.path("original.safetensors");
        write_sparse(&path, rows.iter().map(|(_, original, shape)| (original, shape)));
        let config = alone(|ranks| {
            let (files, config) = candle_fsdp_models::wan::vae::open(Source::new(&path), ranks)?;
            let stored = files.var_builder(DType::F32)?;
            assert_eq!(rows.iter().find(|(name, ..)| !stored.contains_tensor(name)), None);
            Ok(config)
        })?;
        let sizes = [config.latent_channels(), config.spatial_factor(), config.temporal_factor()];
        assert_eq!(sizes, [channels, factor, 4]);
        let asked = Mutex::default();
        Vae::new(
            &config,
            VarBuilder::from_backend(Box::new(Asked(&asked)), DType::F32, Device::Cpu),
        )?;
        let expected = BTreeMap::from_iter(rows.into_iter().map(|(name, _, shape)| (name, shape)));
        assert_eq!(asked.into_inner().unwrap(), expected);
    }
    Ok(())
}

#[test]
fn a_config_is_read_without_the_weights_and_a_half_without_the_other() -> Result<()> {
    let folder = copy("2.2");
    let source = Source::new(folder.path("vae"));
    folder.change_tensors(&format!("vae/{WEIGHTS}"), |weights| {
        drop(weights.remove("encoder.norm_out.gamma"))
    });
    assert_fails(load(folder.path("vae")), &["no tensor `encoder.norm_out.gamma`"]);
    let decoder = alone(|ranks| Decoder::load(source.clone(), ranks))?;
    std::fs::remove_file(folder.path("vae").join(WEIGHTS)).unwrap();
    assert_eq!(alone(|ranks| VaeConfig::load(source.clone(), ranks))?, *decoder.config());
    assert_fails(load(folder.path("vae")), &["no weights"]);
    Ok(())
}

#[test]
fn files_that_do_not_fit_are_refused_by_name() {
    let changes = [
        ("num_res_blocks", json!(1), "is 1 in its config.json, but 2 in its weights"),
        ("attn_scales", json!([0.5]), "not implemented"),
        ("latents_std", json!([1.0]), "each of the 16 channels"),
        ("latents_std", json!([0.0; 16].to_vec()), "has a zero"),
        ("temperal_downsample", json!([true, true, true]), "two are true"),
        ("dim_mult", json!([]), "each level"),
        ("base_dim", json!(0), "from 1 to"),
        ("scale_factor_spatial", json!(16), "must be 8"),
        ("in_channels", json!(4), "must be 3"),
    ];
    for (key, value, cause) in changes {
        let folder = copy("2.1");
        folder.change_json("vae/config.json", |config| config[key] = value);
        assert_fails(load(folder.path("vae")), &[key, cause]);
    }
    assert_fails(load(fixture("wan/model")), &["config.json is not that of an AutoencoderKLWan"]);
    assert_fails(load(fixture("wan/model").join(WEIGHTS)), &["no VAE of Wan"]);

    let folder = copy("odd");
    std::fs::remove_file(folder.path("vae/config.json")).unwrap();
    assert_fails(load(folder.path("vae")), &["3 latent channels", "`latents_mean`"]);
    let folder = copy("2.1");
    folder.write("cut.pth", &folder.bytes("vae/Wan2.1_VAE.pth")[..50_000]);
    assert_fails(load(folder.path("cut.pth")), &["cut.pth is not a whole state dict"]);
    assert_fails(load(folder.path("absent.pth")), &["there is no file"]);
}

#[test]
fn clips_and_latents_that_do_not_fit_are_refused_and_a_caller_s_error_comes_back() -> Result<()> {
    let vae = load(fixture("wan-vaes/2.1"))?;
    let zeros = |shape: &[usize]| Ok(Tensor::zeros(shape, DType::F32, &Device::Cpu)?);
    for count in [0, 2, 4, 7] {
        let frames = (0..count).map(|_| zeros(&[3, 8, 8]));
        assert_fails(vae.encode(frames), &["4n + 1", &format!("has {count}")]);
    }
    for shape in [&[3, 8, 12][..], &[4, 8, 8], &[3, 0, 8], &[1, 3, 8, 8]] {
        assert_fails(vae.encode([zeros(shape)]), &["multiples of 8", &format!("{shape:?}")]);
    }
    assert_fails(vae.encode([zeros(&[3, 8, 8]), zeros(&[3, 8, 16])]), &["frame 1", "[3, 8, 16]"]);
    for shape in [&[48, 1, 2, 2][..], &[16, 0, 2, 2], &[1, 16, 1, 2, 2]] {
        assert_fails(
            vae.decode(&zeros(shape)?, |_| Ok(())),
            &["[16, frames", &format!("{shape:?}")],
        );
    }
    let own = || candle_fsdp::Error::Invalid("the pipe broke".into());
    assert_fails(vae.encode([zeros(&[3, 8, 8]), Err(own())]), &["the pipe broke"]);
    let failed = vae.decode(&zeros(&[16, 2, 1, 1])?, |_| Err(own()));
    assert!(matches!(failed, Err(candle_fsdp::Error::Invalid(cause)) if cause == "the pipe broke"));
    Ok(())
}
