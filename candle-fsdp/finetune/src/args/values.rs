//! Parsers for the values that several flags take.

use std::time::Duration;

pub fn not_negative(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.)
        .ok_or("expected a number of at least 0".into())
}

pub fn below_one(text: &str) -> Result<f64, &'static str> {
    let number = not_negative(text).ok().filter(|number| *number < 1.);
    number.ok_or("expected a number of at least 0 and less than 1")
}

/// One item of a list, which people write with spaces after its commas.
pub fn list_item(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned())
        .filter(|item| !item.is_empty())
        .ok_or("an item of the list is empty")
}

pub fn minutes(text: &str) -> Result<Duration, String> {
    Duration::try_from_secs_f64(not_negative(text)? * 60.).map_err(|_| "it is too long".into())
}
