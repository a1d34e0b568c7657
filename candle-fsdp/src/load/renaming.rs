//! Files whose tensors have other names than the model asks for.

use serde::{Deserialize, Serialize};

use super::{Variant, wrappers};

/// A two-way table between the names in a model's files and those that its constructor asks for.
///
/// A rule replaces the leading parts of a dotted name, and `*` in it is a number that is kept. The
/// first rule that fits is used, and a name that none fits stays as it is.
///
/// ```
/// // The files' `net.h.12.fc.bias` is the model's `layers.12.up.bias`. Their `vae.bias` is left alone.
/// let names = candle_fsdp::Renaming::new([("h.*.fc", "layers.*.up")]).prefix("net.");
/// # assert_eq!(names.in_model("net.h.12.fc.bias").unwrap(), "layers.12.up.bias");
/// # assert_eq!(names.in_files("layers.12.up.bias"), "net.h.12.fc.bias");
/// # assert_eq!(names.in_files("layers.12.upper"), "net.layers.12.upper");
/// # assert_eq!(names.in_model("vae.bias"), None);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Renaming {
    prefix: String,
    rules: Vec<(String, String)>,
}

impl Renaming {
    /// Each rule is a name in the files and the same in the model, with as many `*` in both.
    pub fn new<S: Into<String>>(rules: impl IntoIterator<Item = (S, S)>) -> Self {
        let rules = rules.into_iter().map(|(files, model)| (files.into(), model.into()));
        Self { prefix: String::new(), rules: rules.collect() }
    }

    /// Says that the files have `prefix` before every name. Tensors without it are another model's.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// The model's name for a tensor of the files; `None` if it lacks the prefix.
    #[doc(hidden)]
    pub fn in_model(&self, name: &str) -> Option<String> {
        let name = name.strip_prefix(&self.prefix)?;
        let renamed = self.rules.iter().find_map(|(files, model)| replace(name, files, model));
        Some(renamed.unwrap_or_else(|| name.into()))
    }

    /// The files' name for a tensor of the model.
    #[doc(hidden)]
    pub fn in_files(&self, name: &str) -> String {
        let renamed = self.rules.iter().find_map(|(files, model)| replace(name, model, files));
        format!("{}{}", self.prefix, renamed.as_deref().unwrap_or(name))
    }

    /// Whether the files may hold other models too.
    pub(crate) fn has_prefix(&self) -> bool {
        !self.prefix.is_empty()
    }

    /// Whether a rule or the prefix has a PyTorch wrapper's name in it, which must then not be
    /// stripped.
    pub(super) fn mentions_wrappers(&self) -> bool {
        self.rules
            .iter()
            .map(|(files, _)| files)
            .chain([&self.prefix])
            .any(|text| wrappers::appear_in(text))
    }

    /// The model's name for a layer that is spelled with `_` in place of each dot, as kohya does.
    /// The layer must be one that a rule names, on either side.
    pub(crate) fn in_model_underscored(&self, name: &str) -> Option<String> {
        let mut sides =
            self.rules.iter().flat_map(|(files, model)| [(files, model), (model, model)]);
        sides.find_map(|(side, model)| replace(name, &side.replace('.', "_"), model))
    }
}

fn replace(name: &str, from: &str, to: &str) -> Option<String> {
    let (mut from, mut to) = (from.split('*'), to.split('*'));
    let (mut rest, mut renamed) = (name.strip_prefix(from.next()?)?, to.next()?.to_owned());
    for text in from {
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let (number, after) = rest.split_at(digits);
        rest = after.strip_prefix(text).filter(|_| digits > 0)?;
        renamed.extend([number, to.next()?]);
    }
    (rest.is_empty() || rest.starts_with('.')).then(|| renamed + rest)
}

/// How a model's files are named where that is not the Hub's usual way. Checkpoints store it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Naming {
    /// The name of the weights' file, if it is none of the usual ones.
    pub file: Option<String>,
    pub weights: Renaming,
    /// ComfyUI's names for the layers, if this is a diffusion model that it knows.
    pub comfyui: Option<Renaming>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variant: Option<Variant>,
}

impl Naming {
    pub fn renames(&self) -> bool {
        self.comfyui.is_some() || self.weights != Renaming::default()
    }

    pub fn is_usual(&self) -> bool {
        *self == Self::default()
    }
}
