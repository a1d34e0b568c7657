//! A group's counts of its traffic, and its spans.

use super::group::Group;
use crate::comm::profile::{Span, Traffic};
use crate::error::Result;

impl Group {
    /// What this rank has sent in groups of just these ranks, once all that it has queued has ended. So a
    /// mesh's shard group and its replicas are counted apart. A group of one sends nothing.
    pub fn traffic(&self) -> Result<Traffic> {
        self.start(|link, members| {
            Ok(link.traffic.get(&members.ranks).copied().unwrap_or_default())
        })
        .wait()
    }

    /// What this rank has sent in all of its groups together, once all that it has queued has ended.
    pub fn total_traffic(&self) -> Result<Traffic> {
        self.start(|link, _| {
            Ok(link.traffic.values().fold(Traffic::default(), |sum, one| sum + *one))
        })
        .wait()
    }

    /// What this rank has sent in groups that are not all on the first host.
    pub(crate) fn traffic_past(&self, ranks_per_host: usize) -> Result<Traffic> {
        self.start(move |link, _| {
            let spans_hosts = |ranks: &[usize]| ranks.iter().any(|rank| *rank >= ranks_per_host);
            let far = link.traffic.iter().filter(|(ranks, _)| spans_hosts(ranks));
            Ok(far.fold(Traffic::default(), |sum, (_, one)| sum + *one))
        })
        .wait()
    }

    /// Marks work on this rank's [`Timeline`](crate::Timeline). If none is recording, `name` is not
    /// called, and the cost is that of reading one flag.
    pub fn span(&self, name: impl FnOnce() -> String) -> Span {
        Span::start(self.recorder(), name)
    }
}
