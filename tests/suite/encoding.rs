//! Training on videos and images, and `wan-encode`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Stdio;

use candle_core::{Device, safetensors};

use crate::clips::assert_alike;
use crate::support::*;
use crate::video::ffmpeg;

/// The flags with which the Python script of the first release wrote the caches of tests/fixtures/encoded.
const RECORDED: &str = "--size 64 32 --frames 11 --fps 16";
const SMALL: &str = "--data videos --size 64 32 --frames 11 --cache-dir cache";
const EACH: &str = "--batch-size 1 --epochs 1";

/// A folder with a pipeline as `model`, and two videos and an image in `videos`.
pub fn with_videos(pipeline: &str) -> Folder {
    let folder = Folder::empty();
    symlink(fixture("pipelines").join(pipeline), folder.path("model")).unwrap();
    copy_folder(&fixture("encoded/videos"), &folder.path("videos"));
    folder
}

fn visible_names(folder: &Path) -> BTreeSet<String> {
    let names =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.starts_with('.')).collect()
}

#[test]
fn wan_encode_writes_the_files_of_the_python_script() {
    for (pipeline, ranks) in [("t2v", 1), ("i2v", 2), ("ti2v", 4)] {
        let (folder, recorded) = (with_videos(pipeline), fixture("encoded").join(pipeline));
        let flags = format!("videos out --model model --nproc {ranks} {RECORDED}");
        let printed = succeeds(&mut folder.run("wan-encode", &flags));
        assert_says(
            &printed,
            &["my_cat.mkv: 9 frame(s) of 64x32: 0.6 of its 0.8 seconds, at 16 frames a second"],
        );
        assert_eq!(visible_names(&folder.path("out")), visible_names(&recorded));
        for name in visible_names(&recorded) {
            let paths = [folder.path("out").join(&name), recorded.join(&name)];
            let metadata = |path| candle_fsdp::read_header(path).unwrap().1.metadata().clone();
            assert_eq!(metadata(&*paths[0]), metadata(&*paths[1]));
            let [got, want] = paths.map(|path| safetensors::load(path, &Device::Cpu).unwrap());
            assert_eq!(BTreeSet::from_iter(got.keys()), BTreeSet::from_iter(want.keys()));
            // The script ran its text encoder in bf16. The rest may differ in the last bit of a few values.
            for (key, want) in want {
                let limit = if key.starts_with("varlen_t5") { 2e-2 } else { 1e-3 };
                assert_close(&got[&key], &want, limit, &format!("{pipeline} {name} {key}"));
            }
        }
        // A cache of the first release still opens.
        assert_eq!(folder.losses(&format!("--data {} {EACH}", recorded.display())).len(), 3);
    }
}

#[test]
fn videos_train_as_their_encoded_clips_do_on_any_ranks() {
    let folder = with_videos("i2v");
    succeeds(&mut folder.run("wan-encode", &format!("videos out --model model {RECORDED}")));
    let flags = "--batch-size 2 --steps 3";
    let want = folder.losses(&format!("--data out {flags}"));
    assert_alike(&folder.losses(&format!("{SMALL} {flags} --nproc 2")), &want);

    let saved = "--checkpoint-dir run --resume --validation-data videos --validation-timesteps 1";
    succeeds(&mut folder.finetune(&format!("{SMALL} {saved} --steps 1")));
    // A whole cache needs no ffmpeg.
    let printed = succeeds(folder.finetune(&format!("{SMALL} {saved} --steps 2")).env("PATH", ""));
    assert_says(&printed, &["resuming after step 1", "validation"]);
    folder.write("videos/dog.txt", "a red dog");
    assert_says(
        &fails(&mut folder.finetune(&format!("{SMALL} {saved} --steps 3"))),
        &["--accept-changes"],
    );
}

