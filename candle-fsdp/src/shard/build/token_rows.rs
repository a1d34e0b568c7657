//! Training a few rows of a frozen embedding or head. The rows are a small weight of their own, which the
//! layers use in the place of the table's.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Init;

use super::spec::ModelSpec;
use crate::error::refuse;
use crate::shard::param::{Param, ParamSpec, RowsOf};

/// What follows a layer's name in that of its trained rows. It is PEFT's name, though the rows are no deltas.
pub(crate) const TOKEN_ROWS: &str = ".token_adapter.trainable_tokens_delta";

/// The rows that stand in for some of a table's.
#[derive(Clone, Debug)]
pub(crate) struct TokenRows {
    /// For each of the `rows`, the row of the table that it replaces.
    pub ids: Arc<[usize]>,
    /// `[ids, width]`, in the table's dtype.
    pub rows: Tensor,
}

impl ModelSpec {
    /// Gives the tables their trained rows. It must follow the adapters, since a head with one needs no rows.
    pub fn add_token_rows(&mut self) -> Result<()> {
        let Some(lora) = self.config.lora.clone() else { return Ok(()) };
        let mut tables = Vec::new();
        for (layer, ids) in lora.tokens_by_layer {
            let table = self.weight_named(&format!("{layer}.weight"));
            let Some(table) = table.filter(|table| self.token_rows.contains_key(table)) else {
                refuse!(
                    "rows of `{layer}` are to be trained, but the model has no `nn::Embedding` or `nn::Linear` \
                     with a weight of its own by that name"
                );
            };
            tables.push((table, ids));
        }
        if !lora.tokens.is_empty() {
            for table in self.embedding_and_head()? {
                if self.params[table].trainable || self.params[table].is_adapted {
                    continue;
                }
                match tables.iter_mut().find(|(known, _)| *known == table) {
                    None => tables.push((table, lora.tokens.clone())),
                    Some((_, ids)) => {
                        let known = BTreeSet::from_iter(ids.clone());
                        ids.extend(lora.tokens.iter().filter(|id| !known.contains(id)));
                    }
                }
            }
        }
        tables.into_iter().try_for_each(|(table, ids)| self.add_rows(table, ids.into()))
    }

    /// The token embedding's table and, if it is another, the head's.
    fn embedding_and_head(&self) -> Result<Vec<usize>> {
        let Some(table) = self.params.iter().position(|param| param.is_embedding) else {
            refuse!("tokens are to be trained, but the model has no `candle_fsdp::nn::Embedding`");
        };
        let (blocks, modules) = (self.blocks(), &self.modules);
        let outside = (0..blocks.len()).filter(|at| !modules.lineage(*at).any(|at| blocks[at]));
        let linears = outside.filter_map(|at| Some(modules.all[at].linear.as_ref()?.weight));
        let heads =
            Vec::from_iter(linears.filter(|at| self.params[*at].shape == self.params[table].shape));
        let own_head = heads.last().filter(|_| !heads.contains(&table));
        Ok([table].into_iter().chain(own_head.copied()).collect())
    }

    fn add_rows(&mut self, table: usize, ids: Arc<[usize]>) -> Result<()> {
        let (base, name) = (&self.params[table], self.layer_name(table) + TOKEN_ROWS);
        let (count, width) = base.shape.dims2()?;
        if let Some(id) = ids.iter().find(|id| **id >= count) {
            refuse!("token {id} is to be trained, but `{}` has {count} rows", base.name);
        }
        let mut linears = self.modules.all.iter().filter_map(|module| module.linear.as_ref());
        let has_view = linears
            .any(|layer| layer.weight == table && layer.view.layout() != base.unsharded.layout());
        if has_view || base.is_adapted || base.trainable || base.expert_dim.is_some() {
            refuse!(
                "single rows of `{}` cannot be trained, which needs a frozen matrix with no adapter that \
                 its layers use whole",
                base.name
            );
        }
        let (shape, trainable) = ((ids.len(), width).into(), !self.config.frozen.matches(&name));
        let place = self.mesh.all().place();
        let param =
            ParamSpec::new(&name, &shape, base.compute_dtype, Init::Const(0.), trainable, place)?;
        let rows = TokenRows { ids: ids.clone(), rows: param.unsharded.clone() };
        let rows_of = Some(RowsOf { table, ids });
        let at = self.add_param(ParamSpec { is_new: true, is_embedding: true, rows_of, ..param });
        for module in self.modules.all.iter_mut().filter(|module| module.weights.contains(&table)) {
            module.weights.push(at);
        }
        self.token_rows.entry(table).or_default().get_or_init(|| rows);
        Ok(())
    }
}

/// Starts the trained rows as copies of the rows that they replace. Every rank must call it, once the tables are filled.
pub(crate) fn start_token_rows(params: &[Param]) -> crate::error::Result<()> {
    for param in params {
        let Some(RowsOf { table, ids }) = &param.rows_of else { continue };
        let (table, width) = (&params[*table], param.layout.shape.dim(1)?);
        let (shard, mut own) = (table.values()?.flatten_all()?, vec![0f32; ids.len() * width]);
        // Each element is on one rank of the shard group, so a sum puts the rows together.
        for (offset, run) in table.layout.own_region().runs() {
            for (row, id) in own.chunks_mut(width).zip(ids.iter()) {
                let (start, end) = (run.start.max(id * width), run.end.min((id + 1) * width));
                if start < end {
                    let part = shard.narrow(0, offset + start - run.start, end - start)?;
                    let part = part.to_dtype(DType::F32)?.to_vec1::<f32>()?;
                    row[start - id * width..end - id * width].copy_from_slice(&part);
                }
            }
        }
        let shards = table.layout.mesh.shard_group();
        let rows = shards.all_reduce(&Tensor::new(own, &shards.device())?)?;
        param.fill(0, &param.layout.own_region().cut(&rows.to_device(&Device::Cpu)?)?)?;
    }
    Ok(())
}
