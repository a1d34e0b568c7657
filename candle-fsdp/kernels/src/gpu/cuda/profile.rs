//! Timing each kernel on the GPU, and comparing it with what the card can do.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cudarc::driver::CudaEvent;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;

use super::{Cuda, during, lock};
use crate::gpu::{AttentionGraph, Gemm, Pass, Result};

/// `None` unless a profile is being taken.
static RECORDS: Mutex<Option<Vec<Record>>> = Mutex::new(None);

struct Record {
    name: String,
    work: Work,
    /// The most `work` that the card can do in a second.
    peak: Option<f64>,
    events: [CudaEvent; 2],
}

/// What bounds a kernel's speed.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// The bytes of the kernel's operands. Each operand counts in full, and once.
    Bytes(f64),
    /// Multiplications and additions.
    Operations(f64),
}

/// All the runs of one kernel.
#[derive(Debug)]
pub struct Rate {
    pub name: String,
    pub runs: usize,
    pub seconds: f64,
    pub work: Work,
    /// The card's bandwidth, or its dense 16-bit arithmetic if that is known, in `work` a second.
    pub peak: Option<f64>,
}

/// Runs `body`, and times the kernels of ours, the products and the attention that this process queues
/// meanwhile. The slowest come first. candle's own kernels and NCCL's are not seen.
pub fn profile(body: impl FnOnce() -> Result) -> Result<Vec<Rate>> {
    *lock(&RECORDS) = Some(Vec::new());
    let (outcome, records) = (body(), lock(&RECORDS).take());
    outcome?;
    let mut rates = BTreeMap::<String, Rate>::new();
    for Record { name, work, peak, events: [start, end] } in records.into_iter().flatten() {
        let seconds = f64::from(start.elapsed_ms(&end).map_err(during("timing a kernel"))?) / 1e3;
        let first = Rate { name: name.clone(), runs: 1, seconds, work, peak };
        let add = |rate: &mut Rate| {
            let (Work::Bytes(sum) | Work::Operations(sum)) = &mut rate.work;
            *sum += work.amount();
            (rate.runs, rate.seconds) = (rate.runs + 1, rate.seconds + seconds);
        };
        rates.entry(name).and_modify(add).or_insert(first);
    }
    let mut rates = Vec::from_iter(rates.into_values());
    rates.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(rates)
}

impl Work {
    pub fn amount(self) -> f64 {
        let (Self::Bytes(amount) | Self::Operations(amount)) = self;
        amount
    }
}

pub(super) fn of_product(gemm: &Gemm) -> (String, Work) {
    let ([m, k, n], [a, _, c]) = (gemm.sizes, gemm.operands);
    let name = format!("product {m}x{k}x{n} {:?} to {:?}", a.float, c.float);
    (name, Work::Operations(2. * (gemm.batch * m * k * n) as f64))
}

pub(super) fn of_attention(graph: &AttentionGraph) -> (String, Work) {
    let &AttentionGraph { pass, batch, heads, queries, keys, head_size, causal, .. } = graph;
    let products = if pass == Pass::Forward { 2 } else { 5 };
    let scores = batch * heads * queries * keys / if causal { 2 } else { 1 };
    let name = format!("attention {pass:?} {queries}x{keys}");
    (name, Work::Operations((2 * products * scores * head_size) as f64))
}

impl Cuda {
    /// Runs `queue`, between two events if a profile is being taken.
    pub(super) fn timed<T>(
        &self,
        describe: impl FnOnce() -> (String, Work),
        queue: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if lock(&RECORDS).is_none() {
            return queue();
        }
        let record =
            || self.stream.record_event(Some(CU_EVENT_DEFAULT)).map_err(during("timing a kernel"));
        let (start, value, end, (name, work)) = (record()?, queue()?, record()?, describe());
        let record = Record { name, work, peak: self.peak(work), events: [start, end] };
        lock(&RECORDS).iter_mut().zip([record]).for_each(|(all, record)| all.push(record));
        Ok(value)
    }

    fn peak(&self, work: Work) -> Option<f64> {
        let get = |name| self.stream.context().attribute(name).ok().map(f64::from);
        // The clocks are in kHz.
        Some(match work {
            Work::Bytes(_) => {
                let transfers = 2e3 * get(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
                transfers * get(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.
            }
            Work::Operations(_) => {
                let a_cycle = match self.capability {
                    80 => 2048.,
                    90 => 4096.,
                    100 => 8192.,
                    _ => return None,
                };
                let cycles = 1e3 * get(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?;
                a_cycle * cycles * get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
            }
        })
    }
}