#[test]
fn only_what_has_changed_is_encoded_again() {
    let folder = with_videos("t2v");
    let encode = |flags: &str| {
        let printed = succeeds(
            &mut folder.run("wan-encode", &format!("videos out --model model {RECORDED} {flags}")),
        );
        let line = printed.lines().find_map(|line| line.strip_prefix("encoding "));
        line.map_or("nothing".into(), |line| line.split(" into").next().unwrap().to_owned())
    };
    assert_eq!(encode(""), "3 clip(s) and 3 caption(s)");
    // The same caption as Notepad saves it, and a file under another name.
    let utf16 = "\u{feff}a red\r\ncat runs\r\n\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    folder.write("videos/my_cat.txt", Vec::from_iter(utf16));
    for (from, to) in [("dog.mp4", "-d:g %d.MP4"), ("dog.txt", "-d:g %d.TXT")] {
        std::fs::rename(folder.path("videos").join(from), folder.path("videos").join(to)).unwrap();
    }
    assert_eq!(encode(""), "nothing");
    assert!(
        !folder.path("out/dog_wan_te.safetensors").exists()
            && folder.path("out/-d:g %d_wan_te.safetensors").exists()
    );

    folder.write("videos/still.txt", "a dog sits");
    assert_eq!(encode(""), "0 clip(s) and 1 caption(s)");
    ffmpeg(&folder, "-f lavfi -i testsrc2=50x105 -frames:v 1 videos/still.PNG");
    assert_eq!(encode(""), "1 clip(s) and 0 caption(s)");
    // A file of the cache that a full disk has cut short.
    folder.write(
        "out/still_0032x0064_wan.safetensors",
        &folder.bytes("out/still_0032x0064_wan.safetensors")[..500],
    );
    assert_eq!(encode(""), "1 clip(s) and 0 caption(s)");

    copy_folder(&fixture("pipelines/t2v/vae"), &folder.path("vae"));
    assert_eq!(encode("--vae vae"), "nothing");
    folder.change_tensors("vae/diffusion_pytorch_model.safetensors", |tensors| {
        let bias = tensors.get_mut("quant_conv.bias").unwrap();
        *bias = (&*bias + 1.).unwrap();
    });
    assert_eq!(encode("--vae vae"), "3 clip(s) and 0 caption(s)");
    assert_eq!(encode("--vae vae --size 32 32"), "3 clip(s) and 0 caption(s)");
    assert_eq!(visible_names(&folder.path("out")).len(), 6);

    folder.write("out/other.safetensors", "");
    assert_says(
        &fails(&mut folder.run("wan-encode", "videos out --model model")),
        &["other.safetensors", "trained on too"],
    );
}

#[test]
fn all_bad_files_are_named_before_any_is_encoded() {
    let folder = with_videos("t2v");
    assert_says(&fails(folder.finetune(SMALL).env("PATH", "")), &["`ffmpeg` program"]);
    let video = folder.bytes("videos/my_cat.mkv");
    for (name, bytes) in [
        ("videos/cut.mkv", &video[..video.len() / 2]),
        ("videos/cut.txt", b"a"),
        ("videos/silent.mkv", &video),
        ("videos/notes.doc", b""),
        ("videos/held/latin.mkv", &video),
        ("videos/held/latin.txt", b"caf\xe9"),
        ("videos/held/good.mkv", &video),
        ("videos/held/good.txt", b"a"),
    ] {
        folder.write(name, bytes);
    }
    let flags = format!("{SMALL} --validation-data videos/held --nproc 2 --steps 1");
    let faults = [
        "cut.mkv: it is truncated",
        "silent.mkv: it has no caption in silent.txt",
        "latin.txt: line 1 is not UTF-8",
    ];
    let printed = fails(&mut folder.finetune(&flags));
    assert_says(&printed, &[&faults[..], &["3 file(s)", "--skip-unusable", "notes.doc"]].concat());
    assert!(!printed.contains("encoding"), "{printed}");
    let printed = succeeds(&mut folder.finetune(&format!("{flags} --skip-unusable")));
    assert_says(&printed, &[&faults[..], &["2 clip(s) and 1 image(s)"]].concat());

    let encoded = format!("--data {} --frames 9", fixture("encoded/t2v").display());
    assert_says(&fails(&mut folder.finetune(&encoded)), &["--frames is for a folder of videos"]);
}

