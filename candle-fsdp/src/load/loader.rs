//! Where each of a model's tensors gets its values: from the checkpoint, the init callback or the seed.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::Ordering;

use candle_core::{Shape, Tensor};
use candle_fsdp_kernels::Code;
use candle_nn::Init;

use super::catalog::Catalog;
use super::dither;
use super::options::{Compute, Initial, Options, Strictness};
use super::seeded::Drawn;
use super::stored::StoredTensor;
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::memory::{Float, finish_digests, start_digest_of_runs};
use crate::shard::{LoadReport, ModelSpec, Param, WeightSource};

pub(super) struct Loader {
    /// The stored tensors; `None` for a model from a seed.
    pub catalog: Option<Catalog>,
    pub options: Options,
    pub all: Group,
}

enum Values<'a> {
    Stored(StoredTensor<'a>),
    Drawn(Box<Drawn>),
    Computed(Compute),
}

impl Loader {
    /// Finds a tensor's values. If neither the checkpoint nor the init callback has them, an
    /// `optional` tensor is drawn as `hint` says, and any other is an error.
    fn values(&self, name: &str, shape: &Shape, hint: Init, optional: bool) -> Result<Values<'_>> {
        if let Some(stored) = self.find(name, shape)? {
            return Ok(Values::Stored(stored));
        }
        let drawn =
            |init| Ok(Values::Drawn(Drawn::new(self.options.seed, name, shape, init)?.into()));
        match (self.initial(name, shape), &self.catalog) {
            (None, Some(catalog)) if !optional => catalog.get(name, shape).map(Values::Stored),
            (None | Some(Initial::Hinted), _) => drawn(hint),
            (Some(Initial::Drawn(init)), _) => drawn(init),
            (Some(Initial::Computed(compute)), _) => Ok(Values::Computed(compute)),
            (Some(Initial::CopyOf(original)), Some(catalog)) => {
                let blame =
                    |cause| Error::Load(format!("`{name}` is to start as a copy, but {cause}"));
                catalog.get(&original, shape).map(Values::Stored).map_err(blame)
            }
            (Some(Initial::CopyOf(original)), None) => Err(Error::Invalid(format!(
                "`{name}` is to start as a copy of `{original}`, but a model from a seed has no checkpoint"
            ))),
        }
    }

    fn find(&self, name: &str, shape: &Shape) -> Result<Option<StoredTensor<'_>>> {
        let catalog = self.catalog.as_ref().filter(|_| !self.is_mismatched(name, shape));
        catalog.map_or(Ok(None), |catalog| catalog.find(name, shape))
    }

    /// Whether a tensor is stored in another shape, and may therefore start afresh.
    fn is_mismatched(&self, name: &str, shape: &Shape) -> bool {
        let is_other = |catalog: &Catalog| {
            let mut parts = catalog.parts_of(name, shape).into_iter();
            parts.any(|part| {
                catalog
                    .entries
                    .get(&part.name)
                    .is_some_and(|entry| !catalog.fits(entry, &part.shape))
            })
        };
        self.options.may_mismatch.matches(name) && self.catalog.as_ref().is_some_and(is_other)
    }

    fn initial(&self, name: &str, shape: &Shape) -> Option<Initial> {
        self.options.init.as_ref()?(name, shape)
    }

    fn may_be_drawn(&self, weight: &str) -> bool {
        self.options.strictness == Strictness::NonStrict
            || self.options.may_mismatch.matches(weight)
    }

    /// Runs `compute` on rank 0, and returns a catalog of that one tensor.
    fn compute(&self, name: &str, shape: &Shape, compute: Compute) -> Result<Catalog> {
        Catalog::in_memory("what the init callback computed", &self.all, || {
            let tensor =
                compute(shape).map_err(|error| error.context(format!("computing `{name}`")))?;
            Ok(HashMap::from([(name.into(), tensor)]))
        })
    }

    /// Compares the names of the model and the checkpoint, and fails or warns as the options say.
    pub fn report(&self, spec: &ModelSpec) -> Result<LoadReport> {
        let Some(catalog) = &self.catalog else { return Ok(LoadReport::default()) };
        let mut unexpected: BTreeSet<&String> = catalog.entries.keys().collect();
        let names = Vec::from_iter(spec.tensors().map(|(name, ..)| &**name));
        if let Some(pattern) = self.options.may_mismatch.idle(&names) {
            return Err(Error::Invalid(format!(
                "the pattern `{pattern}` of ignore_mismatched_sizes matches nothing; it must cover a whole name"
            )));
        }
        let (mut missing, mut mismatched, mut drawn_afresh) = (Vec::new(), Vec::new(), Vec::new());
        for (name, shape, is_new) in spec.tensors() {
            let mut sources = vec![name.clone()];
            if self.find(name, shape)?.is_none() && !is_new {
                let kind =
                    if self.is_mismatched(name, shape) { &mut mismatched } else { &mut missing };
                kind.push(name.clone());
                match self.initial(name, shape) {
                    None => drawn_afresh.push(name),
                    Some(Initial::CopyOf(original)) => sources.push(original),
                    Some(_) => {}
                }
            }
            for part in sources.iter().flat_map(|source| catalog.parts_of(source, shape)) {
                unexpected.remove(&part.name);
            }
        }
        mismatched.sort();
        missing.sort();
        let tied_duplicates = catalog.tied_duplicates();
        unexpected.retain(|name| !tied_duplicates.contains(name));
        let (source, unexpected) = (&catalog.name, Vec::from_iter(unexpected.into_iter().cloned()));
        if !missing.is_empty() && unexpected.len() == catalog.entries.len() {
            return Err(Error::Load(format!(
                "{source} has none of the model's tensors, such as `{}`; a prefix may be needed for its own: {}",
                missing[0],
                some_of(&unexpected)
            )));
        }
        let unknown =
            Vec::from_iter(unexpected.iter().filter(|name| !self.options.leftovers.matches(name)));
        let unused =
            format!("{source} has tensors that the model does not use: {}", some_of(&unknown));
        if !unknown.is_empty() && self.options.strictness == Strictness::Strict {
            let cause = format!("{unused}. Check its config; `strictness` can leave them out");
            return Err(Error::argument("strictness", cause));
        }
        if !unknown.is_empty() && self.all.rank() == 0 {
            crate::warn!("{unused}");
        }
        if !drawn_afresh.is_empty() && self.all.rank() == 0 {
            let or_differs = if mismatched.is_empty() { "" } else { " in the model's shapes" };
            crate::warn!(
                "{source} lacks weights{or_differs}, which are drawn afresh: {}",
                some_of(&drawn_afresh)
            );
        }
        Ok(LoadReport { missing, unexpected, mismatched })
    }

    /// Fills this rank's shard of every weight, in the order of the files.
    pub fn fill(&self, params: &[Param]) -> Result<()> {
        let values = |param: &Param| {
            self.values(
                &param.name,
                &param.layout.shape,
                param.init,
                param.is_new || self.may_be_drawn(&param.name),
            )
        };
        let mut order =
            params.iter().map(|param| Ok((values(param)?, param))).collect::<Result<Vec<_>>>()?;
        order.sort_by_key(|(values, _)| match values {
            Values::Stored(stored) => Some(stored.location()),
            _ => None,
        });
        let dithers = |values: &Values, param: &Param| {
            let Values::Stored(stored) = values else { return false };
            self.options.dither != Some(false)
                && stored.float().is_ok_and(|float| dither::applies(param, float))
        };
        if self.options.dither == Some(true)
            && !order.iter().any(|(values, param)| dithers(values, param))
        {
            return Err(Error::Invalid(
                "dither is for weights that are stored in bf16, computed in bf16 and trained, but there are none".into(),
            ));
        }
        for (values, param) in order {
            let (layout, dithers) = (&*param.layout, dithers(&values, param));
            param.dithered.store(dithers, Ordering::Relaxed);
            param.drawn.store(!matches!(values, Values::Stored(_)), Ordering::Relaxed);
            // With the file's own scales, rounding its values gives its own codes again.
            let scales = match &values {
                Values::Stored(stored) if param.code.is_some() && param.code == stored.code() => {
                    Some(stored.scales(&self.all)?)
                }
                _ => None,
            };
            let scale_at = |at: usize| scales.as_ref().map(|(scales, run)| scales[at / run]);
            let write = |start, values: &Tensor| {
                if let Some(digest) = &param.digest_of_file {
                    let runs = layout.own_region().part(start..start + values.elem_count()).runs();
                    let term = finish_digests(&[start_digest_of_runs(values, runs)?])?[0];
                    digest.fetch_add(term, Ordering::Relaxed);
                }
                match dithers {
                    true => param
                        .fill(start, &dither::dithered(param, self.options.seed, start, values)?),
                    false => param.fill_with_scales(start, values, scale_at),
                }
            };

            match values {
                Values::Stored(stored) => stored.fill(layout, self.options.shared_disk, write)?,
                Values::Drawn(drawn) => drawn.fill(layout, write)?,
                Values::Computed(compute) => {
                    let catalog = self.compute(&param.name, &layout.shape, compute)?;
                    let stored = catalog.get(&param.name, &layout.shape)?;
                    stored.float().and_then(|_| stored.fill(layout, false, write))?;
                }
            }
        }
        Ok(())
    }
}

