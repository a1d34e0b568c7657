//! The small collectives by which ranks come to one view of a save or a load.

use crate::{Group, Result};

/// Every rank's `words`, by rank. Ranks that differ in `what` get an error that quotes both.
pub(super) fn all_gather_words(
    group: &Group,
    what: String,
    words: &[u64],
) -> Result<Vec<Vec<u64>>> {
    // One word more, so that there is something to send.
    let own: Vec<u8> = [0].iter().chain(words).flat_map(|word| word.to_le_bytes()).collect();
    let len = own.len();
    let all =
        group.start(move |link, members| link.all_gather_bytes(members, what, &own)).wait()?;
    let of_rank = |bytes: &[u8]| {
        bytes.as_chunks().0[1..].iter().map(|word| u64::from_le_bytes(*word)).collect()
    };
    Ok(all.chunks(len).map(of_rank).collect())
}

/// The cause from the first rank that has one, on every rank.
pub(super) fn first_failure(
    group: &Group,
    what: &str,
    cause: Option<impl ToString>,
) -> Result<Option<String>> {
    let failed = all_gather_words(group, format!("the end of {what}"), &[cause.is_some().into()])?;
    let Some(rank) = failed.iter().position(|failed| failed[0] != 0) else { return Ok(None) };
    let own = cause.map(|cause| cause.to_string()).unwrap_or_default();
    let cause = group.broadcast_unsized("the cause of a failure", rank, false, own.into_bytes())?;
    let cause = String::from_utf8_lossy(&cause);
    Ok(Some(match failed.iter().all(|failed| failed[0] != 0) {
        true => cause.into(),
        false => format!("{cause} (says rank {})", group.members().ranks[rank]),
    }))
}
