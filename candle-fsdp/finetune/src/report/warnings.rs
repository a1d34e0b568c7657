//! The library's log messages, on the terminal.

use tracing_subscriber::EnvFilter;

/// From now on, prints warnings and which attention a GPU uses. `RUST_LOG` can ask for more or less.
/// A program that has set its own `tracing` subscriber keeps it.
pub fn show_warnings() {
    let asked = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default();
    let filter =
        EnvFilter::new(format!("warn,candle_fsdp_kernels=info,{asked}").trim_end_matches(','));
    let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        // Otherwise the subscriber would report a closed stderr on stderr, and panic.
        .log_internal_errors(false)
        .with_ansi(is_terminal)
        .without_time()
        .with_target(false)
        .try_init()
        .ok();
}
