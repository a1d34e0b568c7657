//! A sharded model as state, and how a checkpoint tells that it is of another model.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;

use candle_core::{Device, Tensor, TensorId};

use super::{Loader, ModelAssets, Saver, State, config_changes};
use crate::checkpoint::format::digest::{Digest, of_weights};
use crate::checkpoint::format::{NetworkInfo, Origin, WeightInfo, file_key};
use crate::error::{Error, Result, some_of};
use crate::hash::stable_hash;
use crate::memory::dtype_of;
use crate::shard::{Handle, Network, Param, Sharded};

/// Where a run's networks came from, and the digests of their frozen weights. Each is worked out
/// once for the run.
#[derive(Default)]
pub struct Provenance {
    /// The digests of the weights that have not changed, by the ids of their shards.
    digests: HashMap<TensorId, Digest>,
    /// Each network's origin, by the id of its first weight's shard.
    origins: HashMap<Option<TensorId>, RunStart>,
}

/// What a network's run started from.
struct RunStart {
    origin: Origin,
    assets: ModelAssets,
    /// The digest of the network's weights after dithering, if any was dithered.
    dithered: Option<Digest>,
}

impl Provenance {
    /// Takes the weights as they are now for those that the run started from.
    pub(crate) fn add_origin(&mut self, network: &Handle, assets: ModelAssets) -> Result<()> {
        let is_base = |param: &&Param| !param.is_new;
        let base: Vec<&Param> = network.params().iter().filter(is_base).collect();
        let of_all = |digests: &BTreeMap<String, Digest>| {
            let bytes = digests
                .iter()
                .flat_map(|(name, digest)| name.bytes().chain(digest.0.to_le_bytes()));
            Digest(stable_hash(bytes))
        };
        let mut digests = self.digests(network, &base)?;
        let moved = Vec::from_iter(base.into_iter().filter(|param| param.is_dithered()));
        let dithered = (!moved.is_empty()).then(|| of_all(&digests));
        let names = moved.iter().map(|param| param.name.clone());
        digests.extend(names.zip(of_weights(network.mesh().all(), &moved, true)?));
        let origin = Origin {
            name: assets.source.clone(),
            folder: assets.folder.as_ref().map(|folder| folder.to_string_lossy().into()),
            config: assets.config.clone(),
            files: assets.files.keys().cloned().collect(),
            replaced: assets.replaced.clone(),
            naming: assets.naming.clone(),
            digest: of_all(&digests),
        };
        self.origins.insert(identity(network), RunStart { origin, assets, dithered });
        Ok(())
    }

    fn digests(&mut self, network: &Handle, of: &[&Param]) -> Result<BTreeMap<String, Digest>> {
        let kept =
            |param: &Param| self.digests.get(&param.shard.id()).filter(|_| !param.is_state());
        let (old, new): (Vec<&Param>, Vec<&Param>) =
            of.iter().partition(|param| kept(param).is_some());
        let fresh = of_weights(network.mesh().all(), &new, false)?;
        self.digests.extend(new.iter().map(|param| param.shard.id()).zip(fresh));
        let named = |param: &&Param| (param.name.clone(), self.digests[&param.shard.id()]);
        Ok(old.iter().chain(&new).map(named).collect())
    }
}

fn identity(network: &Handle) -> Option<TensorId> {
    network.params().first().map(|param| param.shard.id())
}

impl<M> State for Sharded<M> {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.network(&self.handle())
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        from.network(&self.handle())
    }
}

/// A model's weights are loaded in place, so a shared reference is enough.
impl<N: Network + ?Sized> State for &N {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.network(&self.handle())
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        from.network(&self.handle())
    }
}

impl Saver<'_> {
    pub(crate) fn network(&mut self, network: &Handle) -> Result<()> {
        let (mut digests, mut origin) = (BTreeMap::new(), None);
        if let Some(provenance) = &mut self.provenance {
            let unchanged: Vec<_> = network.params().iter().filter(|p| !p.is_state()).collect();
            digests = provenance.digests(network, &unchanged)?;
            let start = provenance.origins.get(&identity(network));
            origin = start.map(|start| (start.origin.clone(), start.assets.clone()));
        }
        let is_drawn = |param: &Param| param.drawn.load(Ordering::Relaxed);
        let drawn = network.params().iter().all(|param| param.is_new || is_drawn(param));
        let mut weights = BTreeMap::new();
        for param in network.params() {
            let digest = digests.get(&param.name).copied();
            if digest.is_none() {
                self.add(
                    self.scope.key(&param.name),
                    &param.shard,
                    Some(param.layout.clone()),
                    param.code,
                )?;
            }
            let drawn = !drawn && !param.is_new && is_drawn(param);
            weights.insert(param.name.clone(), describe(param, digest, drawn));
        }
        for (name, buffer) in network.buffers() {
            self.tensor(name, buffer)?;
        }
        for (name, bytes) in origin.iter().flat_map(|(_, assets)| &assets.files) {
            self.tensor(&file_key(name), &Tensor::new(&bytes[..], &Device::Cpu)?)?;
        }
        let info = NetworkInfo {
            weights,
            buffers: network.buffers().keys().cloned().collect(),
            lora_alpha: network.lora().map(|lora| lora.alpha),
            origin: origin.map(|(origin, _)| origin),
            lora_dropout: network.lora().map(|lora| lora.dropout).filter(|share| *share > 0.),
            ties: network.ties().into(),
            trained_buffers: network.trained_buffers(),
            drawn,
        };
        self.contents.networks.insert(self.scope.name().into(), info);
        Ok(())
    }
}

