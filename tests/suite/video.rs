//! Reading and writing videos and images with ffmpeg.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fsdp_finetune::video::{Filter, Frame, Video, VideoWriter};

use crate::support::*;

/// Runs ffmpeg in the folder.
pub fn ffmpeg(folder: &Folder, words: &str) {
    let mut command = Command::new("ffmpeg");
    command.current_dir(folder.path("")).args(["-nostdin", "-y", "-v", "error"]);
    succeeds(command.args(words.split_whitespace()));
}

fn image(name: &str) -> Frame {
    Video::first_frame(&fixture("images").join(name)).unwrap()
}

fn frames(path: &Path, rate: Option<f64>) -> Result<Vec<Frame>> {
    Video::open(path, rate, usize::MAX)?.frames()?.collect()
}

#[track_caller]
fn assert_near(got: &[u8], want: &[u8], limit: u8) {
    let worst = got.iter().zip(want).map(|(got, want)| got.abs_diff(*want)).max().unwrap();
    assert!(got.len() == want.len() && worst <= limit, "off by {worst}: {got:?} is not {want:?}");
}

#[test]
fn frames_are_scaled_to_the_bytes_of_pillow() {
    let noise = image("noise.png");
    assert_eq!(noise.resized([9, 17], Filter::Lanczos), image("lanczos.png"));
    assert_eq!(noise.resized([9, 17], Filter::Bicubic), image("bicubic.png"));
    assert_eq!(noise.resized([9, 17], Filter::Bilinear), image("bilinear.png"));
    assert_eq!(noise.fitted([7, 10]), image("fitted-tall.png"));
    assert_eq!(noise.fitted([30, 8]), image("fitted-wide.png"));
}

#[test]
fn images_are_upright_over_white_and_in_8_bits() {
    for (number, format) in (1..=8).map(|number| (number, "png")).chain([(6, "jpg"), (7, "webp")]) {
        let got = image(&format!("turned-{number}.{format}"));
        let want = image(&format!("upright-{number}-of-{format}.bmp"));
        assert_eq!(got.size(), want.size());
        assert_near(got.rgb(), want.rgb(), if format == "jpg" { 2 } else { 0 });
    }
    assert_near(
        image("16-bits.png").rgb(),
        [0, 64, 128, 255].map(|grey| [grey; 3]).as_flattened(),
        1,
    );
    assert_eq!(image("alpha.png").rgb(), [255, 255, 255, 255, 127, 127, 255, 0, 0]);
}

#[test]
fn a_frame_is_held_for_as_long_as_it_shows() -> Result<()> {
    let brightest = |frame: &Frame| frame.rgb().iter().position(|byte| *byte > 200).unwrap();
    for path in ["images/held.gif", "images/held.png"].map(fixture) {
        let colours = |rate| anyhow::Ok(Vec::from_iter(frames(&path, rate)?.iter().map(brightest)));
        assert_eq!(colours(Some(4.))?, [0, 0, 0, 0, 1, 2, 2, 2, 2]);
        assert_eq!(colours(None)?, [0, 1, 2]);
        let start = Video::open(&path, Some(4.), 3)?;
        assert_eq!((start.frame_count(), start.seconds()), (3, 2.25));
    }
    Ok(())
}

#[test]
fn a_videos_rotation_pixel_aspect_and_alpha_are_applied() -> Result<()> {
    let folder = Folder::empty();
    ffmpeg(
        &folder,
        "-f lavfi -i color=blue:32x16:d=0.2,drawbox=0:0:16:16:red:fill,setsar=3/2 wide.mp4",
    );
    assert_eq!(Video::first_frame(&folder.path("wide.mp4"))?.size(), [48, 16]);

    // The matrix in the track's header turns the picture clockwise, as a phone's does.
    let mut bytes = folder.bytes("wide.mp4");
    let matrix = bytes.windows(4).position(|name| name == b"tkhd").unwrap() + 44;
    bytes[matrix..][..20]
        .copy_from_slice([0, 1 << 16, 0, -1 << 16, 0].map(i32::to_be_bytes).as_flattened());
    folder.write("turned.mp4", bytes);
    let turned = Video::first_frame(&folder.path("turned.mp4"))?;
    assert_eq!(turned.size(), [11, 32]);
    assert_near(&turned.rgb()[30..33], &[255, 0, 0], 8);
    assert_near(&turned.rgb()[31 * 33..][..3], &[0, 0, 255], 8);

    ffmpeg(
        &folder,
        "-f lavfi -i color=red@0:16x16:d=0.2,format=yuva420p -c:v libvpx-vp9 clear.webm",
    );
    assert_near(Video::first_frame(&folder.path("clear.webm"))?.rgb(), &[255; 768], 4);
    Ok(())
}

#[test]
fn files_that_are_cut_short_or_are_no_videos_are_refused_by_name() {
    let folder = Folder::empty();
    let outputs =
        "-movflags +faststart a.mp4 b.mp4 a.mkv a.avi a.gif -frames:v 1 a.png -frames:v 1 a.jpg";
    ffmpeg(&folder, &format!("-f lavfi -i testsrc2=64x48:d=2 {outputs}"));
    let open = |name: &str| Video::open(&folder.path(name), Some(16.), 1);
    for name in outputs.split(' ').filter(|word| word.contains('.')) {
        open(name).unwrap();
        let (bytes, cut) = (folder.bytes(name), format!("cut-{name}"));
        folder.write(&cut, &bytes[..bytes.len() * 3 / 4]);
        assert_fails(
            open(&cut),
            &[&cut, if name == "a.jpg" { "ffmpeg says" } else { "truncated" }],
        );
    }
    folder.write("list.mp4", "ffconcat version 1.0\nfile a.mp4\n");
    assert_fails(open("list.mp4"), &["list.mp4", "playlist"]);
    let entry = folder.path("a.mp4");
    folder.write(
        "live.mp4",
        format!(
            "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n",
            entry.display()
        ),
    );
    assert_fails(open("live.mp4"), &["live.mp4"]);
    folder.write("empty.mp4", "");
    assert_fails(open("empty.mp4"), &["it is empty"]);
    assert_fails(Video::first_frame(&fixture("images/held.webp")), &["held.webp", "animated WebP"]);
}

#[test]
fn what_is_written_reads_back_under_any_name() -> Result<()> {
    let folder = Folder::empty();
    let plain = |colour: [f32; 3]| {
        Frame::from_tensor(
            &Tensor::new(&colour, &Device::Cpu)?.reshape((3, 1, 1))?.repeat((1, 16, 32))?,
        )
    };
    let written = [plain([0.9, -0.8, 0.1])?, plain([-0.5, 0.7, -1.])?, plain([0., 0., 1.])?];
    for (name, limit) in [("-a:b %d.MP4", 3), ("$(x) '猫'.gif", 0), ("%03d;.png", 0)] {
        let mut writer = VideoWriter::create(&folder.path(name), 10.)?;
        written.iter().try_for_each(|frame| writer.push(frame))?;
        assert!(!folder.path(name).exists());
        writer.finish()?;
        let read = frames(&folder.path(name), Some(10.))?;
        assert_eq!(read.len(), written.len());
        read.iter().zip(&written).for_each(|(got, want)| assert_near(got.rgb(), want.rgb(), limit));
    }
    VideoWriter::create(&folder.path("dropped.mp4"), 10.)?.push(&written[0])?;
    assert_eq!(folder.path("").read_dir()?.count(), 3);
    assert_fails(VideoWriter::create(&folder.path("a.avi"), 10.), &["a.avi", ".mp4, .gif or .png"]);
    Ok(())
}
