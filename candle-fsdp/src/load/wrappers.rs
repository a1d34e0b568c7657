//! Names that were saved from under a wrapper, such as `torch.compile` or DDP.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

/// PyTorch's wrappers put these before the names of whatever they wrap, which may be each block.
const INNER: [&str; 3] = ["_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// DDP's prefix. A model may have a module of this name itself, so it is stripped only if every
/// name has it.
const OUTER: &str = "module.";

/// How the names that a model asks for lead to those of a catalog.
#[derive(Default)]
pub(super) struct Lookup {
    /// What was taken from the front of every name.
    stripped: String,
    /// The prefix that some unknown wrapper left before every name. The first name that is found
    /// settles it.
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

    /// [`Self::key`], without trying a tied weight's other name.
    pub fn own_key<T>(&self, name: &str, entries: &BTreeMap<String, T>) -> Option<String> {
        let under = |outer: &str| {
            let keys = [format!("{outer}{name}"), format!("{outer}{}", self.unwrapped(name))];
            keys.into_iter().find(|key| entries.contains_key(key))
        };
        if let Some(outer) = self.outer.get() {
            return under(outer);
        }
        // The keys are sorted, so a prefix of the first and the last is a prefix of all.
        let (first, last) = (entries.keys().next()?, entries.keys().next_back()?);
        let ends = [0]
            .into_iter()
            .chain(first.match_indices('.').filter(|(at, _)| *at > 0).map(|(at, _)| at + 1));
        let mut shared = ends.map(|end| &first[..end]).filter(|outer| last.starts_with(outer));
        shared.find_map(|outer| under(outer).inspect(|_| drop(self.outer.set(outer.into()))))
    }
}

/// Whether a name that a user wrote has a wrapper's part in it, and so expects those parts to stay.
pub(super) fn appear_in(text: &str) -> bool {
    text.starts_with(OUTER) || without_inner(text) != text
}

fn without_inner(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !INNER.contains(part))).join(".")
}
