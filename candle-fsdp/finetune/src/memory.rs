//! The process's memory: an allocator that says what to do when it runs out, and its peak.

use std::cell::Cell;
use std::sync::OnceLock;

use candle_fsdp::{ReusingAllocator, say};
pub use candle_fsdp_kernels::memory::WatchedAllocator;
use indicatif::HumanBytes;

/// Gives the program `finetune`'s global allocator. Write it once, outside any function.
///
/// The allocator is a [`candle_fsdp::ReusingAllocator`], which `--plan` needs. When memory runs out, it
/// names the flags that would need less and exits with code 1, where Rust's own would abort. It also ends a
/// chat template that writes without bound. An allocator cannot return an error, so this is a macro: the
/// program chooses to exit, and the library never does.
#[macro_export]
macro_rules! global_allocator {
    () => {
        const _: () = {
            extern "C" fn before(size: usize) {
                if $crate::memory::report_if_over_budget(size) {
                    ::std::process::exit(1)
                }
            }

            extern "C" fn failed(size: usize) {
                if $crate::memory::report_out_of_memory(size) {
                    ::std::process::exit(1)
                }
            }

            #[global_allocator]
            static ALLOCATOR: $crate::memory::WatchedAllocator =
                $crate::memory::allocator(before, failed);
        };
    };
}

/// The changes to this run's flags that would need less memory.
pub(crate) static ADVICE: OnceLock<String> = OnceLock::new();
/// Smaller blocks count against no budget, since any work takes and frees many.
const SMALLEST_COUNTED: usize = 1 << 10;

thread_local! {
    /// The bytes that this thread's template may still ask for, and the line that it renders.
    static BUDGET: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// For [`global_allocator!`].
pub const fn allocator(
    before: extern "C" fn(usize),
    failed: extern "C" fn(usize),
) -> WatchedAllocator {
    WatchedAllocator { inner: ReusingAllocator::new(), before, failed }
}

/// Has the allocator end the program if `render` asks for more than `bytes` in all. A template can build a
/// string of any size in a few steps, and its engine has no limit on that, nor a way to be stopped.
pub(crate) fn limit_template<T>(bytes: usize, line: usize, render: impl FnOnce() -> T) -> T {
    BUDGET.set(Some((bytes, line)));
    let rendered = render();
    BUDGET.set(None);
    rendered
}

/// Charges an allocation to this thread's template, if one is running. Returns whether that exceeded its
/// budget, which has then been reported.
#[inline]
pub fn report_if_over_budget(size: usize) -> bool {
    if size >= SMALLEST_COUNTED
        && let Some((left, line)) = BUDGET.take()
    {
        let Some(left) = left.checked_sub(size) else {
            say(format_args!(
                "error: the chat template writes too much for the conversation in line {line}"
            ));
            return true;
        };
        BUDGET.set(Some((left, line)));
    }
    false
}

/// Reports a failed allocation, and returns whether it could. After a small one there is no room for a message.
pub fn report_out_of_memory(size: usize) -> bool {
    let has_room = size >= SMALLEST_COUNTED * 16;
    if has_room {
        say(format_args!(
            "error: there is no memory for {} more. {}",
            HumanBytes(size as u64),
            advice()
        ));
    }
    has_room
}

/// Lists `ways` to save memory, and then those that are always open.
pub(crate) fn list_savings(ways: &[&str]) -> String {
    [ways, &["more ranks or smaller samples"]].concat().join(", ")
}

/// What to do about a lack of memory.
pub(crate) fn advice() -> String {
    let ways = ADVICE.get().map_or("a smaller job", String::as_str);
    format!("Try {ways}; --plan tells what fits, and --memory-limit chooses flags that do")
}

/// The most memory that this process has had resident, in bytes.
pub fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}
