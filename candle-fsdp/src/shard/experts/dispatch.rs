//! Working out where each row goes, and in which order its expert gets it.

use candle_core::{DType, Result, Tensor};

use super::exchange::Exchange;
use crate::comm::Routes;
use crate::error::refuse;
use crate::memory::float_of;
use crate::mesh::Mesh;

/// What a rank with no rows must learn from the others: the number of experts, and the width and dtype of a row.
type RowFormat = [usize; 3];
const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// One call of experts that are split over ranks.
pub(crate) struct Dispatch {
    /// This rank's rows, of which there may be none.
    pub rows: Tensor,
    /// Takes the rows to their experts. Its reverse brings the results back.
    pub exchange: Exchange,
    /// How many rows arrive for each of this rank's experts.
    pub counts: Vec<usize>,
}

impl Dispatch {
    /// Every rank of the mesh must call this. `own` is its rows and their count for each expert, if it has data.
    pub fn new(mesh: &Mesh, name: String, own: Option<(Tensor, &[usize])>) -> Result<Self> {
        let group = mesh.expert_group();
        let [count, width, dtype] = agree_on_format(mesh, &name, own.as_ref())?;
        if !count.is_multiple_of(group.size()) || count == 0 {
            refuse!("{count} experts cannot be shared equally among {} ranks", group.size());
        }
        let (rows, counts) = match own {
            Some((rows, counts)) => (rows, counts.to_vec()),
            None => (Tensor::zeros((0, width), DTYPES[dtype], &group.device())?, vec![0; count]),
        };
        let by_sender = group.all_gather_integers(format!("the counts of {name}"), &counts)?;
        let local = count / group.size();
        let to_each =
            |counts: &Vec<usize>| counts.chunks(local).map(|counts| counts.iter().sum()).collect();
        let routes = Routes::new(group.rank(), by_sender.iter().map(to_each).collect());
        let arriving = by_sender.iter().map(|counts| &counts[group.rank() * local..][..local]);
        let (order, counts) = sorted_by_expert(arriving, local);
        Ok(Self { rows, exchange: Exchange::new(group, name, routes, Some(order)), counts })
    }
}

/// The whole mesh takes part, since a whole expert group may have no rows.
fn agree_on_format(mesh: &Mesh, name: &str, own: Option<&(Tensor, &[usize])>) -> Result<RowFormat> {
    const NONE: RowFormat = [usize::MAX; 3];
    let format = match own {
        Some((rows, counts)) => {
            float_of(rows.dtype())?;
            let dtype = DTYPES.iter().take_while(|dtype| **dtype != rows.dtype()).count();
            [counts.len(), rows.dim(1)?, dtype]
        }
        None => NONE,
    };
    let all = mesh.all().all_gather_integers(format!("the shape of {name}"), &format)?.concat();
    let mut known = all.as_chunks().0.iter().enumerate().filter(|(_, format)| **format != NONE);
    let (first, format) = known.next().ok_or(candle_core::Error::UnwrapNone)?;
    if let Some((rank, other)) = known.find(|(_, other)| *other != format) {
        let show = |[count, width, dtype]: RowFormat| {
            format!("{count} experts and rows of {width} {}", DTYPES[dtype].as_str())
        };
        refuse!("rank {first} has {}, but rank {rank} has {}", show(*format), show(*other));
    }
    Ok(*format)
}

/// Rows arrive by sender and then by expert. Returns their order by expert and then by sender, and each expert's count.
fn sorted_by_expert<'a>(
    by_sender: impl Iterator<Item = &'a [usize]>,
    experts: usize,
) -> (Vec<usize>, Vec<usize>) {
    let (mut rows_of, mut next) = (vec![Vec::new(); experts], 0);
    for (expert, count) in by_sender.flat_map(|counts| counts.iter().enumerate()) {
        rows_of[expert].extend(next..next + count);
        next += count;
    }
    (rows_of.concat(), rows_of.iter().map(Vec::len).collect())
}
