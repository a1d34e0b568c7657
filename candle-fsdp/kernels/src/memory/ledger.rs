//! The record of allocations in a rehearsal, which is a run of the real code in which nothing is computed.
//!
//! While a thread keeps a ledger, its kernels do nothing, and each large block that it gets from the
//! [`super::ReusingAllocator`] is a fresh mapping of zeros. Nothing writes to those, so they take no
//! memory. The ledger notes when each block came and went, and what it was for.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::{Heap, large_len};
use crate::Input;

/// What a block is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    Weights,
    Gradients,
    Optimizer,
    Gathered,
    #[default]
    Activations,
}

/// Bytes for each [`Purpose`].
pub type Amounts = [usize; Purpose::Activations as usize + 1];

#[derive(Clone, Copy, Default)]
struct Context {
    purpose: Purpose,
    on_host: bool,
    in_collective: bool,
}

struct Block {
    layout: Layout,
    purpose: Purpose,
    on_host: bool,
}

#[derive(Clone, Copy)]
enum Entry {
    Taken(usize),
    Freed(usize),
}

#[derive(Default)]
pub struct Ledger {
    blocks: Vec<Block>,
    entries: Vec<Entry>,
    by_address: HashMap<usize, usize>,
    /// The blocks that the last reduction freed. A real reduction would still be running, and holding them.
    in_flight: Vec<usize>,
    context: Context,
}

thread_local! {
    /// This thread's ledger. It has no destructor, since the allocator uses it until the thread's very end.
    static LEDGER: Cell<ManuallyDrop<Option<Box<Ledger>>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn replace(ledger: Option<Box<Ledger>>) -> Option<Box<Ledger>> {
    ManuallyDrop::into_inner(LEDGER.replace(ManuallyDrop::new(ledger)))
}

/// Runs `work` on this thread's ledger, if it has one. The ledger is taken out meanwhile, so its own
/// allocations go the usual way.
fn with_ledger<T>(work: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
    let mut ledger = replace(None)?;
    let result = work(&mut ledger);
    replace(Some(ledger));
    Some(result)
}

/// Whether this thread is rehearsing.
pub fn is_kept() -> bool {
    with_ledger(|_| ()).is_some()
}

/// Runs `work` as a rehearsal, and returns its ledger. `None` if the program has another global allocator.
pub fn keep<T>(work: impl FnOnce() -> T) -> Option<(T, Ledger)> {
    /// A panic must not leave the thread's kernels switched off.
    struct Close;

    impl Drop for Close {
        fn drop(&mut self) {
            replace(None);
        }
    }

    let _close = Close;
    replace(Some(Box::default()));
    drop(std::hint::black_box(vec![0f32; 1]));
    with_ledger(|ledger| ledger.blocks.first().map(drop))??;
    let result = work();
    Some((result, *replace(None)?))
}

/// Labels the blocks that this thread allocates, until the scope is dropped.
#[must_use]
pub struct Scope(Option<Context>, PhantomData<*const ()>);

impl Scope {
    fn new(change: impl FnOnce(Context) -> Context) -> Self {
        let enter = |ledger: &mut Ledger| {
            let inner = change(ledger.context);
            std::mem::replace(&mut ledger.context, inner)
        };
        Self(with_ledger(enter), PhantomData)
    }

    pub fn of(purpose: Purpose) -> Self {
        Self::new(|outer| Context { purpose, ..outer })
    }

    /// Says whether new blocks are in host memory, on a rank that has a GPU.
    pub fn on_host(on_host: bool) -> Self {
        Self::new(|outer| Context { on_host, ..outer })
    }

    /// The scope of work that would run on the thread of the collectives.
    pub fn of_collective() -> Self {
        Self::new(|outer| Context { on_host: true, in_collective: true, ..outer })
    }

    /// The scope in which a reduction starts. What it frees counts as held until the next reduction starts.
    pub fn of_reduction() -> Self {
        end_reduction();
        Self::of(Purpose::Gradients)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        if let Some(outer) = self.0 {
            with_ledger(|ledger| ledger.context = outer);
        }
    }
}

pub fn end_reduction() {
    with_ledger(|ledger| ledger.entries.extend(ledger.in_flight.drain(..).map(Entry::Freed)));
}

/// Changes the purpose of the block that starts with `values`, for the whole of its life.
pub fn rebook(values: Input, purpose: Purpose) {
    with_ledger(|ledger| {
        let address = match values {
            Input::Cpu(values) => values.bytes().as_ptr().addr(),
            Input::Gpu(span) => span.address() as usize,
        };
        if let Some(block) = ledger.by_address.get(&address) {
            ledger.blocks[*block].purpose = purpose;
        }
    });
}

/// Whether the ledger records a block. It records large blocks, and small ones that may hold floats.
fn is_booked(layout: Layout) -> bool {
    large_len(layout).is_some() || matches!(layout.align(), 2 | 4)
}

/// Allocates zeros, or returns null if there is no room. `None` if no ledger records this block.
///
/// # Safety
/// As for [`GlobalAlloc::alloc`].
pub(super) unsafe fn take(layout: Layout) -> Option<*mut u8> {
    let take = |ledger: &mut Ledger| {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        let block: *mut u8 = match large_len(layout) {
            // SAFETY: the kernel picks the address, so the mapping overlaps nothing.
            Some(len) => unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, flags) }
                .map_or(std::ptr::null_mut(), |start| start.cast()),
            // SAFETY: the caller's promises about `layout` are passed on.
            None => unsafe { System.alloc_zeroed(layout) },
        };
        let (index, Context { purpose, on_host, .. }) = (ledger.blocks.len(), ledger.context);
        ledger.blocks.push(Block { layout, purpose, on_host });
        ledger.entries.push(Entry::Taken(index));
        // A block that outlives the ledger, or is freed on another thread, joins the heap by its address.
        ledger.by_address.insert(block.expose_provenance(), index);
        block
    };
    is_booked(layout).then(|| with_ledger(take))?
}

