//! Reading a rank's micro-batches, ahead of their turn.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel, sync_channel};
use std::thread::JoinHandle;

use super::split::{Limit, Split};
use super::{Dataset, Draw, Sampler};
use crate::comm::Group;
use crate::error::{Error, Result};

/// The limit on prefetched micro-batches, since the channel allocates all its room at once.
const MAX_PREFETCHED: usize = 1 << 16;

/// Gives a rank its part of each of a [`Sampler`]'s batches. It calls no collective.
pub struct DataLoader<D: Dataset> {
    data: Arc<D>,
    /// Stands at the first batch that has not been handed out, however far the reader is ahead.
    sampler: Sampler,
    split: Split,
    prefetch: usize,
    reader: Option<Reader<D::MicroBatch>>,
    last_batch_tokens: usize,
}

impl<D: Dataset> DataLoader<D> {
    /// Deals each batch out to the members of `group`, which is the model's [`data_group`](crate::Mesh::data_group).
    pub fn new(data: D, sampler: Sampler, group: &Group) -> Result<Self> {
        if sampler.samples != data.samples() {
            return Err(Error::Invalid(format!(
                "a sampler of {} sample(s) cannot draw from a data set of {}",
                sampler.samples,
                data.samples()
            )));
        }
        let split = Split { rank: group.rank(), ranks: group.size(), limit: Limit::Samples(1) };
        Ok(Self {
            data: Arc::new(data),
            sampler,
            split,
            prefetch: 2,
            reader: None,
            last_batch_tokens: 0,
        })
    }

    /// The most samples that a rank takes at once; 1 by default.
    pub fn micro_batch_size(self, samples: NonZeroUsize) -> Self {
        self.with_limit(Limit::Samples(samples.get()))
    }

    /// In place of a number of samples, the most [`tokens`](Dataset::tokens) that a rank takes at once, for a data
    /// set that joins samples without padding. A longer sample is a micro-batch of its own. The ranks get about equally
    /// many tokens, whatever [`Dataset::bucket`] and [`Dataset::fit_together`] say.
    pub fn micro_batch_tokens(self, tokens: NonZeroUsize) -> Self {
        self.with_limit(Limit::Tokens(tokens.get()))
    }

    fn with_limit(self, limit: Limit) -> Self {
        Self { split: Split { limit, ..self.split }, reader: None, ..self }
    }

    /// How many micro-batches a thread reads ahead; 2 by default, and at most 65,536. With 0 there is no thread.
    pub fn prefetch(self, micro_batches: usize) -> Self {
        Self { prefetch: micro_batches.min(MAX_PREFETCHED), reader: None, ..self }
    }

    /// The data set.
    pub fn data(&self) -> &D {
        &self.data
    }

    /// The sampler, which is at the next batch.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The sampler, for seeking. Any micro-batches that were read ahead are dropped.
    pub fn sampler_mut(&mut self) -> &mut Sampler {
        self.stop_reader();
        &mut self.sampler
    }

    /// The sum of [`Dataset::tokens`] over the last batch that was drawn, on all ranks.
    pub fn last_batch_tokens(&self) -> usize {
        self.last_batch_tokens
    }

    /// The next step's batch.
    pub fn next_batch(&mut self) -> Result<Batch<'_, D>> {
        if self.reader.is_none() && self.prefetch > 0 {
            self.reader = Some(self.start_reader()?);
        }
        // If the thread has panicked, the batch's items say so. The caller can then tell the other ranks.
        let drawn = self.reader.as_ref().and_then(|reader| reader.drawn.recv().ok());
        let drawn =
            drawn.unwrap_or_else(|| Drawn::next(&mut self.sampler, self.split, &*self.data));
        let Drawn { samples, terms, tokens, micro_batches, end } = drawn;
        self.sampler.seek(end);
        self.last_batch_tokens = tokens;
        Ok(Batch { samples, terms, left: micro_batches.into_iter(), loader: self })
    }

    /// Refuses a loader that was made for another group, which would repeat samples and weigh them wrongly.
    pub(crate) fn check_is_for(&self, group: &Group) -> Result<()> {
        let Split { rank, ranks, .. } = self.split;
        if (rank, ranks) != (group.rank(), group.size()) {
            return Err(Error::Invalid(format!(
                "the loader was made for rank {rank} of {ranks}, but the model is on rank {} of {} in its mesh's data_group",
                group.rank(),
                group.size()
            )));
        }
        Ok(())
    }

    /// The thread draws the batches from its own copy of the sampler. That copy borrows the epoch's order, which is
    /// large and slow to make.
    fn start_reader(&mut self) -> Result<Reader<D::MicroBatch>> {
        let order = self.sampler.order.take();
        let (data, mut sampler, split) = (self.data.clone(), self.sampler.clone(), self.split);
        sampler.order = order;
        // The thread holds one more micro-batch while it waits to send.
        let (sender, loaded) = sync_channel(self.prefetch - 1);
        let (announce, drawn) = channel();
        let read = move || {
            loop {
                let batch = Drawn::next(&mut sampler, split, &*data);
                announce.send(batch.clone()).ok();
                for draws in batch.micro_batches {
                    if sender.send(load(&*data, &draws)).is_err() {
                        return sampler;
                    }
                }
            }
        };
        let thread = std::thread::Builder::new().name("loader".into()).spawn(read);
        let thread = thread
            .map_err(|cause| Error::Launch(format!("cannot start the loader's thread: {cause}")))?;
        Ok(Reader { drawn, loaded, thread: JoinOnDrop(Some(thread)) })
    }

    fn stop_reader(&mut self) {
        let Some(Reader { loaded, mut thread, .. }) = self.reader.take() else { return };
        drop(loaded);
        self.sampler.order = thread.join().and_then(|sampler| sampler.order);
    }
}

