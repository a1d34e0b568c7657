//! Dividing the rows of a cached file between training and validation.

use anyhow::{Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::store::{Store, Totals};

/// Some rows of a file, in their order. It takes memory only for the rows that are held out.
pub enum Part {
    Only(Vec<usize>),
    /// For each row that is left out, how many of this part's rows come before it.
    AllBut(Vec<usize>),
}

impl Part {
    pub const WHOLE: Self = Self::AllBut(Vec::new());

    /// The rest, and a `share` of the file's `samples`. The rows of one conversation stay together. The choice does
    /// not depend on `--seed`, so runs with different seeds are scored on the same samples.
    pub fn split(store: &Store, samples: usize, share: f64) -> Result<[(Self, Totals); 2]> {
        ensure!(samples > 1, "--validation-split needs at least two samples, and the data has one");
        let mut is_held = vec![false; samples];
        is_held[..((share * samples as f64).round() as usize).clamp(1, samples - 1)].fill(true);
        is_held.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
        let ([mut kept, mut held], mut gaps) = ([Totals::default(); 2], Vec::new());
        store.scan(|row| {
            let sample = kept.first_rows + held.first_rows - usize::from(row.continues);
            if is_held[sample] {
                gaps.push(kept.rows);
                held.add(row);
            } else {
                kept.add(row);
            }
        })?;
        let rows = gaps.iter().enumerate().map(|(earlier, gap)| earlier + gap).collect();
        Ok([(Self::AllBut(gaps), kept), (Self::Only(rows), held)])
    }

    /// The number in the file of this part's `nth` row.
    pub fn row(&self, nth: usize) -> usize {
        match self {
            Self::Only(rows) => rows[nth],
            Self::AllBut(gaps) => nth + gaps.partition_point(|gap| *gap <= nth),
        }
    }
}
