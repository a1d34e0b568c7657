//! One of several models that look alike, and must not be taken for each other.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::file_names::CONFIG;
use crate::error::{Error, Result};
use crate::pattern::covers;

/// Says which model some files hold, such as which of Wan 2.2 A14B's two experts. Exports and
/// checkpoints carry it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variant {
    /// What messages call this variant, as in "the high-noise model".
    pub name: String,
    /// Entries for the header of every file that is exported.
    pub marks: BTreeMap<String, String>,
    /// What messages call the other variant.
    pub rival: String,
    /// Patterns for the folders that are named after the other variant. They see a name in lower case,
    /// with `_` before and after each word.
    pub rival_folders: Vec<String>,
}

impl Variant {
    /// Refuses a folder that is meant for both of A14B's experts, or is named after the other variant.
    pub fn check_folder(variant: Option<&Self>, folder: &Path) -> Result<()> {
        let refuse =
            |cause| Err(Error::Invalid(format!("cannot save in {}: {cause}", folder.display())));
        let has = |name: &&str| folder.join(name).join(CONFIG).is_file();
        if let Some(name) = ["high_noise_model", "low_noise_model"].into_iter().find(has) {
            return refuse(format!("it has A14B's {name}/, and each expert needs its own folder"));
        }
        let Some(Self { name, rival, rival_folders, .. }) = variant else { return Ok(()) };
        let real = soft_canonicalize::soft_canonicalize(folder).map_err(Error::io(folder))?;
        let own = real.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let words = format!("_{}_", own.replace(|c: char| !c.is_alphanumeric(), "_"));
        match rival_folders.iter().any(|pattern| covers(pattern, &words)) {
            true => refuse(format!("it is named after {rival}, and this is {name}")),
            false => Ok(()),
        }
    }
}
