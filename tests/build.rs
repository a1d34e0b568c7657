//! Copies each Rust block of the manual to `OUT_DIR`, from where `manual/` includes it.
//!
//! A block is named after its page and heading, as in `training/one-call`. A second block under
//! the same heading is `training/one-call-2`.

use std::collections::HashMap;
use std::fs;
use std::io::Result;
use std::path::{Path, PathBuf};

fn main() -> Result<()> {
    for watched in ["../README.md", "../docs", "manual"] {
        println!("cargo::rerun-if-changed={watched}");
    }
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("manual");
    // A block that has left the manual must not live on here.
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    let places: String =
        files("manual", "rs")?.iter().map(fs::read_to_string).collect::<Result<_>>()?;
    let mut unplaced = String::new();
    for page in files("../docs", "md")?.into_iter().chain(["../README.md".into()]) {
        let stem = slug(&page.file_stem().unwrap_or_default().to_string_lossy());
        fs::create_dir_all(out.join(&stem))?;
        for (heading, code) in rust_blocks(&fs::read_to_string(&page)?) {
            let name = format!("{stem}/{heading}");
            fs::write(out.join(format!("{name}.rs")), code)?;
            let place = format!("block!({name:?})");
            if !places.contains(&place) {
                let message = format!("a Rust block of the manual needs {place} in tests/manual/");
                unplaced += &format!("compile_error!({message:?});\n");
            }
        }
    }
    fs::write(out.join("unplaced.rs"), unplaced)
}

fn files(folder: impl AsRef<Path>, extension: &str) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| path.extension().is_some_and(|e| e == extension)).collect())
}

/// Returns the name and the code of each block. The code is one expression, since `include!` takes no
/// more, and keeps the line numbers of the page for the compiler's messages.
fn rust_blocks(page: &str) -> Vec<(String, String)> {
    let (mut blocks, mut heading) = (Vec::new(), String::new());
    let mut counts = HashMap::<String, usize>::new();
    let mut lines = page.lines().enumerate();
    while let Some((number, line)) = lines.next() {
        if line.starts_with('#') {
            heading = slug(line);
        }
        let Some(language) = line.trim_start().strip_prefix("```") else { continue };
        let body = lines.by_ref().map(|(_, line)| line).take_while(|line| line.trim() != "```");
        let code = body.collect::<Vec<_>>().join("\n");
        if !language.starts_with("rust") {
            continue;
        }
        let count = counts.entry(heading.clone()).and_modify(|count| *count += 1).or_insert(1);
        let name = if *count == 1 { heading.clone() } else { format!("{heading}-{count}") };
        let is_program = code.starts_with("//!");
        let (open, close) = if is_program { ("{ mod program {", "} }") } else { ("{", "}") };
        blocks.push((name, format!("{}{open}\n{code}\n{close}\n", "\n".repeat(number))));
    }
    blocks
}

fn slug(text: &str) -> String {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("-").to_lowercase()
}
