//! Parsers for the values that several flags take.

use std::time::Duration;

pub fn not_negative(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.)
        .ok_or("expected a number of at least 0".into())
}

pub fn minutes(text: &str) -> Result<Duration, String> {
    Duration::try_from_secs_f64(not_negative(text)? * 60.).map_err(|_| "it is too long".into())
}