impl WeightSource for Loader {
    fn shape_of(&self, name: &str) -> Option<Shape> {
        let catalog = self.catalog.as_ref()?;
        Some(Shape::from_dims(&catalog.entries[&catalog.key(name)?].shape))
    }

    fn tie(&self, first: &str, second: &str) -> candle_core::Result<bool> {
        Ok(self
            .catalog
            .as_ref()
            .map_or(Ok(true), |catalog| catalog.tie(first, second, &self.all))?)
    }

    fn check(&self, name: &str, shape: &Shape) -> candle_core::Result<Float> {
        match self.values(name, shape, Init::default(), self.may_be_drawn(name))? {
            Values::Stored(stored) => Ok(stored.float()?),
            _ => Ok(Float::F32),
        }
    }

    fn code_of(&self, name: &str, shape: &Shape) -> candle_core::Result<Option<Code>> {
        Ok(self.find(name, shape)?.and_then(|stored| stored.code()))
    }

    /// A buffer is never optional: the hint for a table of constants is zeros, which would be
    /// silently wrong.
    fn buffer(&self, name: &str, shape: &Shape, hint: Init) -> candle_core::Result<Tensor> {
        Ok(match self.values(name, shape, hint, false)? {
            Values::Stored(stored) => stored.broadcast(shape, &self.all)?,
            Values::Drawn(drawn) => drawn.whole(shape)?,
            Values::Computed(compute) => {
                self.compute(name, shape, compute)?.get(name, shape)?.broadcast(shape, &self.all)?
            }
        })
    }
}
