//! Messages for the user, from every crate of the project.

use std::fmt::Display;
use std::io::Write;

use tracing::subscriber::NoSubscriber;

/// The most characters of a line that are shown. Only quoted input makes a line this long.
const LINE_LIMIT: usize = 2000;

/// Prints to stderr. Unlike `eprintln!`, it does not panic when the reader of a pipe has gone.
pub fn say(message: impl Display) {
    let _ = std::io::stderr().write_all((printable(message) + "\n").as_bytes());
}

/// A warning for the program's `tracing` subscriber or, if it has none, for stderr.
pub fn warning(message: impl Display) {
    match tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
        true => say(format_args!("warning: {message}")),
        false => tracing::warn!(target: "candle_fsdp", "{}", printable(message)),
    }
}

/// A [`warning`], with the arguments of `format!`.
#[macro_export]
macro_rules! warn {
    ($($message:tt)*) => {
        $crate::console::warning(format_args!($($message)*))
    };
}

/// Makes a message safe to print. Messages quote files, whose control codes must not reach a terminal.
fn printable(message: impl Display) -> String {
    let show = |line: &str| {
        let mut characters = line.chars();
        let mut shown = String::new();
        for character in characters.by_ref().take(LINE_LIMIT) {
            match character.is_control() && character != '\t' {
                true => shown.extend(character.escape_default()),
                false => shown.push(character),
            }
        }
        shown.extend(characters.next().map(|_| '…'));
        shown
    };
    Vec::from_iter(message.to_string().split('\n').map(show)).join("\n")
}
