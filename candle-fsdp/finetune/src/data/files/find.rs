//! From the files, folders and globs that the user names to a list of files.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fsdp::warn;
use glob::{MatchOptions, Pattern};

use super::DataFile;
use crate::data::source::{DataSource, cannot_train_on};

/// The stems of the files that describe a data set on the Hub, and are not part of it.
const DESCRIPTIONS: [&str; 6] =
    ["readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"];
/// The words by which the names of files and folders tell a data set's splits.
const TRAINING: [&str; 2] = ["train", "training"];
const VALIDATION: [&str; 5] = ["validation", "valid", "val", "dev", "eval"];
const TEST: [&str; 1] = ["test"];

/// The files of the source's paths, in order. Only rank 0 calls it.
pub fn find(source: &DataSource) -> Result<Vec<DataFile>> {
    let real = |file: &DataFile| file.path.canonicalize().ok();
    // The validation data's errors and warnings come when it is opened.
    let validation = DataSource::validation(source.args, source.model(), source.world());
    let held_out = validation.paths().iter().filter(|_| !source.is_validation());
    let held_out =
        held_out.flat_map(|path| at(path, &validation, &mut Vec::new()).unwrap_or_default());
    let held_out = BTreeSet::from_iter(held_out.filter_map(|file| real(&file)));
    let is_held_out = |file: &DataFile| {
        !held_out.is_empty() && real(file).is_some_and(|path| held_out.contains(&path))
    };

    let (mut files, mut warnings) = (Vec::new(), Vec::new());
    for path in source.paths() {
        files.extend(at(path, source, &mut warnings)?);
    }
    // To validate on all the training data, or on a file that both flags name, is the user's own choice.
    if !files.iter().all(is_held_out) {
        let is_found = |file: &DataFile| !source.paths().contains(&file.path);
        let left_out =
            Vec::from_iter(files.extract_if(.., |file| is_found(file) && is_held_out(file)));
        warnings.extend(left_out.first().map(|first| {
            let (count, first) = (left_out.len(), first.path.display());
            format!("{count} file(s) of --validation-data are not trained on, such as {first}")
        }));
        warnings.extend(
            files
                .iter()
                .find(|file| is_held_out(file))
                .map(|file| format!("{} is both trained and validated on", file.path.display())),
        );
    }
    warnings.iter().for_each(|warning| warn!("{warning}"));
    Ok(files)
}

/// The files that one value of the flag stands for.
fn at(path: &Path, source: &DataSource, warnings: &mut Vec<String>) -> Result<Vec<DataFile>> {
    let found = if !path.exists() && path.to_string_lossy().contains(['*', '?', '[']) {
        matches(path, source).and_then(|paths| usable(paths, warnings))
    } else if path.is_dir() {
        in_folder(path, source, warnings)
    } else {
        path.metadata().with_context(|| cannot_train_on(path))?;
        return Ok(vec![DataFile::new(path)?]);
    };
    found.with_context(|| cannot_train_on(path))
}

fn matches(pattern: &Path, source: &DataSource) -> Result<Vec<PathBuf>> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let pattern = pattern.to_string_lossy();
    for (flag, log) in source.args.logs() {
        let [pattern, log] = [Path::new(&*pattern), log].map(std::path::absolute);
        let (pattern, log) = (Pattern::new(&pattern?.to_string_lossy())?, log?);
        let by_parts = MatchOptions { require_literal_separator: true, ..options };
        ensure!(
            !pattern.matches_path_with(&log, by_parts),
            "{flag} {} would match it too; choose another name",
            log.display()
        );
    }
    let found = glob::glob_with(&pattern, options)?.collect::<Result<Vec<_>, _>>()?;
    ensure!(!found.is_empty(), "no file has that name, and none matches it as a pattern");
    source.files_under(&found)
}

/// A folder that has a split for training beside others gives only the split that the flag asks for.
fn in_folder(
    folder: &Path,
    source: &DataSource,
    warnings: &mut Vec<String>,
) -> Result<Vec<DataFile>> {
    let files = usable(source.files_under(&[folder.into()])?, warnings)?;
    let is_of = |file: &DataFile, split: &[&str]| {
        let name = file.path.strip_prefix(folder).unwrap_or(&file.path).to_string_lossy();
        name.to_lowercase().split(|c: char| !c.is_alphabetic()).any(|word| split.contains(&word))
    };
    let has = |split: &[&str]| files.iter().any(|file| is_of(file, split));
    if !has(&TRAINING) || !(has(&VALIDATION) || has(&TEST)) {
        return Ok(files);
    }
    let held_out: &[&str] = if has(&VALIDATION) { &VALIDATION } else { &TEST };
    let is_taken = |file: &DataFile| match source.is_validation() {
        true => is_of(file, held_out),
        false => is_of(file, &TRAINING) || !(is_of(file, &VALIDATION) || is_of(file, &TEST)),
    };
    let (taken, others): (Vec<_>, Vec<_>) = files.into_iter().partition(is_taken);
    if let Some(first) = others.first() {
        let (count, first) = (others.len(), first.path.display());
        warnings.push(format!("{count} file(s) of another split are left out, such as {first}"));
    }
    Ok(taken)
}

/// The files that hold data. Any other that does not describe the data set gets a warning.
fn usable(mut paths: Vec<PathBuf>, warnings: &mut Vec<String>) -> Result<Vec<DataFile>> {
    paths.retain(|path| {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
        !DESCRIPTIONS.contains(&&*stem)
    });
    let files = Vec::from_iter(paths.iter().filter_map(|path| DataFile::new(path).ok()));
    if let Some(cause) = paths.iter().find_map(|path| DataFile::new(path).err()) {
        ensure!(!files.is_empty(), cause);
        warnings.push(format!("{} file(s) are left out, since {cause}", paths.len() - files.len()));
    }
    ensure!(!files.is_empty(), "it has no file of data");
    Ok(files)
}
