//! The tree of units and layers that a constructor builds.

use std::sync::{Arc, OnceLock, Weak};

use candle_core::Tensor;

use crate::shard::config::{ModuleInfo, Policy};
use crate::shard::experts::Experts;
use crate::shard::runtime::BindingSlot;

/// The name of the unit that is the whole model.
pub(crate) const ROOT: &str = "root";

/// A unit, or one of `nn`'s linear and embedding layers.
pub(crate) struct Module {
    pub name: String,
    pub type_name: &'static str,
    /// The module around this one. The root is its own parent.
    pub parent: usize,
    /// Whether it is one of `nn`'s layers, and not a `Unit`.
    pub is_layer: bool,
    /// The weights that it asked for outside its children. A weight that two modules have is tied.
    pub weights: Vec<usize>,
    /// Set if the module is a linear layer.
    pub linear: Option<LinearLayer>,
    /// Whether it asked for an ignored weight that trains.
    pub has_variable: bool,
    pub experts: Option<Weak<dyn Experts>>,
    pub binding: BindingSlot,
}

/// A linear layer that may yet get an adapter.
#[derive(Clone)]
pub(crate) struct LinearLayer {
    /// The layer's weight, `[outputs, inputs]`, which may be a view.
    pub view: Tensor,
    pub weight: usize,
    pub adapter: Arc<OnceLock<Adapter>>,
}

/// The low-rank update of a linear layer: `scale · up · down`.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub down: Tensor,
    pub up: Tensor,
    /// A tensor of one f32 element, on the weights' device.
    pub scale: Tensor,
    pub dropout: f32,
}

/// What a [`crate::Sharder`] has chosen for a module.
#[derive(Clone, Copy, Default)]
pub(crate) struct Role {
    /// `None` unless the module is sharded.
    pub policy: Option<Policy>,
    pub checkpointed: bool,
}

/// All the modules of a model. The root comes first, and each module is followed by its descendants.
pub(crate) struct Modules {
    pub all: Vec<Module>,
    /// The module whose constructor is running.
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

    /// Starts a unit, and returns its index.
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
            self.current().linear = layer.linear;
        }
        self.open = self.current().parent;
    }

    /// Adds a layer that takes `weights` over from the module that has just asked for them.
    pub fn add_layer(
        &mut self,
        name: String,
        type_name: &'static str,
        weights: Vec<usize>,
    ) -> &mut Module {
        let asked = &mut self.current().weights;
        for weight in &weights {
            if let Some(at) = asked.iter().rposition(|asked| asked == weight) {
                asked.remove(at);
            }
        }
        let at = self.add(name, type_name, true, weights);
        &mut self.all[at]
    }

    pub fn is_in_a_unit(&self) -> bool {
        self.open > 0
    }

    /// A module and the modules around it, from the inside out.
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
            linear: None,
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
