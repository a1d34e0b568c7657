//! The tree of units and layers that a constructor builds.

use std::sync::{Arc, Weak};

use super::Experts;
use super::config::ModuleInfo;
use super::unit::Slot;

/// The name of the unit that is the whole model.
pub(super) const ROOT: &str = "root";

pub(super) struct Module {
    pub name: String,
    pub type_name: &'static str,
    /// The root is its own.
    pub parent: usize,
    /// One of `nn`'s layers, not a `Unit`.
    pub is_layer: bool,
    /// What it asked for outside its children. A weight that two modules have is tied.
    pub weights: Vec<usize>,
    /// Whether it asked for an ignored weight that trains.
    pub has_variable: bool,
    pub experts: Option<Weak<dyn Experts>>,
    pub binding: Slot,
}

/// The root comes first, and each module is followed by its descendants.
pub(super) struct Modules {
    pub all: Vec<Module>,
    /// The one whose constructor is running.
    open: usize,
}

impl Modules {
    pub fn new() -> Self {
        let mut modules = Self { all: Vec::new(), open: 0 };
        modules.add(ROOT.into(), "", false, Vec::new());
        modules
    }

    pub fn current(&mut self) -> &mut Module {
        &mut self.all[self.open]
    }

    /// Starts a unit, whose place is returned.
    pub fn open<M>(&mut self, name: String) -> usize {
        let path = std::any::type_name::<M>().split('<').next().unwrap_or_default();
        self.open = self.add(name, path.rsplit("::").next().unwrap_or_default(), false, Vec::new());
        self.open
    }

    pub fn close(&mut self) {
        // A unit that is nothing but a layer stands for it: its body may use the layer's weights directly.
        let is_a_layer = matches!(&self.all[self.open..], [unit, layer] if layer.is_layer && layer.type_name == unit.type_name);
        if is_a_layer && let Some(layer) = self.all.pop() {
            self.current().weights.extend(layer.weights);
        }
        self.open = self.current().parent;
    }

    /// Adds a layer that takes `weights` over from the module that has just asked for them.
    pub fn add_layer(
        &mut self,
        name: String,
        type_name: &'static str,
        weights: Vec<usize>,
    ) -> &Module {
        let asked = &mut self.current().weights;
        for weight in &weights {
            if let Some(at) = asked.iter().rposition(|asked| asked == weight) {
                asked.remove(at);
            }
        }
        let at = self.add(name, type_name, true, weights);
        &self.all[at]
    }

    pub fn is_in_a_block(&self) -> bool {
        self.lineage(self.open).any(|at| self.all[at].info(0, 0).is_block())
    }

    /// A module and those around it, from the inside out.
    pub fn lineage(&self, module: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(module), |at| (*at > 0).then(|| self.all[*at].parent))
    }

    fn add(
        &mut self,
        name: String,
        type_name: &'static str,
        is_layer: bool,
        weights: Vec<usize>,
    ) -> usize {
        let (parent, binding) = (self.open, Arc::default());
        self.all.push(Module {
            name,
            type_name,
            parent,
            is_layer,
            weights,
            has_variable: false,
            experts: None,
            binding,
        });
        self.all.len() - 1
    }
}

impl Module {
    pub fn info(&self, own_parameters: usize, unclaimed_parameters: usize) -> ModuleInfo<'_> {
        ModuleInfo {
            name: &self.name,
            type_name: self.type_name,
            own_parameters,
            unclaimed_parameters,
        }
    }
}
