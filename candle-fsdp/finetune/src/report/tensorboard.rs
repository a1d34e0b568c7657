//! TensorBoard's event files: TFRecords that each hold an `Event` as a protocol buffer.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use candle_fsdp::train::Step;

use super::metrics::Cost;

// The numbers of fields, in TensorBoard's event.proto and summary.proto.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
const SESSION_STATUS: u8 = 1;
const SUMMARY_VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;
const IMAGE: u8 = 4;
const HEIGHT: u8 = 1;
const WIDTH: u8 = 2;
const COLORSPACE: u8 = 3;
const ENCODED_IMAGE: u8 = 4;

const STATUS_START: u64 = 1;
const RGB: u64 = 3;

/// This process's file in a run's folder. Readers go through the files in the order of their names.
pub struct Events {
    file: File,
    path: PathBuf,
    started: bool,
}

impl Events {
    pub fn create(folder: &Path) -> Result<Self> {
        let time = now();
        let (seconds, nanoseconds) = (time.as_secs(), time.subsec_nanos());
        let path = folder.join(format!("events.out.tfevents.{seconds:010}.{nanoseconds:09}"));
        let file = std::fs::create_dir_all(folder).and_then(|()| File::create_new(&path));
        let mut events =
            Self { file: file.with_context(|| cannot_write(folder))?, path, started: false };
        events.write(0, Message::default().bytes(FILE_VERSION, b"brain.Event:2"))?;
        Ok(events)
    }

    /// Writes the validation loss before the first step.
    pub fn baseline(&mut self, validation_loss: f64) -> Result<()> {
        self.scalars(0, &[("validation/loss", Some(validation_loss))])
    }

    pub fn step(&mut self, step: &Step, cost: Cost, validation_loss: Option<f64>) -> Result<()> {
        let scalars = [
            ("train/loss", Some(step.loss)),
            ("train/grad_norm", Some(step.grad_norm)),
            ("train/lr", Some(step.lr)),
            ("train/loss_scale", step.loss_scale),
            ("time/seconds", Some(cost.time.as_secs_f64())),
            ("time/samples_per_second", Some(step.samples as f64 / cost.time.as_secs_f64())),
            ("time/tokens_per_second", cost.tokens_per_second()),
            ("validation/loss", validation_loss),
        ];
        self.scalars(step.number, &scalars)
    }

    /// `file` is a PNG or a GIF of this width and height.
    pub fn picture(
        &mut self,
        tag: &str,
        step: u64,
        [width, height]: [usize; 2],
        file: &[u8],
    ) -> Result<()> {
        let image = Message::default().integer(HEIGHT, height as u64).integer(WIDTH, width as u64);
        let image = image.integer(COLORSPACE, RGB).bytes(ENCODED_IMAGE, file);
        self.summary(step, [Message::default().bytes(TAG, tag.as_bytes()).bytes(IMAGE, &image.0)])
    }

    fn scalars(&mut self, step: u64, scalars: &[(&str, Option<f64>)]) -> Result<()> {
        let values = scalars.iter().filter_map(|(tag, value)| {
            Some(
                Message::default().bytes(TAG, tag.as_bytes()).float(SIMPLE_VALUE, (*value)? as f32),
            )
        });
        self.summary(step, values)
    }

    fn summary(&mut self, step: u64, values: impl IntoIterator<Item = Message>) -> Result<()> {
        // A START event makes readers drop what earlier files have from this step on, which a resume has taken back.
        if !std::mem::replace(&mut self.started, true) {
            let start = Message::default().integer(SESSION_STATUS, STATUS_START);
            self.write(step, Message::default().bytes(SESSION_LOG, &start.0))?;
        }
        let summary = values
            .into_iter()
            .fold(Message::default(), |summary, value| summary.bytes(SUMMARY_VALUE, &value.0));
        self.write(step, Message::default().bytes(SUMMARY, &summary.0))
    }

    fn write(&mut self, step: u64, content: Message) -> Result<()> {
        let Message(event) = content.double(WALL_TIME, now().as_secs_f64()).integer(STEP, step);
        let len = (event.len() as u64).to_le_bytes();
        // One write, so that a reader seldom sees half a record.
        let record = [&len[..], &checksum(&len), &event, &checksum(&event)].concat();
        self.file.write_all(&record).with_context(|| cannot_write(&self.path))
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write TensorBoard's events to {}", path.display())
}

/// CRC-32C, masked as TFRecords have it.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let add = |crc: u32, byte: &u8| {
        (0..8).fold(crc ^ u32::from(*byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78))
    };
    (!bytes.iter().fold(!0, add)).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// A protocol buffer. Each field is a byte with its number and wire type, and then its value.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn integer(self, field: u8, value: u64) -> Self {
        self.then(&[field << 3]).varint(value)
    }

    fn double(self, field: u8, value: f64) -> Self {
        self.then(&[field << 3 | 1]).then(&value.to_le_bytes())
    }

    fn bytes(self, field: u8, value: &[u8]) -> Self {
        self.then(&[field << 3 | 2]).varint(value.len() as u64).then(value)
    }

    fn float(self, field: u8, value: f32) -> Self {
        self.then(&[field << 3 | 5]).then(&value.to_le_bytes())
    }

    fn varint(self, value: u64) -> Self {
        match value >> 7 {
            0 => self.then(&[value as u8]),
            rest => self.then(&[value as u8 | 0x80]).varint(rest),
        }
    }

    fn then(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}
