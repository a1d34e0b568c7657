//! Ordering an epoch so that the samples of a batch take similar work.

use rand::Rng;
use rand::seq::SliceRandom;

/// Reorders a shuffled epoch whose first `head` samples end a batch of the epoch before.
///
/// The samples are sorted by bucket and cut into batches, and the batches are shuffled. The two partial
/// batches at the ends get the lowest buckets, so they match the parts that the neighbouring epochs add.
pub(super) fn arrange(
    order: &mut Vec<usize>,
    buckets: &[usize],
    head: usize,
    batch_size: usize,
    random: &mut impl Rng,
) {
    order.sort_by_key(|sample| buckets[*sample]);
    let (head, rest) = order.split_at(head.min(order.len()));
    let (tail, whole) = rest.split_at(rest.len() % batch_size);
    let mut batches = Vec::from_iter(whole.chunks(batch_size));
    batches.shuffle(random);
    *order = [head, &batches.concat(), tail].concat();
}
