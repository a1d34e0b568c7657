//! Library errors, in the words of the command line.

use crate::memory::advice;

/// The driver's name for a GPU's lack of memory.
const GPU_IS_FULL: &str = "CUDA_ERROR_OUT_OF_MEMORY";

/// The message of an error, with our flags where the library names its own arguments.
pub fn with_flags(error: anyhow::Error) -> String {
    let flags =
        [("alpha", "--lora-alpha"), ("dtype", "--save-dtype"), ("strictness", "--allow-unused")];
    let mut message = format!("{error:#}");
    if message.contains(GPU_IS_FULL) {
        message = format!("{message}. {}", advice());
    }
    match error.downcast_ref::<candle_fsdp::Error>() {
        Some(own) => message.replace(&own.to_string(), &own.with_flags(&flags)),
        None => message,
    }
}
