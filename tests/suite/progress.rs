//! TensorBoard's event files and the timeline. `benches/check_progress.py` reads both with their own tools.

use std::collections::BTreeMap;
use std::path::Path;

use candle_fsdp::{Timeline, World};
use serde_json::Value;

use crate::run::Run;
use crate::support::*;

/// The fields of a protocol buffer. An integer comes as eight bytes.
fn fields(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
    fn varint(bytes: &mut &[u8]) -> u64 {
        let byte = *bytes.split_off_first().unwrap();
        u64::from(byte & 0x7f) | if byte < 0x80 { 0 } else { varint(bytes) << 7 }
    }
    let mut fields = Vec::new();
    while let Some(&key) = bytes.split_off_first() {
        let len = match key & 7 {
            0 => None,
            1 => Some(8),
            2 => Some(varint(&mut bytes) as usize),
            _ => Some(4),
        };
        fields.push(match len {
            Some(len) => (key >> 3, bytes.split_off(..len).unwrap().into()),
            None => (key >> 3, varint(&mut bytes).to_le_bytes().into()),
        });
    }
    fields
}

/// One series, as TensorBoard shows it.
fn series(folder: &Path, tag: &str) -> Vec<(u64, f32)> {
    let mut paths = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    let mut series = Vec::new();
    for bytes in paths.iter().map(|path| std::fs::read(path).unwrap()) {
        let mut rest = &*bytes;
        while let Some(head) = rest.split_off(..12) {
            let len = u64::from_le_bytes(head[..8].try_into().unwrap()) as usize;
            let event = BTreeMap::from_iter(fields(&rest.split_off(..len + 4).unwrap()[..len]));
            let step = u64::from_le_bytes(event[&2][..].try_into().unwrap());
            if event.contains_key(&7) {
                series.retain(|(earlier, _)| *earlier < step);
            }
            for (_, value) in event.get(&5).into_iter().flat_map(|summary| fields(summary)) {
                let value = BTreeMap::from_iter(fields(&value));
                let number = f32::from_le_bytes(value[&2][..].try_into().unwrap());
                series.extend((value[&1] == tag.as_bytes()).then_some((step, number)));
            }
        }
    }
    series
}

#[test]
fn events_equal_the_metrics_after_a_resume_that_takes_steps_back() {
    let run = Run::new("wan", "--nproc 2 --batch-size 2 --checkpoint-every 2 --tensorboard events");
    run.finish("--steps 4");
    std::fs::remove_dir_all(run.path("saved/step-00000004")).unwrap();
    run.finish("--steps 3 --lr 1e-2 --resume");
    let lines = read_lines(&run.path("metrics.jsonl"));
    assert_eq!(lines.len(), 3);
    for tag in ["train/loss", "train/grad_norm", "train/lr", "time/seconds"] {
        let values =
            lines.iter().map(|line| line[tag.split_once('/').unwrap().1].as_f64().unwrap());
        assert_eq!(
            series(&run.path("events"), tag),
            Vec::from_iter((1..).zip(values.map(|value| value as f32)))
        );
    }
    // The length of the first record, with the checksum that TensorBoard's own writer gives it.
    let file = run.path("events").read_dir().unwrap().next().unwrap().unwrap();
    assert_eq!(
        std::fs::read(file.path()).unwrap()[..12],
        [26, 0, 0, 0, 0, 0, 0, 0, 18, 155, 216, 45]
    );
}

/// The slices of each track, by its process and thread.
fn tracks(path: &Path) -> BTreeMap<String, Vec<Value>> {
    let Value::Array(events) = read_json(path) else { panic!("not an array") };
    let name = |kind: &str, id: &str, slice: &Value| {
        let label = events.iter().find(|event| event["name"] == kind && event[id] == slice[id]);
        label.unwrap()["args"]["name"].as_str().unwrap()
    };
    let mut tracks = BTreeMap::<_, Vec<_>>::new();
    for slice in events.iter().filter(|event| event["ph"] == "X") {
        let track = [name("process_name", "pid", slice), name("thread_name", "tid", slice)];
        tracks.entry(track.join(" ")).or_default().push(slice.clone());
    }
    tracks
}