impl<D: Dataset> std::fmt::Debug for DataLoader<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a loader at position {}", self.sampler.position())
    }
}

fn load<D: Dataset>(data: &D, draws: &[Draw]) -> Result<Option<D::MicroBatch>> {
    Ok((!draws.is_empty()).then(|| data.load(draws)).transpose()?)
}

/// A batch whose samples are not read yet.
#[derive(Clone)]
struct Drawn {
    samples: usize,
    terms: usize,
    tokens: usize,
    /// This rank's part of the batch.
    micro_batches: Vec<Vec<Draw>>,
    /// The sampler's position after the batch.
    end: u64,
}

impl Drawn {
    fn next(sampler: &mut Sampler, split: Split, data: &impl Dataset) -> Self {
        let draws = sampler.next_batch();
        Self {
            samples: draws.len(),
            terms: draws.iter().map(|draw| data.terms(draw.sample)).sum(),
            tokens: draws.iter().map(|draw| data.tokens(draw.sample)).sum(),
            micro_batches: split.micro_batches(&draws, data),
            end: sampler.position(),
        }
    }
}

/// One step's samples. It iterates over this rank's micro-batches.
///
/// Every rank has equally many micro-batches. One that is `None` has no samples: the rank must then call the model's
/// `skip`, to serve its shards to the others.
pub struct Batch<'a, D: Dataset> {
    loader: &'a mut DataLoader<D>,
    samples: usize,
    terms: usize,
    left: std::vec::IntoIter<Vec<Draw>>,
}

impl<D: Dataset> Batch<'_, D> {
    /// How many samples the batch has over all ranks.
    pub fn samples(&self) -> usize {
        self.samples
    }

    /// The sum of those samples' [`Dataset::terms`].
    pub fn terms(&self) -> usize {
        self.terms
    }

    /// The factor on each micro-batch's summed loss that gives the gradient of the whole batch's mean.
    /// It includes the number of ranks, as gradients are averaged over them.
    pub fn loss_weight(&self) -> f64 {
        self.loader.split.ranks as f64 / self.terms.max(1) as f64
    }
}

impl<D: Dataset> Iterator for Batch<'_, D> {
    type Item = Result<Option<D::MicroBatch>>;

    fn next(&mut self) -> Option<Self::Item> {
        let draws = self.left.next()?;
        let panicked = |_| Err(Error::Invalid("the data set panicked as it was read".into()));
        Some(match &self.loader.reader {
            Some(reader) => reader.loaded.recv().unwrap_or_else(panicked),
            None => load(&*self.loader.data, &draws),
        })
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.left.size_hint()
    }
}

impl<D: Dataset> ExactSizeIterator for Batch<'_, D> {}

impl<D: Dataset> Drop for Batch<'_, D> {
    fn drop(&mut self) {
        // The rest of this batch must not pass for the next one.
        if self.left.len() > 0 {
            self.loader.stop_reader();
        }
    }
}

/// The prefetching thread. The receivers are the first fields because dropping them ends the thread, which is then joined.
struct Reader<T> {
    drawn: Receiver<Drawn>,
    loaded: Receiver<Result<Option<T>>>,
    thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<Sampler>>);

impl JoinOnDrop {
    fn join(&mut self) -> Option<Sampler> {
        self.0.take()?.join().ok()
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        self.join();
    }
}
