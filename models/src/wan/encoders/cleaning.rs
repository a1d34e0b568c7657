//! The cleaning that every prompt gets before Wan's tokenizer.

use unicode_normalization_alignments::UnicodeNormalization;

/// Text that is escaped more often than this is not ordinary text.
const MOST_ROUNDS: usize = 16;

/// Does what Wan-AI's code and diffusers do with `ftfy` and `html.unescape`.
///
/// It unescapes HTML, straightens quotes, splits ligatures, narrows full-width forms, drops control characters,
/// composes accents and collapses white space. Unlike `ftfy`, it does not guess at text that was once decoded
/// with the wrong encoding, such as `cafÃ©`.
pub fn clean_prompt(prompt: &str) -> String {
    let (mut fixed, mut may_be_html) = (String::new(), false);
    for line in prompt.split_inclusive('\n') {
        // From the first tag on, ftfy leaves entities alone.
        may_be_html |= line.contains('<');
        let mut line = line.to_owned();
        for _ in 0..MOST_ROUNDS {
            let next = fix(&if may_be_html { line.clone() } else { unescape_closed(&line) });
            if std::mem::replace(&mut line, next) == line {
                break;
            }
        }
        fixed += &line;
    }
    let unescaped = htmlize::unescape(htmlize::unescape(fixed));
    Vec::from_iter(unescaped.split_whitespace()).join(" ")
}

/// Unescapes the entities that end in a semicolon.
fn unescape_closed(text: &str) -> String {
    let mut pieces = text.split('&');
    let mut unescaped = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let entity = piece.split_once(';').and_then(|(name, rest)| {
            let entity = htmlize::unescape(format!("&{name};")).into_owned();
            (!entity.ends_with(';')).then(|| entity + rest)
        });
        unescaped += &entity.unwrap_or_else(|| format!("&{piece}"));
    }
    unescaped
}

fn fix(text: &str) -> String {
    let mut fixed = String::with_capacity(text.len());
    for letter in without_terminal_codes(text).chars() {
        match letter {
            // HTML reads these numbers as Windows-1252 does, which is what they usually were.
            '\u{80}'..='\u{9f}' => fixed += &htmlize::unescape(format!("&#{};", u32::from(letter))),
            'ﬅ' => fixed += "ſt",
            'Ĳ'
            | 'ĳ'
            | 'ŉ'
            | 'Ǆ'..='ǌ'
            | 'Ǳ'..='ǳ'
            | 'ﬀ'..='ﬆ'
            | '\u{3000}'
            | '\u{ff01}'..='\u{ffef}' => {
                fixed.extend([letter].into_iter().nfkc().map(|(letter, _)| letter));
            }
            '\u{2bc}' | '\u{2018}'..='\u{201b}' => fixed.push('\''),
            '\u{201c}'..='\u{201f}' => fixed.push('"'),
            '\0'..='\x08' | '\x0b' | '\x0e'..='\x1f' | '\x7f' => {}
            '\u{206a}'..='\u{206f}' | '\u{feff}' | '\u{fff9}'..='\u{fffc}' => {}
            _ => fixed.push(letter),
        }
    }
    fixed.nfc().map(|(letter, _)| letter).collect()
}

fn without_terminal_codes(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let after_numbers = piece.trim_start_matches(|c: char| c.is_ascii_digit() || c == ';');
        match after_numbers.strip_prefix(|c: char| c.is_ascii_alphabetic()) {
            Some(rest) => plain += rest,
            None => plain.extend(["[", piece]),
        }
    }
    plain
}
