//! Library errors, in the words of the command line.

/// The message of an error, with our flags where the library names its own arguments.
pub fn with_flags(error: anyhow::Error) -> String {
    let flags =
        [("alpha", "--lora-alpha"), ("dtype", "--save-dtype"), ("strictness", "--allow-unused")];
    let message = format!("{error:#}");
    match error.downcast_ref::<candle_fsdp::Error>() {
        Some(own) => message.replace(&own.to_string(), &own.with_flags(&flags)),
        None => message,
    }
}
