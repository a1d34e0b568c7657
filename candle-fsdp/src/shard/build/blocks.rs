//! Finding a model's blocks, which recomputation, LoRA and a base dtype apply to by default.

use super::spec::ModelSpec;

impl ModelSpec {
    /// For each module, whether it is a block, as [`crate::ShardConfig::blocks`] describes.
    pub fn blocks(&self) -> Vec<bool> {
        let (modules, all) = (&self.modules, &self.modules.all);
        let units = || all.iter().enumerate().skip(1).filter(|(_, module)| !module.is_layer);
        let mut blocks = vec![false; all.len()];
        // The modules around a unit come before it, so they are settled by its turn.
        let lies_in_one = |blocks: &[bool], at| modules.lineage(at).any(|around| blocks[around]);
        if let Some(declared) = &self.config.blocks {
            for (at, unit) in units() {
                let is_named = declared.matches(&unit.name) || declared.matches(unit.type_name);
                blocks[at] = is_named && !lies_in_one(&blocks, at);
            }
            return blocks;
        }
        let (mut holds_one, mut has_parts) = (blocks.clone(), blocks.clone());
        for (at, module) in all.iter().enumerate() {
            blocks[at] = module.type_name.contains("Block");
            for around in modules.lineage(at) {
                let is_of_a_part = |weight: &usize| {
                    let leaf = self.params[*weight].name.strip_prefix(&all[around].name);
                    !self.params[*weight].is_new && !matches!(leaf, Some(".weight" | ".bias"))
                };
                holds_one[around] |= blocks[at];
                has_parts[around] |= module.weights.iter().any(is_of_a_part);
            }
        }
        for (at, unit) in units() {
            let is_numbered =
                unit.name.rsplit('.').next().is_some_and(|last| last.parse::<u64>().is_ok());
            blocks[at] |=
                is_numbered && has_parts[at] && !holds_one[at] && !lies_in_one(&blocks, at);
        }
        if blocks.contains(&true) {
            return blocks;
        }
        for (at, unit) in units() {
            let is_repeated = units().any(|(other, sibling)| {
                other != at && (sibling.parent, sibling.type_name) == (unit.parent, unit.type_name)
            });
            blocks[at] = is_repeated && has_parts[at] && !lies_in_one(&blocks, at);
        }
        blocks
    }
}
