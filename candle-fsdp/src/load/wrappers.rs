//! Names that were saved from under a wrapper, such as `torch.compile` or DDP.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

/// PyTorch's wrappers put these before the names of whatever they wrap, which may be each block.
const INNER: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// DDP's. A model may have a part of this name itself, so it counts only before every name.
const OUTER: &str = "module.";

/// How the names that a model asks for lead to those of a catalog.
#[derive(Default)]
pub(super) struct Lookup {
    /// What was taken from the front of every name.
    stripped: String,
    /// What any other wrapper left before every name. The first name that is found settles it.
    outer: OnceLock<String>,
    /// For a tied weight, the other name that it may be stored under.
    pub tied: Mutex<BTreeMap<String, String>>,
}

impl Lookup {
    pub fn unwrapping<'a>(names: impl Iterator<Item = &'a String>) -> Self {
        let (names, mut stripped) =
            (Vec::from_iter(names.map(|name| without_inner(name))), String::new());
        while !names.is_empty()
            && names.iter().all(|name| name[stripped.len()..].starts_with(OUTER))
        {
            stripped += OUTER;
        }
        Self { stripped, ..Self::default() }
    }

    pub fn unwrapped(&self, name: &str) -> String {
        let name = without_inner(name);
        name.strip_prefix(&self.stripped).unwrap_or(&name).into()
    }

    /// The key among `entries` of what a model calls `name`.
    pub fn key<T>(&self, name: &str, entries: &BTreeMap<String, T>) -> Option<String> {
        let other = self.tied.lock().get(name).cloned();
        [Some(name), other.as_deref()]
            .into_iter()
            .flatten()
            .find_map(|name| self.own_key(name, entries))
    }

    pub fn own_key<T>(&self, name: &str, entries: &BTreeMap<String, T>) -> Option<String> {
        let under = |outer: &str| {
            let keys = [format!("{outer}{name}"), format!("{outer}{}", self.unwrapped(name))];
            keys.into_iter().find(|key| entries.contains_key(key))
        };
        if let Some(outer) = self.outer.get() {
            return under(outer);
        }
        // In sorted keys, what the first and the last start with, all do.
        let (first, last) = (entries.keys().next()?, entries.keys().next_back()?);
        let ends = [0]
            .into_iter()
            .chain(first.match_indices('.').filter(|(at, _)| *at > 0).map(|(at, _)| at + 1));
        let mut shared = ends.map(|end| &first[..end]).filter(|outer| last.starts_with(outer));
        shared.find_map(|outer| under(outer).inspect(|_| drop(self.outer.set(outer.into()))))
    }
}

/// Whether a text that a user wrote speaks of wrappers, and so expects them to stay.
pub(super) fn are_in(text: &str) -> bool {
    text.starts_with(OUTER) || without_inner(text) != text
}

fn without_inner(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !INNER.contains(part))).join(".")
}
