//! Checks on a config, made before anything is allocated for it.

/// Past these limits a config is wrong, not large.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 12;

pub(crate) fn check_sizes(layers: (&str, usize), sizes: &[(&str, usize)]) -> Result<(), String> {
    let limited = sizes.iter().map(|size| (size, MAX_SIZE)).chain([(&layers, MAX_LAYERS)]);
    for ((name, size), limit) in limited {
        if !(1..=limit).contains(size) {
            return Err(format!("`{name}` is {size}, but must be from 1 to {limit}"));
        }
    }
    Ok(())
}

pub(crate) fn not_implemented(option: &str, value: impl std::fmt::Display) -> String {
    format!("`{option}` is {value}, which is not implemented")
}

pub(crate) fn invalid<T>(message: String) -> candle_core::Result<T> {
    Err(candle_fsdp::Error::Invalid(message).into())
}