fn describe(param: &Param, digest: Option<Digest>, drawn: bool) -> WeightInfo {
    let files = param.layout.file_tensors();
    let is_plain = matches!(&files[..], [only] if only.name == param.name);
    WeightInfo {
        shape: param.layout.shape.dims().into(),
        dtype: dtype_of(param.stored).into(),
        changed: param.is_state(),
        drawn,
        tokens: param.rows_of.as_ref().map_or(Vec::new(), |rows| rows.ids.to_vec()),
        dithered: param.is_dithered(),
        transposed: param.is_transposed,
        digest,
        file_tensors: if is_plain {
            Vec::new()
        } else {
            files.into_iter().map(Into::into).collect()
        },
    }
}

impl Loader<'_> {
    fn network(&mut self, network: &Handle) -> Result<()> {
        let (stored, name) = (self.stored, self.scope.name().to_owned());
        let saved = stored.network(&name).ok_or_else(|| self.lacks(&name))?;
        if let Some(reason) = self.why_another_model(saved, network)? {
            return Err(Error::Checkpoint(format!(
                "`{name}` in {} is another model: {reason}",
                stored.name()
            )));
        }
        if let Some((was, is)) = saved.lora_alpha.zip(network.lora().map(|lora| lora.alpha))
            && was as f32 != is as f32
        {
            self.warnings.push(format!("the LoRA alpha of `{name}` was {was} and is {is}"));
        }
        // A checkpoint that does not say which weights were dithered shows it by the digest of its origin.
        let own = self.provenance.origins.get(&identity(network)).and_then(|start| start.dithered);
        let is_dithered_alike =
            own.is_some() && own == saved.origin.as_ref().map(|origin| origin.digest);
        network.forget_gathered()?;
        for param in network.params() {
            if saved.weights[&param.name].digest.is_none() {
                let (key, layout) = (self.scope.key(&param.name), &*param.layout);
                let shard = self.read(key, Some(layout), Some(layout.shape.dims()))?;
                param.fill(0, &shard.flatten_all()?)?;
                param.mark_changed();
                if !is_dithered_alike {
                    param.dithered.store(saved.weights[&param.name].dithered, Ordering::Relaxed);
                }
            }
        }
        for (name, buffer) in network.buffers() {
            overwrite(buffer, &self.read(self.scope.key(name), None, Some(buffer.dims()))?)?;
        }
        for name in saved.origin.iter().flat_map(|origin| &origin.files) {
            self.mark_used(self.scope.key(&file_key(name)));
        }
        Ok(())
    }

    fn why_another_model(&mut self, saved: &NetworkInfo, ours: &Handle) -> Result<Option<String>> {
        if let Some(reason) = compare_tensors(saved, ours) {
            return Ok(Some(reason));
        }
        let origins = saved.origin.as_ref().zip(self.provenance.origins.get(&identity(ours)));
        if let Some(reason) = origins.and_then(|(saved, ours)| compare_origins(saved, ours)) {
            return Ok(Some(reason));
        }
        let is_left_out = |param: &&Param| saved.weights[&param.name].digest.is_some();
        let left_out: Vec<&Param> = ours.params().iter().filter(is_left_out).collect();
        let mut digests = self.provenance.digests(ours, &left_out)?;
        digests.retain(|name, digest| saved.weights[name].digest != Some(*digest));
        let others: Vec<&String> = digests.keys().collect();
        Ok((!others.is_empty())
            .then(|| format!("its frozen weights had other values: {}", some_of(&others))))
    }
}

fn compare_tensors(saved: &NetworkInfo, ours: &Handle) -> Option<String> {
    let shapes: BTreeMap<_, _> =
        ours.params().iter().map(|param| (&param.name, param.layout.shape.dims())).collect();
    let mut missing: Vec<&String> =
        shapes.keys().copied().filter(|name| !saved.weights.contains_key(*name)).collect();
    missing.extend(ours.buffers().keys().filter(|name| !saved.buffers.contains(name)));
    if !missing.is_empty() {
        return Some(format!("it lacks {}", some_of(&missing)));
    }
    let mut extra: Vec<&String> =
        saved.weights.keys().filter(|name| !shapes.contains_key(name)).collect();
    extra.extend(saved.buffers.iter().filter(|name| !ours.buffers().contains_key(*name)));
    if !extra.is_empty() {
        return Some(format!("it also has {}", some_of(&extra)));
    }
    for param in ours.params() {
        let was = &saved.weights[&param.name].tokens;
        if let Some(rows) = param.rows_of.as_ref().filter(|rows| *rows.ids != **was) {
            return Some(format!("it trains the tokens {was:?}, not {:?}", rows.ids));
        }
    }
    let (name, shape) =
        shapes.iter().find(|(name, shape)| saved.weights[**name].shape != **shape)?;
    Some(format!("its `{name}` is {:?}, not {shape:?}", saved.weights[*name].shape))
}

fn compare_origins(
    saved: &Origin,
    RunStart { origin: ours, dithered, .. }: &RunStart,
) -> Option<String> {
    let configs = saved.config.as_ref().zip(ours.config.as_ref());
    let changes = configs.map(|(saved, ours)| config_changes(saved, ours));
    if let Some(changes) = changes.filter(|changes| !changes.is_empty()) {
        return Some(format!("in config.json, {}", some_of(&changes)));
    }
    (saved.digest != ours.digest && Some(saved.digest) != *dithered).then(|| {
        format!("its run started from {}, with other weights than {} has", saved.name, ours.name)
    })
}

/// Sets a tensor in place, so that the model that holds it sees the change.
pub fn overwrite(tensor: &Tensor, values: &Tensor) -> Result<()> {
    if tensor.elem_count() > 0 {
        let values = values.to_dtype(tensor.dtype())?.to_device(tensor.device())?;
        tensor.detach().flatten_all()?.slice_set(&values.flatten_all()?, 0, 0)?;
    }
    Ok(())
}
