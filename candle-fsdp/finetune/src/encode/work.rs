//! Running the encoders, with each rank on its share of the jobs.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::{Group, say};
use candle_fsdp_models::wan::WanConfig;
use candle_fsdp_models::wan::vae::Encoder;

use super::cache::{self, Cache};
use super::jobs::{Job, Jobs};
use crate::pipeline::{FirstFrames, Pipeline};
use crate::report::Counter;
use crate::video::{Frame, check_ffmpeg};

/// How often the ranks tell each other how far they are.
const PULSE: Duration = Duration::from_millis(200);

pub fn run(
    jobs: &Jobs,
    pipeline: &Pipeline,
    config: &WanConfig,
    cache: &Cache,
    ranks: &Group,
) -> Result<()> {
    if jobs.clips.is_empty() && jobs.captions.is_empty() {
        return Ok(());
    }
    if !jobs.clips.is_empty() {
        check_ffmpeg()?;
        let is_hidden = jobs.files.iter().any(|file| !file.path.exists());
        ensure!(
            !ranks.any(is_hidden)?,
            "not every rank sees the videos: put them on a disk that all hosts share"
        );
    }
    if ranks.rank() == 0 {
        let (clips, captions) = (
            jobs.clips.values().filter(|job| job.mask_factor.is_none()).count(),
            jobs.captions.len(),
        );
        say(format_args!(
            "encoding {clips} clip(s) and {captions} caption(s) into {}",
            cache.folder.display()
        ));
    }
    if !jobs.captions.is_empty() {
        let (paths, captions): (Vec<_>, Vec<_>) = jobs.captions.clone().into_iter().unzip();
        pipeline.text_encoder()?.encode_shares(&captions, |at, text| {
            cache::save(&paths[at], vec![("varlen_t5".into(), text)], Some(&captions[at]))
        })?;
    }
    if !jobs.clips.is_empty() {
        let first_frames =
            (config.conditioning_channels() > 0).then(|| pipeline.first_frames()).transpose()?;
        let vae = pipeline.vae_encoder()?;
        side_by_side("encoded", jobs.clips.len(), ranks, |progress| {
            encode_share(jobs, &share(jobs, ranks), &vae, first_frames.as_ref(), progress)
        })?;
    }
    ranks.barrier()?;
    cache.refresh();
    Ok(())
}

/// This rank's jobs, in the order in which their frames are decoded. Each job, from the largest down, goes to the
/// rank that has least so far.
fn share<'a>(jobs: &'a Jobs, ranks: &Group) -> Vec<(&'a PathBuf, &'a Job)> {
    let pixels = |job: &Job| job.cut.frames.len() * job.cut.size[0] * job.cut.size[1];
    let (mut all, mut loads) = (Vec::from_iter(&jobs.clips), vec![0; ranks.size()]);
    all.sort_by_key(|(_, job)| Reverse(pixels(job)));
    all.retain(|(_, job)| {
        let rank = (0..loads.len()).min_by_key(|rank| loads[*rank]).unwrap_or(0);
        loads[rank] += pixels(job);
        rank == ranks.rank()
    });
    all.sort_by_key(|(_, job)| (job.file, job.cut.size, job.cut.frames.start));
    all
}

fn encode_share(
    jobs: &Jobs,
    share: &[(&PathBuf, &Job)],
    vae: &Encoder,
    first_frames: Option<&FirstFrames>,
    progress: &Progress,
) -> Result<()> {
    for alike in
        share.chunk_by(|(_, one), (_, next)| (one.file, one.cut.size) == (next.file, next.cut.size))
    {
        let (file, size) = (&jobs.files[alike[0].1.file], alike[0].1.cut.size);
        // Clips may overlap, so the frames before number `next` are kept, back to the start of the clip at hand.
        let (mut frames, mut kept, mut next) =
            (file.video.frames()?, VecDeque::<Frame>::new(), 0usize);
        for (path, Job { cut, mask_factor, .. }) in alike {
            kept.drain(..kept.len().saturating_sub(next.saturating_sub(cut.frames.start)));
            for number in next.max(cut.frames.start)..cut.frames.end {
                kept.push_back(
                    frames.nth(number - next).context("a clip ends after its video")??.fitted(size),
                );
                next = number + 1;
            }
            file.check_is_unchanged()?;
            let clip = &kept.make_contiguous()[..cut.frames.len()];
            let tensors = match mask_factor {
                Some(factor) => mask(&clip[0], *factor),
                None => encode(clip, vae, first_frames),
            };
            cache::save(
                path,
                tensors.with_context(|| format!("cannot encode {}", file.path.display()))?,
                None,
            )?;
            progress.advance()?;
        }
    }
    Ok(())
}

