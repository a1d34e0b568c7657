//! Checks on a config, made before anything is allocated for it.

/// Past these limits a config is wrong, not large.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 12;

pub(crate) fn check_sizes(layers: (&str, usize), sizes: &[(&str, usize)]) -> Result<(), String> {
    sizes.iter().try_for_each(|(name, size)| check_size(name, *size).map(drop))?;
    within(layers.0, layers.1, MAX_LAYERS).map(drop)
}

pub(crate) fn check_size(name: &str, size: usize) -> Result<usize, String> {
    within(name, size, MAX_SIZE)
}

fn within(name: &str, size: usize, limit: usize) -> Result<usize, String> {
    if !(1..=limit).contains(&size) {
        return Err(format!("`{name}` is {size}, but must be from 1 to {limit}"));
    }
    Ok(size)
}

pub(crate) fn not_implemented(option: &str, value: impl std::fmt::Display) -> String {
    format!("`{option}` is {value}, which is not implemented")
}

pub(crate) fn invalid<T>(message: String) -> candle_core::Result<T> {
    Err(candle_fsdp::Error::Invalid(message).into())
}
