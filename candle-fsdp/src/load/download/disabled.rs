//! Takes the place of this folder in a build without the feature `hub`.

use std::path::PathBuf;

use crate::error::{Error, Result};

/// No repository can be opened, so this type has no values.
pub(super) enum Repository {}

impl Repository {
    pub fn open(id: &str, _revision: Option<String>, _token: Option<String>) -> Result<Self> {
        Err(Error::Load(format!(
            "`{id}` is taken for a Hub id, but candle-fsdp was built without its feature `hub`: \
             turn that on, or give the path of a folder that has the model"
        )))
    }

    pub fn offline(&self) -> Option<&str> {
        match *self {}
    }

    pub fn snapshot(&self) -> Option<PathBuf> {
        match *self {}
    }

    pub fn fetch(&self, _name: &str) -> Result<Option<PathBuf>> {
        match *self {}
    }
}