#[test]
fn a_killed_run_keeps_what_it_has_encoded() {
    let (folder, flags) = (with_videos("t2v"), format!("--model model {RECORDED}"));
    let mut killed = folder
        .run("wan-encode", &format!("videos out {flags}"))
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(killed.stderr.take().unwrap()).lines();
    lines.find(|line| line.as_ref().unwrap().starts_with("encoded")).unwrap().unwrap();
    killed.kill().and_then(|()| killed.wait()).unwrap();
    let printed = succeeds(&mut folder.run("wan-encode", &format!("videos out {flags}")));
    assert!(!printed.contains("encoding 3") && !printed.contains("3 caption"), "{printed}");
    succeeds(&mut folder.run("wan-encode", &format!("videos unbroken {flags}")));
    assert_eq!(
        folder.losses(&format!("--data out {EACH}")),
        folder.losses(&format!("--data unbroken {EACH}"))
    );
}

/// Ranks in different working directories see different files, as those of two hosts may.
#[test]
fn ranks_that_share_no_disk_are_refused() {
    let folder = with_videos("t2v");
    copy_folder(&folder.path("videos"), &folder.path("0/videos"));
    folder.write("1/nothing", "");
    for (cache, cause) in
        [("cache", "not every rank sees cache"), ("../cache", "not every rank sees the videos")]
    {
        let mut job = folder.run("candle-fsdp-run", "--nproc 2 sh -c");
        job.arg(r#"cd "$RANK" && exec "$0" --model ../model --data videos --cache-dir "$1""#);
        assert_says(&fails(job.arg(program("finetune").get_program()).arg(cache)), &[cause]);
    }
}

#[test]
fn clips_whose_names_would_clash_are_refused() {
    let folder = with_videos("t2v");
    for path in ["both/one", "both/other"] {
        copy_folder(&folder.path("videos"), &folder.path(path));
    }
    let printed = fails(&mut folder.run("wan-encode", "both out --model model"));
    assert_says(&printed, &["both/one/dog.mp4 and both/other/dog.mp4 would get the same names"]);
    assert!(!printed.contains("encoding"), "{printed}");
    assert_eq!(
        folder.losses(&format!("--data both --size 32 32 --cache-dir cache {EACH}")).len(),
        6
    );
}

#[test]
fn a_plan_takes_the_largest_clip_and_encodes_nothing() {
    let folder = with_videos("t2v");
    let plan = |flags| succeeds(&mut folder.finetune(&format!("--plan json {flags}")));
    assert_eq!(plan(SMALL), plan("--clip-size 9x32x64"));
    assert!(!folder.path("cache").exists());
}

#[test]
fn a_dropped_caption_is_the_empty_one_on_any_ranks() {
    let (folder, flags) = (with_videos("t2v"), format!("{SMALL} --batch-size 1 --steps 12"));
    let kept = folder.losses(&flags);
    let some = folder.losses(&format!("{flags} --caption-dropout 0.5"));
    assert_alike(&folder.losses(&format!("{flags} --caption-dropout 0.5 --nproc 2")), &some);
    ["dog", "my_cat", "still"]
        .iter()
        .for_each(|stem| folder.write(&format!("videos/{stem}.txt"), ""));
    let empty = folder.losses(&flags);
    let dropped = (0..12).filter(|at| some[*at] == empty[*at]).count();
    assert!((0..12).all(|at| (some[at] == kept[at]) != (some[at] == empty[at])), "{some:?}");
    assert!((2..=10).contains(&dropped), "{dropped}");
}

#[test]
fn the_losses_under_a_mask_and_its_negative_add_up_to_the_whole() {
    let folder = with_videos("ti2v");
    let flags = format!("{SMALL} {EACH} --clean-first-frame");
    for name in ["left", "right"] {
        std::fs::create_dir(folder.path(name)).unwrap();
    }
    let halves = "color=black:88x48,format=rgb24,drawbox=0:0:30:48:white:fill";
    ffmpeg(
        &folder,
        &format!(
            "-f lavfi -i {halves} -frames:v 1 left/my_cat.png -frames:v 1 -vf negate right/my_cat.png"
        ),
    );
    let [whole, left, right] = ["", "--masks left", "--masks right"]
        .map(|masks| folder.losses(&format!("{flags} {masks}")));
    assert_alike(&[left[0], left[1] + right[1], right[2]], &whole);
    assert!(0. < left[1] && left[1] < right[1], "{left:?} {right:?}");
    folder.write("left/still.png", folder.bytes("left/my_cat.png"));
    assert_says(
        &fails(&mut folder.finetune(&format!("{flags} --masks left"))),
        &["is 50x105, but its mask"],
    );
}

#[test]
fn what_is_saved_on_the_way_is_what_a_shorter_run_saves() {
    let folder = with_videos("t2v");
    let flags = format!("{SMALL} --lora-rank 2 --lr 1e-2 --batch-size 2 --nproc 2");
    succeeds(&mut folder.finetune(&format!("{flags} --steps 5 --save-every 2 --output long")));
    succeeds(&mut folder.finetune(&format!("{flags} --steps 4 --output short")));
    let steps =
        visible_names(&folder.path("long")).into_iter().filter(|name| name.starts_with("step"));
    assert_eq!(Vec::from_iter(steps), ["step-00000002", "step-00000004"]);
    let (got, want) =
        (read_weights(&folder.path("long/step-00000004")), read_weights(&folder.path("short")));
    assert!(!want.is_empty());
    want.iter().for_each(|(name, want)| assert_close(&got[name], want, 0., name));

    // The steps of that run must not pass for those of the next, but the one that it starts from stays.
    let again = "--steps 1 --lora-init long/step-00000002 --output long";
    assert_says(&succeeds(&mut folder.finetune(&format!("{flags} {again}"))), &["long/steps.old"]);
    let exist = ["step-00000002", "step-00000004", "steps.old/step-00000004"];
    assert_eq!(exist.map(|name| folder.path("long").join(name).exists()), [true, false, true]);
}

#[test]
fn the_clips_of_one_folder_are_not_replaced_by_those_of_another() {
    let folder = with_videos("t2v");
    let encode =
        |input: &str| folder.run("wan-encode", &format!("{input} out --model model {RECORDED}"));
    succeeds(&mut encode("videos"));
    copy_folder(&folder.path("videos"), &folder.path("others"));
    assert_says(&fails(&mut encode("others")), &["has the clips of", "videos"]);
    std::fs::rename(folder.path("videos"), folder.path("moved")).unwrap();
    assert!(!succeeds(&mut encode("moved")).contains("encoding"));
}

#[cfg(feature = "cuda")]
#[test]
fn gpus_encode_what_cpus_do() {
    let (folder, flags) = (
        with_videos("i2v"),
        format!("--model model --param-dtype f32 {RECORDED} --size 32 16 --frames 5"),
    );
    succeeds(&mut folder.run("wan-encode", &format!("videos cpu {flags}")));
    succeeds(&mut folder.run("wan-encode", &format!("videos gpu {flags} --device cuda --nproc 2")));
    for name in visible_names(&folder.path("cpu")) {
        let [got, want] = ["gpu", "cpu"]
            .map(|side| safetensors::load(folder.path(side).join(&name), &Device::Cpu).unwrap());
        want.iter().for_each(|(key, want)| assert_close(&got[key], want, 1e-3, key));
    }
}
