//! The one way in which the bytes of a file become text.

/// Decodes UTF-8, and drops the byte-order mark that Windows editors put first. Any other encoding
/// is an error, never a guess.
pub fn decode_text(bytes: &[u8]) -> Result<&str, std::str::Utf8Error> {
    str::from_utf8(bytes).map(|text| text.strip_prefix('\u{feff}').unwrap_or(text))
}

#[cfg(test)]
mod tests {
    use super::decode_text;

    #[test]
    fn only_a_leading_mark_is_dropped_and_other_encodings_are_refused() {
        assert_eq!(decode_text("\u{feff}a\u{feff}".as_bytes()), Ok("a\u{feff}"));
        assert!(decode_text(b"caf\xe9").is_err() && decode_text(b"\xff\xfea\0").is_err());
    }
}
