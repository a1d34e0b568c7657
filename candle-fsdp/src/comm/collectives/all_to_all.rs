//! The all-to-all, which sends each member its own number of rows.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::gpu;
use super::group::Group;
use super::link::Link;
use super::slices::AllToAllSlices;
use crate::comm::backend::Members;
use crate::comm::profile::Collective;
use crate::error::{Error, Result};
use crate::hash::stable_hash;
use crate::memory::{Buffer, float_of, read, to_bytes};

/// How many rows each member sends to each other member in an all-to-all.
#[derive(Clone, Debug)]
pub(crate) struct Routes {
    me: usize,
    /// The counts of rows, by sender and then by receiver.
    counts: Arc<[Vec<usize>]>,
}

impl Routes {
    /// `counts[from][to]` must be square, and the same on every member.
    pub fn new(me: usize, counts: Vec<Vec<usize>>) -> Self {
        Self { me, counts: counts.into() }
    }

    /// How many rows this member sends to each member.
    pub fn sent(&self) -> &[usize] {
        &self.counts[self.me]
    }

    /// How many rows this member gets from each member.
    pub fn received(&self) -> Vec<usize> {
        self.counts.iter().map(|sent| sent[self.me]).collect()
    }

    /// The routes that send every row back to where it came from.
    pub fn reversed(&self) -> Self {
        let to = |member: usize| self.counts.iter().map(|sent| sent[member]).collect();
        Self::new(self.me, (0..self.counts.len()).map(to).collect())
    }
}

/// One all-to-all, in bytes.
pub(crate) struct AllToAllPlan {
    pub description: String,
    /// Where each member's rows lie in the input.
    pub sent: Vec<Range<usize>>,
    /// Where each member's rows lie in the output.
    pub received: Vec<Range<usize>>,
    longest: usize,
}

impl AllToAllPlan {
    /// Returns the plan, and the shape of the result.
    fn new(name: &str, routes: &Routes, rows: &Tensor) -> Result<(Self, Vec<usize>)> {
        check_counts(rows, routes.sent())?;
        let mut dims = rows.dims().to_vec();
        let row = dims[1..].iter().product::<usize>() * rows.dtype().size_in_bytes();
        let counts = || routes.counts.iter().flatten();
        let description = format!(
            "the all-to-all of {name} in rows of {:?} {} (counts {:016x})",
            &dims[1..],
            rows.dtype().as_str(),
            stable_hash(counts().flat_map(|count| count.to_le_bytes()))
        );
        let in_a_row = |counts: &[usize]| {
            let next =
                |end: &mut usize, count| Some(std::mem::replace(end, *end + count * row)..*end);
            counts.iter().scan(0, next).collect()
        };
        let (received, longest) = (routes.received(), counts().max().map_or(0, |most| most * row));
        dims[0] = received.iter().sum();
        let (sent, received) = (in_a_row(routes.sent()), in_a_row(&received));
        Ok((Self { description, sent, received, longest }, dims))
    }

    fn send(
        self,
        link: &mut Link,
        members: &Members,
        input: &[u8],
        mut output: &mut [u8],
    ) -> Result<()> {
        let mut room = |bytes: Range<usize>| Vec::from_iter(output.split_off_mut(..bytes.len()));
        let slices = AllToAllSlices {
            outgoing: self.sent.into_iter().map(|bytes| vec![&input[bytes]]).collect(),
            incoming: self.received.into_iter().map(&mut room).collect(),
        };
        link.counted(members, Collective::AllToAll, |link| {
            link.all_to_all_slices(members, self.description, self.longest, slices)
        })
    }
}

pub(crate) fn check_counts(rows: &Tensor, counts: &[usize]) -> Result<()> {
    let total = counts.iter().try_fold(0usize, |total, count| total.checked_add(*count));
    if total.is_none() || rows.dims().first() != total.as_ref() {
        return Err(Error::Invalid(format!(
            "a tensor of {:?} has the counts {counts:?}, which do not add up to its first dimension",
            rows.dims()
        )));
    }
    Ok(())
}

impl Group {
    /// Sends the first `counts[0]` rows of `tensor` to member 0, the next `counts[1]` to member 1, and
    /// so on. Returns the rows that came, in the members' order, and how many came from each.
    ///
    /// Counts may differ between ranks, and may be zero. On a GPU, f32, bf16 and f16 rows stay there.
    pub fn all_to_all(&self, tensor: &Tensor, counts: &[usize]) -> Result<(Tensor, Vec<usize>)> {
        const NAME: &str = "a tensor";
        let routes = self.routes(NAME, tensor, counts)?;
        let (plan, dims) = AllToAllPlan::new(NAME, &routes, tensor)?;
        if float_of(tensor.dtype()).is_ok() && tensor.device().same_device(&self.device()) {
            return Ok((
                self.send_rows(NAME, &routes, tensor)?.into_tensor(dims),
                routes.received(),
            ));
        }
        let (input, len) = (to_bytes(tensor)?, plan.received.last().map_or(0, |last| last.end));
        let output = self.start(move |link, members| {
            let mut output = vec![0; len];
            plan.send(link, members, &input, &mut output).map(|()| output)
        });
        let rows =
            Tensor::from_raw_buffer(&output.wait()?, tensor.dtype(), &dims, tensor.device())?;
        Ok((rows, routes.received()))
    }

    /// Tells every member how many of `rows` this one has for each.
    pub(crate) fn routes(&self, name: &str, rows: &Tensor, counts: &[usize]) -> Result<Routes> {
        if counts.len() != self.size() {
            return Err(Error::Invalid(format!(
                "an all-to-all needs a count for each of {} rank(s), not {counts:?}",
                self.size()
            )));
        }
        check_counts(rows, counts)?;
        let description = format!("the counts of the all-to-all of {name}");
        Ok(Routes::new(self.rank(), self.all_gather_integers(description, counts)?))
    }

    /// Sends `rows`, and returns those that come to this member. `rows` are floats on this group's device.
    /// On a GPU the host waits only until they are queued.
    pub(crate) fn send_rows(&self, name: &str, routes: &Routes, rows: &Tensor) -> Result<Buffer> {
        let (plan, dims) = AllToAllPlan::new(name, routes, rows)?;
        let rows = rows.detach().contiguous()?;
        let mut output =
            Buffer::unfilled(self.place(), float_of(rows.dtype())?, dims.iter().product())?;
        if let Some(compute) = self.place().gpu() {
            return gpu::send_rows(self, compute, plan, &rows, output);
        }
        let sent = self.start(move |link, members| {
            let room = output.output(false).on_cpu()?.into_bytes();
            plan.send(link, members, read(&rows)?.input().on_cpu()?.bytes(), room)?;
            Ok(output)
        });
        sent.wait()
    }
}