/// Frees the block, if it is in this thread's ledger.
///
/// # Safety
/// As for [`GlobalAlloc::dealloc`].
pub(super) unsafe fn give_back(block: *mut u8, layout: Layout) -> Option<()> {
    let give_back = |ledger: &mut Ledger| {
        let index = ledger.by_address.remove(&block.addr())?;
        match ledger.context {
            Context { purpose: Purpose::Gradients, in_collective: true, .. } => {
                ledger.in_flight.push(index)
            }
            _ => ledger.entries.push(Entry::Freed(index)),
        }
        match large_len(layout) {
            // SAFETY: these whole pages are the caller's, who is done with them.
            Some(len) => drop(unsafe { munmap(block.cast(), len) }),
            // SAFETY: a block of this layout came from `System`.
            None => unsafe { System.dealloc(block, layout) },
        }
        Some(())
    };
    is_booked(layout).then(|| with_ledger(give_back))??
}

impl Ledger {
    /// The peaks of the blocks that `counts` selects, given whether each is the host's: the amounts when
    /// their sum was greatest, and the greatest amount of each purpose.
    pub fn peaks(&self, counts: impl Fn(bool) -> bool) -> [Amounts; 2] {
        let [mut now, mut at_peak, mut highest] = [Amounts::default(); 3];
        for entry in &self.entries {
            let (Entry::Taken(index) | Entry::Freed(index)) = *entry;
            let Block { layout, purpose, on_host } = self.blocks[index];
            let (purpose, bytes) = (purpose as usize, usize::from(counts(on_host)) * layout.size());
            match entry {
                Entry::Taken(_) => now[purpose] += bytes,
                Entry::Freed(_) => now[purpose] -= bytes,
            }
            highest[purpose] = highest[purpose].max(now[purpose]);
            if now.iter().sum::<usize>() > at_peak.iter().sum() {
                at_peak = now;
            }
        }
        [at_peak, highest]
    }

    /// How far the allocator's own heap would have grown past the most that was in use.
    pub fn fragmentation(&self) -> usize {
        let (mut heap, mut resident, mut end) = (Heap::new(), 0, 0);
        heap.grow(0..usize::MAX / 2);
        let (mut starts, mut in_use, mut most) = (vec![0; self.blocks.len()], 0, 0);
        for entry in &self.entries {
            let (Entry::Taken(index) | Entry::Freed(index)) = *entry;
            let Some(len) = large_len(self.blocks[index].layout) else { continue };
            match entry {
                Entry::Taken(_) => {
                    starts[index] = heap.take(len).unwrap_or_default();
                    while heap.surplus().is_some() {}
                    (in_use, end) = (in_use + len, end.max(starts[index] + len));
                }
                Entry::Freed(_) => {
                    heap.give_back(starts[index], len);
                    in_use -= len;
                }
            }
            (most, resident) = (in_use.max(most), heap.resident().max(resident));
        }
        // The rest of the last page is left out, since it would hide the differences between small plans.
        resident.min(end).saturating_sub(most)
    }
}
