//! Putting the files of an export in the place of the old ones.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use super::Destination;
use super::card::{self, CARD};
use super::plan::Plan;
use crate::checkpoint::fs::{make_folder, names_in, rename, rename_aside, sync_folder};
use crate::checkpoint::state::config_changes;
use crate::error::{Error, Result, some_of};
use crate::load::decode_text;
use crate::load::file_names::{
    ADAPTER_CONFIG, CONFIG, TEMPLATES, belongs_to_set, is_weights_file, unsplit_name,
};

/// An export whose files are all complete, in a scratch folder.
pub(super) struct Staged<'a> {
    pub to: &'a Destination,
    pub plan: &'a Plan,
    pub scratch: &'a Path,
    pub small: Vec<&'a String>,
    /// The files of tensors, and then their indices.
    pub weights: Vec<&'a String>,
}

impl Staged<'_> {
    /// Moves the files into the destination. Loaders start from the unsplit file or the index. The
    /// old one goes before any file that it leads to changes, and the new one comes last, so a kill
    /// leaves the old model, the new one or none.
    pub fn publish(self) -> Result<()> {
        let (folder, old) = (&self.to.folder, self.old_names()?);
        let new = Vec::from_iter(self.small_names().chain(self.weights.iter().copied()));
        let (mut aside, replaced) = self.classify_old(&old);
        self.keep_modes(&new, &old)?;

        // If nothing else changes, one rename replaces the model, so the folder is never without one.
        let is_one_rename = self.weights.len() == 1
            && aside.is_empty()
            && self.small_names().all(|name| self.is_there(name));
        for name in replaced.iter().filter(|name| unsplit_name(name).is_none()) {
            if !(is_one_rename && new.contains(name)) {
                remove(&folder.join(name))?;
            }
        }
        if !aside.is_empty() {
            aside.sort_by_key(|name| !is_weights_file(name, None) || unsplit_name(name).is_some());
            let ending =
                rename_aside(&Vec::from_iter(aside.iter().map(|name| folder.join(name))), ".old")?;
            crate::warn!(
                "{} had files of an earlier result, whose names now end in {ending}: {}",
                folder.display(),
                some_of(&aside)
            );
        }
        sync_folder(folder)?;
        for name in &new {
            let path = folder.join(name);
            make_folder(path.parent().unwrap_or(folder), "a model")?;
            rename(&self.scratch.join(name), &path)?;
        }
        sync_folder(folder)?;
        let mut stale = replaced.iter().filter(|name| !new.contains(name));
        stale.try_for_each(|name| remove(&folder.join(name)))?;
        sync_folder(folder)
    }

    fn small_names(&self) -> impl Iterator<Item = &String> {
        self.small.iter().copied()
    }

    fn old_names(&self) -> Result<Vec<String>> {
        let folder = &self.to.folder;
        let mut names = names_in(folder).map_err(Error::io(folder))?;
        let templates = names_in(&folder.join(TEMPLATES)).unwrap_or_default();
        names.extend(templates.iter().map(|name| format!("{TEMPLATES}/{name}")));
        names.retain(|name| !folder.join(name).is_dir());
        names.sort();
        Ok(names)
    }

    /// The `old` files that are set aside, and the old weights that are replaced.
    fn classify_old<'n>(&self, old: &'n [String]) -> (Vec<&'n String>, Vec<&'n String>) {
        let is_small = |name: &String| self.small_names().any(|small| small == name);
        let is_of_a_set =
            |name: &String| self.plan.sets.iter().any(|set| belongs_to_set(name, &set.file_name));
        let (weights, others): (Vec<_>, Vec<_>) = old.iter().partition(|name| is_of_a_set(name));
        let keeps = self.to.keep_earlier || (!self.to.overwrite && self.is_of_another_model());
        let keeps_weights = keeps && !self.weights.iter().all(|name| self.is_there(name));
        let has_result = old.iter().any(|name| is_of_a_set(name) || is_weights_file(name, None));
        let goes_aside = |name: &&String| match is_small(name) {
            true if keeps_weights && has_result => true,
            // The program's own notes on the same weights are not worth keeping twice.
            true => keeps && !self.is_there(name) && !self.plan.notes.contains(name),
            // The card of an adapter goes aside with that adapter.
            false if *name == CARD => {
                (self.plan.conflicts)(ADAPTER_CONFIG) && card::is_ours(&self.to.folder)
            }
            false => (self.plan.conflicts)(name),
        };
        let mut aside = Vec::from_iter(others.into_iter().filter(goes_aside));
        if !keeps_weights {
            return (aside, weights);
        }
        aside.splice(..0, weights);
        (aside, Vec::new())
    }

    fn is_of_another_model(&self) -> bool {
        let [old, new] =
            [&*self.to.folder, self.scratch].map(|folder| std::fs::read(folder.join(CONFIG)).ok());
        // A config that is not UTF-8 counts as an empty one, as one that is not JSON does.
        let [old, new] = [&old, &new].map(|json| Some(decode_text(json.as_ref()?).unwrap_or("")));
        old.zip(new).is_some_and(|(old, new)| !config_changes(old, new).is_empty())
    }

    /// Whether the folder has this new file already, to the byte.
    fn is_there(&self, name: &str) -> bool {
        let compare = || {
            let open = |folder: &Path| {
                File::open(folder.join(name)).map(|file| BufReader::with_capacity(1 << 20, file))
            };
            let (mut old, mut new) = (open(&self.to.folder)?, open(self.scratch)?);
            loop {
                let (one, other) = (old.fill_buf()?, new.fill_buf()?);
                let len = one.len().min(other.len());
                if len == 0 || one[..len] != other[..len] {
                    return std::io::Result::Ok(one.is_empty() && other.is_empty());
                }
                old.consume(len);
                new.consume(len);
            }
        };
        compare().unwrap_or(false)
    }

    /// Gives the new files the old ones' permissions, so that a private model stays private, even
    /// if it is now split in another way.
    fn keep_modes(&self, new: &[&String], old: &[String]) -> Result<()> {
        let is_weights = |name: &&String| {
            name.ends_with(".safetensors") && (is_weights_file(name, None) || new.contains(name))
        };
        for name in new {
            let any_weights =
                || old.iter().find(is_weights).filter(|_| self.weights.contains(name));
            let like = old.iter().find(|old| old == name).or_else(any_weights);
            if let Some(file) = like.and_then(|like| self.to.folder.join(like).metadata().ok()) {
                let path = self.scratch.join(name);
                match std::fs::set_permissions(&path, file.permissions()) {
                    // Some file systems have no modes to set.
                    Err(cause)
                        if !matches!(
                            cause.kind(),
                            ErrorKind::PermissionDenied | ErrorKind::Unsupported
                        ) =>
                    {
                        return Err(Error::io(path)(cause));
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn remove(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io(path)(cause)),
        _ => Ok(()),
    }
}