fn named<'a>(slices: &'a [Value], start: &str) -> Vec<&'a Value> {
    slices.iter().filter(|slice| slice["name"].as_str().unwrap().starts_with(start)).collect()
}

fn times(slice: &Value) -> (f64, f64) {
    let [start, length] = ["ts", "dur"].map(|key| slice[key].as_f64().unwrap());
    (start, start + length)
}

#[test]
fn a_timeline_has_each_ranks_passes_and_all_that_it_sent() {
    let run = Run::new("wan", "--nproc 2 --batch-size 2 --steps 3 --activation-checkpointing");
    run.finish("--timeline traces/run.json --timeline-steps 2");
    let (tracks, lines) =
        (tracks(&run.path("traces/run.json")), read_lines(&run.path("metrics.jsonl")));
    assert_eq!(tracks.len(), 4);
    for rank in 0..2 {
        let [compute, collectives] =
            ["compute", "collectives"].map(|track| &tracks[&format!("rank {rank} {track}")]);
        for name in
            ["step", "forward root", "recompute blocks.1", "backward blocks.0.ffn", "optimizer"]
        {
            assert_eq!(named(compute, name).len(), 2, "{name}");
        }
        for ((start, end), (other, other_end)) in
            compute.iter().flat_map(|a| compute.iter().map(move |b| (times(a), times(b))))
        {
            assert!(!(start < other && other < end && end < other_end), "spans must nest");
        }
        let (start, end) = times(named(compute, "step 2")[0]);
        let within = collectives.iter().filter(|slice| (start..end).contains(&times(slice).0));
        let sent: u64 = within.map(|slice| slice["args"]["sent_bytes"].as_u64().unwrap()).sum();
        assert_eq!(lines[1]["sent_bytes"], sent);
    }
}

#[cfg(feature = "cuda")]
#[test]
fn a_timeline_shows_the_collectives_of_gpus() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let record = |mesh: &candle_fsdp::Mesh| {
        let model = seeded(mesh, Default::default(), linears(2))?;
        let mut timeline = Timeline::create(file.path(), mesh.all())?;
        timeline.start()?;
        mesh.all().upload(&noise((1, 4), 0))?.apply(&model)?.sum_all()?.backward()?;
        Ok(timeline.write()?)
    };
    on_gpus(2, 2, record).unwrap();
    let collectives = &tracks(file.path())["rank 1 collectives"];
    assert!(!named(collectives, "the all-gather of unit").is_empty());
    assert_eq!(named(collectives, "the reduce-scatter of unit").len(), 2);
}

#[test]
fn spans_cost_nothing_unless_recorded_and_are_bounded() {
    let (world, file) = (World::single().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let mut timeline = Timeline::create(file.path(), &world).unwrap();
    drop(world.span(|| unreachable!("it has not started")));
    assert_fails(timeline.write(), &["not been started"]);
    timeline.start().unwrap();
    assert_fails(timeline.start(), &["already"]);
    (0..(1 << 17) + 10).for_each(|_| drop(world.span(String::new)));
    timeline.write().unwrap();
    assert_eq!(std::fs::read_to_string(file.path()).unwrap().matches("\"X\"").count(), 1 << 17);
    drop(timeline);
    drop(world.span(|| unreachable!("it has ended")));
}

#[test]
fn files_that_cannot_be_written_are_refused_before_training() {
    for (flags, message) in [
        ("--tensorboard /dev/null/events", "cannot write TensorBoard's events"),
        ("--timeline /dev/null/run.json", "cannot write the timeline"),
        ("--timeline-steps 2", "--timeline"),
    ] {
        let run = Run::new("wan", "--nproc 2");
        assert_says(&fails(&mut run.command(flags)), &[message]);
        assert_eq!(run.logged_steps(), 0);
    }
}
