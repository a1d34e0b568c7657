//! What a file's own bytes say about it, where ffmpeg does not tell or its versions disagree.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The most bytes of EXIF data that are searched for the orientation.
const EXIF_BYTES: u64 = 1 << 16;
const ORIENTATION_TAG: u32 = 0x112;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Format {
    /// One picture, with ffmpeg's name for its codec and EXIF's orientation, from 1 to 8.
    Still {
        codec: String,
        orientation: u32,
    },
    Moving,
}

impl Format {
    /// The extension is ignored, since many a `.jpg` from the web is a WebP.
    pub fn of(file: &File) -> Result<Self> {
        let bytes = Bytes { file, len: file.metadata()?.len() };
        ensure!(bytes.len > 0, "it is empty");
        let still = |codec: &str, exif: Option<Vec<u8>>| Self::Still {
            codec: codec.into(),
            orientation: exif.and_then(|exif| orientation(&exif)).unwrap_or(1),
        };
        Ok(match &bytes.at(0, 12)[..] {
            [0xff, 0xd8, 0xff, ..] => still("mjpeg", bytes.exif_of_jpeg()),
            [b'B', b'M', ..] => still("bmp", None),
            [0x89, b'P', b'N', b'G', ..] if bytes.png_chunk(b"acTL").is_some() => Self::Moving,
            [0x89, b'P', b'N', b'G', ..] => {
                ensure!(bytes.png_chunk(b"IEND").is_some(), "it is truncated");
                still("png", bytes.png_chunk(b"eXIf"))
            }
            [b'R', b'I', b'F', b'F', rest @ ..] if rest.len() == 8 => {
                // A writer that cannot seek leaves the length at all ones.
                let stated = little_endian(&rest[..4]);
                ensure!(
                    stated == u32::MAX || u64::from(stated) + 7 <= bytes.len,
                    "it is truncated"
                );
                if &rest[4..] != b"WEBP" {
                    return Ok(Self::Moving);
                }
                ensure!(
                    bytes.webp_chunk(b"ANIM").is_none(),
                    "it is an animated WebP, which ffmpeg does not read: save it as an mp4 or a GIF"
                );
                still("webp", bytes.webp_chunk(b"EXIF"))
            }
            [b'G', b'I', b'F', b'8', ..] => {
                // A GIF ends with an empty block and a semicolon, which some writers pad.
                let tail = bytes.at(bytes.len.saturating_sub(4096), 4096);
                let end = tail.iter().rposition(|byte| !b"\0\r\n ".contains(byte)).unwrap_or(0);
                ensure!(tail[..=end].ends_with(b"\0;"), "it is truncated");
                Self::Moving
            }
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => {
                ensure!(!bytes.ends_within_a_box(), "it is truncated");
                Self::Moving
            }
            _ => Self::Moving,
        })
    }
}

struct Bytes<'a> {
    file: &'a File,
    len: u64,
}

impl Bytes<'_> {
    /// Up to `count` bytes: fewer at the end of the file, and none if it cannot be read.
    fn at(&self, start: u64, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; count.min(self.len.saturating_sub(start)) as usize];
        self.file.read_exact_at(&mut bytes, start).map_or(Vec::new(), |()| bytes)
    }

    fn png_chunk(&self, name: &[u8; 4]) -> Option<Vec<u8>> {
        self.chunk(8, |head| {
            let len = u64::from(big_endian(&head[..4]));
            (&head[4..] == name, len, len + 4)
        })
    }

    fn webp_chunk(&self, name: &[u8; 4]) -> Option<Vec<u8>> {
        self.chunk(12, |head| {
            let len = u64::from(little_endian(&head[4..]));
            (&head[..4] == name, len, len.next_multiple_of(2))
        })
    }

    /// The start of the first wanted chunk. From a chunk's header, `parse` tells whether it is wanted, the
    /// length of its data, and the bytes from there to the next header.
    fn chunk(&self, mut at: u64, parse: impl Fn(&[u8; 8]) -> (bool, u64, u64)) -> Option<Vec<u8>> {
        loop {
            let head: [u8; 8] = self.at(at, 8).try_into().ok().filter(|head| *head != [0; 8])?;
            let (is_wanted, len, to_next) = parse(&head);
            if is_wanted {
                return Some(self.at(at + 8, len.min(EXIF_BYTES)));
            }
            at += 8 + to_next;
        }
    }

    /// Whether an mp4 ends within its index or its samples. Phones append other data, which is not in boxes.
    fn ends_within_a_box(&self) -> bool {
        let mut at = 0u64;
        while let Ok(head) = <[u8; 16]>::try_from(self.at(at, 16)) {
            let len = match big_endian(&head[..4]) {
                1 => u64::from(big_endian(&head[8..12])) << 32 | u64::from(big_endian(&head[12..])),
                len => len.into(),
            };
            at = at.saturating_add(len);
            if len < 8 || at > self.len {
                return at > self.len && matches!(&head[4..8], b"moov" | b"moof" | b"mdat");
            }
        }
        false
    }

    fn exif_of_jpeg(&self) -> Option<Vec<u8>> {
        let mut at = 2;
        // The picture starts at the marker 0xda.
        while let [0xff, marker @ (..=0xd9 | 0xdb..), rest @ ..] = &self.at(at, 8)[..] {
            let len = u64::from(big_endian(rest.get(..2)?));
            if *marker == 0xe1 && &rest[2..] == b"Exif" {
                return Some(self.at(at + 4, len));
            }
            at += 2 + len;
        }
        None
    }
}

/// EXIF data is a TIFF file, whose first directory has entries of 12 bytes.
fn orientation(exif: &[u8]) -> Option<u32> {
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let parse = if tiff.starts_with(b"II") { little_endian } else { big_endian };
    let number = |at: usize, len: usize| tiff.get(at..at + len).map(parse);
    let directory = number(4, 4)? as usize;
    let mut entries = (0..number(directory, 2)? as usize).map(|nth| directory + 2 + 12 * nth);
    let entry = entries.find(|at| number(*at, 2) == Some(ORIENTATION_TAG))?;
    number(entry + 8, 2)
}

fn big_endian(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rfold(0, |number, byte| number << 8 | u32::from(*byte))
}
