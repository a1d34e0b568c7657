//! The program's allocator, which says what to do when memory runs out. Rust's own would only abort.

use std::cell::Cell;
use std::sync::OnceLock;

use candle_fsdp::{ReusingAllocator, say};
use candle_fsdp_kernels::memory::WatchedAllocator;
use indicatif::HumanBytes;

#[global_allocator]
static ALLOCATOR: WatchedAllocator =
    WatchedAllocator { inner: ReusingAllocator::new(), before, failed };

/// What would need less memory.
pub static ADVICE: OnceLock<String> = OnceLock::new();
/// Smaller blocks count against no budget, since any work takes and frees many.
const COUNTED: usize = 1 << 10;

thread_local! {
    /// The bytes that this thread's template may still ask for, and the line that it renders.
    static BUDGET: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

/// Ends the program if `render` asks for more than `bytes` in all. A template can build a string of any
/// size in a few steps, and its engine has no limit on that, nor a way to be stopped.
pub fn limit_template<T>(bytes: usize, line: usize, render: impl FnOnce() -> T) -> T {
    BUDGET.set(Some((bytes, line)));
    let rendered = render();
    BUDGET.set(None);
    rendered
}

extern "C" fn before(size: usize) {
    if size >= COUNTED
        && let Some((left, line)) = BUDGET.take()
    {
        match left.checked_sub(size) {
            Some(left) => BUDGET.set(Some((left, line))),
            None => end(format_args!(
                "the chat template writes too much for the conversation in line {line}"
            )),
        }
    }
}

extern "C" fn failed(size: usize) {
    // With not even this much left, there is no room for a message.
    if size >= COUNTED * 16 {
        let advice = ADVICE.get().map_or("a smaller job", String::as_str);
        end(format_args!(
            "there is no memory for {} more. Try {advice}; --plan tells what fits",
            HumanBytes(size as u64)
        ));
    }
}

fn end(cause: std::fmt::Arguments) -> ! {
    say(format_args!("error: {cause}"));
    std::process::exit(1)
}
