//! Which of the CPU's tensors a thread takes for a GPU's. Outside rehearsals, none.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use candle_core::Tensor;
use candle_fsdp_kernels::gpu::Gpu;

struct Emulated {
    gpu: Arc<dyn Gpu>,
    /// The tensors that stay on the host, by the address of their storage. Holding them keeps an address from being reused.
    on_host: HashMap<usize, Tensor>,
}

thread_local! {
    static EMULATED: RefCell<Option<Emulated>> = const { RefCell::new(None) };
}

fn key(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// Runs `work` with this thread treating the CPU's tensors as those of `gpu`.
pub(crate) fn emulate<T>(gpu: Arc<dyn Gpu>, work: impl FnOnce() -> T) -> T {
    instead(Some(Emulated { gpu, on_host: HashMap::new() }), work)
}

fn instead<T>(inner: Option<Emulated>, work: impl FnOnce() -> T) -> T {
    /// A panic must not leave the thread on a rehearsal's GPU, which computes nothing.
    struct Restore(Option<Emulated>);

    impl Drop for Restore {
        fn drop(&mut self) {
            EMULATED.set(self.0.take());
        }
    }

    let _restore = Restore(EMULATED.replace(inner));
    work()
}

pub(super) fn gpu() -> Option<Arc<dyn Gpu>> {
    EMULATED.with_borrow(|emulated| Some(emulated.as_ref()?.gpu.clone()))
}

pub(super) fn keep_on_host(tensor: &Tensor) {
    EMULATED.with_borrow_mut(|emulated| {
        emulated.as_mut().map(|emulated| emulated.on_host.insert(key(tensor), tensor.clone()))
    });
}

pub(super) fn is_kept_on_host(tensor: &Tensor) -> bool {
    EMULATED.with_borrow(|emulated| {
        emulated.as_ref().is_some_and(|emulated| emulated.on_host.contains_key(&key(tensor)))
    })
}

/// Runs `work`, whose tensors are all on the device of `tensor`. An emulated GPU must be told so, since
/// it can tell an offloaded shard from its own tensors, but not what candle has made from one.
pub(crate) fn beside<T>(tensor: &Tensor, work: impl FnOnce() -> T) -> T {
    if is_kept_on_host(tensor) { instead(None, work) } else { work() }
}
