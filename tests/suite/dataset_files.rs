//! The dataset files of musubi-tuner and diffusion-pipe.

use crate::clips::assert_alike;
use crate::encoding::with_videos;
use crate::support::*;

const FLAGS: &str = "--data set.toml --cache-dir cache";

/// What a run prints about a dataset file. my_cat.mkv has 24 frames of 88x48 at 30 a second, dog.mp4 has 10 of
/// 64x32 at 24 a second, and still.PNG is 50x105.
fn printed(folder: &Folder, toml: &str) -> String {
    folder.write("set.toml", toml);
    succeeds(&mut folder.finetune(&format!("{FLAGS} --steps 0")))
}

#[test]
fn musubi_tuners_buckets_repeats_and_ways_of_cutting_are_followed() {
    let folder = with_videos("t2v");
    let videos = |keys: &str| {
        format!("[[datasets]]\nvideo_directory = 'videos'\nresolution = [48, 32]\n{keys}\n")
    };
    folder.write(
        "images.jsonl",
        r#"{"image_path": "videos/still.PNG", "caption": "a cat", "score": 1}"#,
    );
    let general = "\u{feff}[general]\r\nresolution = 64\r\nenable_bucket = true\r\nbatch_size = 2\r\nnum_repeats = 2\r\n";
    let images = "[[datasets]]\nimage_directory = 'videos'\n\
        [[datasets]]\nimage_jsonl_file = 'images.jsonl'\nenable_bucket = false\nnum_repeats = 3\ncolour = 1\n";
    let head = videos("target_frames = [1, 6, 13]\nframe_stride = 2");
    assert_says(
        &printed(&folder, &[general, images, &head].concat()),
        &[
            "still.PNG: an image of 48x80",
            "still.PNG: an image of 64x64",
            "my_cat.mkv: 3 clips of 1 and 5 and 13 frame(s) of 48x32: 0.4 of its 0.8 seconds, at 30",
            "dog.mp4: 2 clips of 1 and 5 frame(s)",
            "6 clip(s) and 9 image(s)",
            "line 4: `batch_size` is ignored; give --batch-size",
            "line 12: `colour` is ignored",
            "`frame_stride` is ignored",
            "images.jsonl: `score` is ignored",
        ],
    );
    for (keys, cat, dog) in [
        ("'chunk'\ntarget_frames = [5]", "4 clips of 5 frame(s)", "2 clips of 5"),
        (
            "'slide'\ntarget_frames = [13]\nframe_stride = 4",
            "3 clips of 13 frame(s) of 48x32: 0.7",
            "has 10 frame(s)",
        ),
        (
            "'uniform'\ntarget_frames = [9]\nframe_sample = 3",
            "3 clips of 9 frame(s) of 48x32: 0.8",
            "2 clips of 9",
        ),
        ("'full'\nmax_frames = 18", "17 frame(s)", "9 frame(s)"),
        (
            "'full'\nsource_fps = 30.0",
            "13 frame(s) of 48x32: 0.8 of its 0.8 seconds, at 16",
            "5 frame(s)",
        ),
    ] {
        let printed = printed(&folder, &videos(&format!("frame_extraction = {keys}")));
        let line = |name: &str| printed.lines().find(|line| line.contains(name)).unwrap();
        assert_says(line("my_cat.mkv"), &[cat]);
        assert_says(line("dog.mp4"), &[dog]);
    }
}

#[test]
fn overlapping_clips_have_the_frames_of_videos_that_start_there() {
    let folder = with_videos("t2v");
    std::fs::create_dir(folder.path("parts")).unwrap();
    for start in [0, 3, 6, 9, 12, 15, 18] {
        let trim = format!(
            "-i videos/my_cat.mkv -vf trim=start_frame={start},setpts=PTS-STARTPTS -c:v ffv1"
        );
        crate::video::ffmpeg(&folder, &format!("{trim} parts/{start:02}.mkv"));
        folder.write(&format!("parts/{start:02}.txt"), "a cat");
    }
    folder.write("cat.jsonl", r#"{"video_path": "videos/my_cat.mkv", "caption": "a cat"}"#);
    let losses = |keys: &str| {
        folder.write(
            "set.toml",
            format!("[[datasets]]\nresolution = 32\ntarget_frames = [5]\n{keys}"),
        );
        folder.losses(&format!("{FLAGS} --batch-size 1 --nproc 2"))
    };
    let slid =
        losses("video_jsonl_file = 'cat.jsonl'\nframe_extraction = 'slide'\nframe_stride = 3");
    assert_alike(&slid, &losses("video_directory = 'parts'"));
}

#[test]
fn diffusion_pipes_buckets_and_captions_are_followed() {
    let folder = with_videos("t2v");
    let top = "resolutions = [32, [64, 64]]\nenable_ar_bucket = true\nmin_ar = 0.5\nmax_ar = 2.0\nnum_ar_buckets = 7\n\
        frame_buckets = [5, 9, 33]\ncache_shuffle_num = 10\n[[directory]]\npath = 'videos'\n";
    assert_says(
        &printed(&folder, &format!("{top}num_repeats = 2")),
        &[
            "my_cat.mkv: 2 clips of 9 frame(s) of 48x16 and 96x48: 0.6 of its 0.8 seconds, at 16",
            "dog.mp4: 2 clips of 5 frame(s)",
            "still.PNG: an image of 16x48 and 48x96",
            "8 clip(s) and 4 image(s)",
            "line 7: `cache_shuffle_num` is ignored",
        ],
    );
    folder.write(
        "videos/captions.json",
        r#"{"my_cat.mkv": ["cat", "red cat"], "still.PNG": ["dog"]}"#,
    );
    let listed = "[[directory]]\npath = 'videos'\nsize_buckets = [[32, 32, 1], [32, 16, 5], [32, 16, 13], [16, 32, 9]]\n";
    let printed =
        printed(&folder, &format!("skip_empty_caption = true\ncaption_prefix = 'a '\n{listed}"));
    let want = [
        "my_cat.mkv: 13 frame(s) of 32x16",
        "an image of 32x32",
        "dog.mp4 has no caption",
        "2 clip(s) and 1 image(s)",
    ];
    assert_says(&printed, &want);
}

#[test]
fn a_dataset_file_that_cannot_be_followed_is_refused() {
    let folder = with_videos("t2v");
    for (toml, cause) in [
        ("lr = 1", "[[datasets]] or diffusion-pipe's [[directory]]"),
        ("[[datasets]\n", "line 1"),
        ("[[datasets]]\nresolution = 32", "exactly one of video_directory"),
        (
            "[[datasets]]\nimage_directory = 'videos'\nresolution = [1, 2, 3]",
            "line 3: `resolution` takes",
        ),
        ("[[datasets]]\nvideo_directory = 'videos'\ncontrol_directory = 'a'", "control videos"),
        ("[[datasets]]\nvideo_directory = 'nowhere'", "cannot read nowhere"),
        (
            "[[datasets]]\nvideo_directory = 'videos'\ntarget_frames = [81]",
            "none of its files gives a clip",
        ),
        ("[[directory]]\npath = 'videos'", "`resolutions` is missing"),
        (
            "resolutions = [32]\n[[directory]]\npath = 'videos'\nnum_repeats = 0.5",
            "`num_repeats` takes a whole number",
        ),
    ] {
        folder.write("set.toml", toml);
        assert_says(&fails(&mut folder.finetune(FLAGS)), &["set.toml", cause]);
    }
}