fn encode(
    clip: &[Frame],
    vae: &Encoder,
    first_frames: Option<&FirstFrames>,
) -> Result<Vec<(String, Tensor)>> {
    let latents = vae.encode(clip.iter().map(|frame| Ok(frame.to_tensor()?)))?;
    let (_, frames, rows, columns) = latents.dims4()?;
    let mut tensors = vec![(format!("latents_{frames}x{rows}x{columns}"), latents)];
    if let Some(first_frames) = first_frames {
        let [width, height] = clip[0].size();
        let first = first_frames.encode(vae, &clip[0], [clip.len(), height, width])?;
        tensors.push((format!("latents_image_{frames}x{rows}x{columns}"), first.latents));
        tensors.extend(first.embeds.map(|embeds| ("clip".into(), embeds)));
    }
    Ok(tensors)
}

/// The red in the middle of each latent pixel, from 0 to 255, which bf16 holds exactly.
fn mask(image: &Frame, factor: usize) -> Result<Vec<(String, Tensor)>> {
    let [width, height] = image.size();
    let middles = |len| (factor / 2..len).step_by(factor);
    let reds = middles(height)
        .flat_map(|row| middles(width).map(move |column| image.rgb()[3 * (row * width + column)]));
    Ok(vec![(
        "mask".into(),
        Tensor::from_iter(reds, &Device::Cpu)?.reshape((height / factor, width / factor))?,
    )])
}

#[derive(Default)]
pub struct Progress {
    done: AtomicU32,
    has_failed: AtomicBool,
}

impl Progress {
    /// Counts a piece of work as done. It fails once another rank has.
    pub fn advance(&self) -> Result<()> {
        self.done.fetch_add(1, Relaxed);
        ensure!(!self.has_failed.load(Relaxed), "another rank has failed");
        Ok(())
    }
}

/// Runs each rank's `work`, which holds no collectives, and returns when all are done. A second thread adds up their
/// progress meanwhile, so no rank waits long enough in a collective to time out, however long a clip takes.
pub fn side_by_side(
    unit: &'static str,
    total: usize,
    ranks: &Group,
    work: impl FnOnce(&Progress) -> Result<()>,
) -> Result<()> {
    let (progress, (finish, finished)) = (&Progress::default(), channel());
    let report = move || {
        let (mut counter, mut shown, mut is_done) = (Counter::new(unit, total, ranks), 0, false);
        loop {
            if !is_done {
                match finished.recv_timeout(PULSE) {
                    Ok(()) => is_done = true,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return anyhow::Ok(()),
                }
            }
            let own =
                Tensor::new(&[[progress.done.load(Relaxed), u32::from(is_done)]], &Device::Cpu)?;
            let all = ranks.all_gather(&own)?.to_vec2::<u32>()?;
            let done = all.iter().map(|theirs| theirs[0]).sum();
            (std::mem::replace(&mut shown, done)..done).for_each(|_| counter.advance());
            if all.iter().all(|theirs| theirs[1] == 1) {
                return Ok(());
            }
        }
    };
    std::thread::scope(|scope| {
        let reporter =
            scope.spawn(move || report().inspect_err(|_| progress.has_failed.store(true, Relaxed)));
        let outcome = work(progress).map(move |()| _ = finish.send(()));
        reporter
            .join()
            .map_err(|_| anyhow!("the thread that reports progress panicked"))?
            .and(outcome)
    })
}
