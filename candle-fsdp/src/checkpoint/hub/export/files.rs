//! Writing the files of an export in a scratch folder.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use candle_core::Tensor;
use safetensors::Dtype;
use serde_json::{Map, json};

use super::Destination;
use super::card::{self, CARD};
use super::plan::{Content, FileSet, Item, Plan, json_file};
use super::publish::Staged;
use crate::checkpoint::format::{FileTensor, safetensors_header, with_bytes};
use crate::checkpoint::fs::{Lock, Scratch, make_folder, write_synced};
use crate::checkpoint::state::ForeignTensor;
use crate::error::{Error, Result};
use crate::load::file_names::EXTENSION;

/// One safetensors file.
pub(super) struct Part<'a> {
    pub name: String,
    set: &'a FileSet,
    tensors: Vec<(Dtype, &'a FileTensor)>,
}

fn bytes_of((dtype, tensor): &(Dtype, &FileTensor)) -> u64 {
    (tensor.len() * dtype.bitsize() / 8) as u64
}

impl<'a> Part<'a> {
    /// The files that `set` is split into.
    pub fn all(set: &'a FileSet) -> Vec<Self> {
        let (mut groups, mut filled): (Vec<Vec<_>>, u64) = (Vec::new(), 0);
        for item in &set.items {
            for tensor in item.outputs.iter().map(|tensor| (item.dtype, tensor)) {
                filled += bytes_of(&tensor);
                match groups.last_mut() {
                    Some(last) if filled <= set.max_file_size => last.push(tensor),
                    _ => {
                        filled = bytes_of(&tensor);
                        groups.push(vec![tensor]);
                    }
                }
            }
        }
        let (stem, count) = (set.file_name.trim_end_matches(EXTENSION), groups.len());
        let name = |number: usize| match count {
            1 => set.file_name.clone(),
            _ => format!("{stem}-{number:05}-of-{count:05}{EXTENSION}"),
        };
        (1..)
            .zip(groups)
            .map(|(number, tensors)| Self { name: name(number), set, tensors })
            .collect()
    }

    /// The size of the file's tensors, without its header.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(bytes_of).sum()
    }

    pub fn header(&self) -> Result<Vec<u8>> {
        let infos = self
            .tensors
            .iter()
            .map(|(dtype, tensor)| (tensor.name.clone(), *dtype, tensor.shape.clone()));
        Ok(safetensors_header(infos, self.set.metadata.clone())?)
    }
}

/// An export that is being written, item by item.
pub(super) struct Output<'a> {
    to: &'a Destination,
    plan: &'a Plan,
    scratch: Scratch,
    /// This lock must be dropped after the scratch folder that it protects.
    _in_use: Option<Lock>,
    parts: Vec<Part<'a>>,
    /// How many of the `parts` have been created.
    started: usize,
    /// The last file that was started, and how many tensors it still lacks.
    open: Option<(File, PathBuf, usize)>,
}

impl<'a> Output<'a> {
    pub fn new(to: &'a Destination, plan: &'a Plan) -> Result<Self> {
        // The folder may have been removed during the run.
        make_folder(&to.folder, "a model")?;
        let (_in_use, parts) =
            (Lock::for_export(&to.folder), plan.sets.iter().flat_map(Part::all).collect());
        Ok(Self {
            to,
            plan,
            scratch: Scratch::new(&to.folder)?,
            _in_use,
            parts,
            started: 0,
            open: None,
        })
    }

    /// Computes and writes `item`. Items must come in the plan's order.
    pub fn write(mut self, item: &Item, inputs: &[Tensor]) -> Result<Self> {
        let whole = item.compute(inputs)?;
        for tensor in &item.outputs {
            let (mut file, path, lacking) =
                self.open.take().map_or_else(|| self.start_next(), Ok)?;
            let written = match (&whole, &item.content) {
                (Some(whole), _) => {
                    with_bytes(&whole.narrow(0, tensor.start, tensor.len())?, |bytes| {
                        file.write_all(bytes)
                    })?
                }
                (_, Content::Copied(from)) => {
                    copy(from, bytes_of(&(item.dtype, tensor)), &mut file)
                }
                _ => return Err(candle_core::Error::UnwrapNone.into()),
            };
            written
                .and_then(|()| if lacking == 1 { file.sync_all() } else { Ok(()) })
                .map_err(Error::io(&path))?;
            self.open = (lacking > 1).then_some((file, path, lacking - 1));
        }
        Ok(self)
    }

    fn start_next(&mut self) -> Result<(File, PathBuf, usize)> {
        let part = &self.parts[self.started];
        let path = self.scratch.0.join(&part.name);
        let mut file = File::create_new(&path).map_err(Error::io(&path))?;
        file.write_all(&part.header()?).map_err(Error::io(&path))?;
        self.started += 1;
        Ok((file, path, part.tensors.len()))
    }

    pub fn publish(self) -> Result<()> {
        let Self { to, plan, scratch: Scratch(scratch), parts, .. } = &self;
        let indices = Vec::from_iter(plan.sets.iter().filter_map(index));
        // A README that the user wrote stays as it is.
        let has_own_card = to.folder.join(CARD).exists() && !card::is_ours(&to.folder);
        let card = plan.card.iter().filter(|_| !has_own_card);
        let small_files = || plan.small_files.iter().chain(card.clone());
        for (name, bytes) in small_files().chain(&indices) {
            let path = scratch.join(name);
            make_folder(path.parent().unwrap_or(scratch), "a model")?;
            write_synced(&path, bytes)?;
        }
        let weights =
            parts.iter().map(|part| &part.name).chain(indices.iter().map(|(name, _)| name));
        let small = small_files().map(|(name, _)| name).collect();
        Staged { to, plan, scratch, small, weights: weights.collect() }.publish()
    }
}

fn copy(from: &ForeignTensor, len: u64, to: &mut File) -> std::io::Result<()> {
    const PIECE: u64 = 4 << 20;
    let unseen = || {
        std::io::Error::other(format!("this rank cannot open the file that has `{}`", from.name))
    };
    let file = from.file.as_ref().ok_or_else(unseen)?;
    for start in (0..len).step_by(PIECE as usize) {
        let mut bytes = vec![0; PIECE.min(len - start) as usize];
        file.read_exact_at(&mut bytes, from.offset + start)?;
        to.write_all(&bytes)?;
    }
    Ok(())
}

/// The name and bytes of a set's index. Only a set that is split has one.
fn index(set: &FileSet) -> Option<(String, Vec<u8>)> {
    let parts = Some(Part::all(set)).filter(|parts| parts.len() > 1)?;
    let total: u64 = parts.iter().map(Part::bytes).sum();
    let mut weight_map: Map<_, _> = (parts.iter())
        .flat_map(|part| {
            part.tensors.iter().map(|(_, tensor)| (tensor.name.clone(), json!(part.name)))
        })
        .collect();
    weight_map.sort_keys();
    let fields = [("metadata", json!({"total_size": total})), ("weight_map", weight_map.into())];
    let fields = fields.into_iter().map(|(key, value)| (key.into(), value)).collect();
    Some(json_file(&format!("{}.index.json", set.file_name), fields))
}
