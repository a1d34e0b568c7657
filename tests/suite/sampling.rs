//! `wan-sample` and the previews of `finetune`, against what diffusers drew from the same noise.

use std::collections::HashMap;
use std::os::unix::fs::symlink;
use std::process::Command;

use candle_core::{Device, Tensor};
use candle_fsdp_finetune::video::Video;

use crate::support::*;

const IMAGE: &str = "--image all/image.png";
const TEXT_PTH: &str = "models_t5_umt5-xxl-enc-bf16.pth";
const CLIP_PTH: &str = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth";

/// A folder in which `all` has the tiny pipelines.
fn folder() -> Folder {
    let folder = Folder::with("pipelines");
    symlink(fixture("pipelines"), folder.path("all")).unwrap();
    folder
}

fn tensors(folder: &Folder, name: &str) -> HashMap<String, Tensor> {
    candle_core::safetensors::load(folder.path(&format!("{name}.safetensors")), &Device::Cpu)
        .unwrap()
}

/// With the settings that the fixtures were drawn with.
fn sample(folder: &Folder, variant: &str, flags: &str) -> Command {
    let usual = "--negative-prompt blurry --steps 5 --guidance 4 --output out.safetensors";
    let mut command = folder.run("wan-sample", &format!("--model all/{variant} {usual} {flags}"));
    command.args(["--prompt", "a red cat runs"]);
    command
}

fn latents(folder: &Folder, variant: &str, flags: &str) -> Tensor {
    succeeds(&mut sample(folder, variant, &format!("--noise all/{variant}.safetensors {flags}")));
    tensors(folder, "out")["latents"].clone()
}

fn recorded(folder: &Folder, variant: &str, name: &str) -> Tensor {
    tensors(folder, &format!("all/{variant}"))[name].clone()
}

fn check_variants(device: &str) {
    let folder = folder();
    let cases = [
        ("t2v", "text", ""),
        ("t2v", "text", "--nproc 3 --token-tiles 1"),
        ("i2v", "image", "--nproc 2 --cpu-offload"),
        ("t2v-a14b", "text", "--low-noise-guidance 3 --nproc 2 --sequence-parallel 2"),
        ("i2v-a14b", "image", "--low-noise-guidance 3 --expert low"),
        ("ti2v", "text", "--nproc 3 --sequence-parallel 1"),
        ("ti2v", "image", "--nproc 4 --shard-size 2"),
    ];
    for (variant, start, flags) in cases {
        let flags = format!(
            "{flags} --device {device} --param-dtype f32 {}",
            if start == "image" { IMAGE } else { "" }
        );
        let what = format!("{variant} {flags}");
        let want = recorded(&folder, variant, &format!("{start}.latents"));
        assert_close(&latents(&folder, variant, &flags), &want, 2e-5, &what);
        // The fixtures have every fifth row and column.
        let every_fifth = |video: Tensor, dim| {
            let picks = Tensor::arange_step(0, video.dim(dim).unwrap() as u32, 5, &Device::Cpu);
            video.index_select(&picks.unwrap(), dim).unwrap()
        };
        let video = [2, 3].into_iter().fold(tensors(&folder, "out")["video"].clone(), every_fifth);
        assert_close(&video, &recorded(&folder, variant, &format!("{start}.video")), 1e-4, &what);
    }
}

#[test]
fn each_variant_draws_what_diffusers_does() {
    check_variants("cpu");
}

#[cfg(feature = "cuda")]
#[test]
fn each_variant_draws_the_same_on_gpus() {
    check_variants("cuda");
}

#[test]
fn fewer_bits_draw_nearly_the_same() {
    let folder = folder();
    let want = recorded(&folder, "t2v", "text.latents");
    for flags in ["--param-dtype bf16", "--base-dtype int8 --nproc 2"] {
        let got = latents(&folder, "t2v", flags);
        assert_close(&got, &want, 0.05, flags);
        assert!(distance(&got, &want) > 1e-3, "{flags} changed nothing");
    }
}

#[test]
fn loras_are_summed_with_their_strengths_and_go_into_their_experts() {
    let folder = folder();
    let want = tensors(&folder, "all/with-loras");
    let both = "--lora all/lora-a.safetensors --lora all/lora-b.safetensors";
    let got = latents(
        &folder,
        "t2v",
        &format!("{both} --lora-strength 0.7 --lora-strength -0.5 --nproc 2"),
    );
    assert_close(&got, &want["t2v"], 2e-5, "two strengths");
    let got = latents(&folder, "t2v", &format!("{both} --lora-strength 0"));
    assert_close(&got, &recorded(&folder, "t2v", "text.latents"), 2e-5, "no strength");

    let got = latents(&folder, "t2v-a14b", &format!("{both} --lora-expert high --lora-expert low"));
    assert_close(&got, &want["t2v-a14b"], 2e-5, "by flags");
    folder.write("b_low_noise.safetensors", folder.bytes("all/lora-b.safetensors"));
    let got = latents(
        &folder,
        "t2v-a14b",
        "--lora all/lora-a.safetensors --lora b_low_noise.safetensors",
    );
    assert_close(&got, &want["t2v-a14b"], 2e-5, "by names");
}

#[test]
fn parts_are_found_under_wan_ais_names_and_by_flags() {
    let folder = folder();
    folder.write(
        "original/google/umt5-xxl/tokenizer.json",
        folder.bytes("all/parts/tokenizer/tokenizer.json"),
    );
    copy_folder(&folder.path("all/i2v/transformer"), &folder.path("original"));
    for name in [TEXT_PTH, CLIP_PTH] {
        folder
            .write(&format!("original/{name}"), folder.bytes(&format!("all/single-files/{name}")));
    }
    let flags = format!("--model original {IMAGE} --shift 3");
    assert_says(
        &fails(&mut sample(&folder, "i2v", &flags)),
        &["neither vae/ nor Wan2.1_VAE.pth", "--vae"],
    );
    let got = latents(&folder, "i2v", &format!("{flags} --vae all/parts/vae --nproc 2"));
    assert_close(&got, &recorded(&folder, "i2v", "original.latents"), 2e-5, "Wan-AI's layout");

    let want = recorded(&folder, "t2v-a14b", "text.latents");
    copy_folder(&folder.path("all/t2v-a14b/transformer"), &folder.path("high_noise"));
    let one = "--model high_noise --low-noise-guidance 3";
    let by_flags = format!(
        "{one} --vae all/parts/vae --text-encoder all/single-files/{TEXT_PTH} --scheduler euler --shift 5 \
         --tokenizer all/parts/tokenizer/tokenizer.json"
    );
    assert_says(
        &fails(&mut sample(&folder, "t2v", &by_flags)),
        &["low-noise model", "--other-expert"],
    );
    for flags in [by_flags, format!("{one} --pipeline all/t2v-a14b")] {
        let got = latents(
            &folder,
            "t2v-a14b",
            &format!("{flags} --other-expert all/t2v-a14b/transformer_2"),
        );
        assert_close(&got, &want, 2e-5, &flags);
    }
}

#[test]
fn each_kind_of_file_has_the_frames() {
    let folder = folder();
    let draw = |flags: &str| {
        succeeds(&mut sample(&folder, "t2v", &format!("--clip-size 6x20x32 {flags}")))
    };
    assert_says(&draw("--seed 3"), &["6x20x32 becomes 5x16x32", "step 5/5", "frame 5/5"]);
    let want = tensors(&folder, "out")["video"].clone();
    for name in ["a.mp4", "b.GIF", "new/c.png"] {
        draw(&format!("--seed 3 --output {name}"));
        let video = Video::open(&folder.path(name), None, 99).unwrap();
        assert_eq!((video.frame_count(), video.size()), (5, [32, 16]), "{name}");
    }
    let first = Video::first_frame(&folder.path("new/c.png")).unwrap().to_tensor().unwrap();
    let errors = values(&(first - want.get_on_dim(1, 0).unwrap()).unwrap());
    assert!(errors.iter().all(|error| error.abs() <= 1.001 / 255.));
    // Another picture is kept, and the same one is not.
    let before = folder.bytes("new/c.png");
    for seed in [3, 4] {
        draw(&format!("--seed {seed} --output new/c.png"));
        assert_eq!(folder.path("new/c.old.png").exists(), seed == 4);
    }
    assert!(folder.bytes("new/c.old.png") == before && folder.bytes("new/c.png") != before);
    draw("--seed 4");
    assert!(distance(&tensors(&folder, "out")["video"], &want) > 0.1);
}

#[test]
fn what_cannot_be_drawn_is_refused_before_any_work() {
    let folder = folder();
    folder.write("lora.safetensors", folder.bytes("all/lora-a.safetensors"));
    let cases = [
        ("t2v", IMAGE, "takes no image"),
        ("i2v", "", "needs an image"),
        ("ti2v", "--image nowhere.png", "nowhere.png"),
        ("t2v", "--output out.avi", ".mp4, .gif, .png or .safetensors"),
        ("t2v", "--output lora.safetensors", "not an earlier sample"),
        ("t2v", "--steps 0", "from 1 to 1000 steps"),
        ("t2v", "--guidance 0.5", "guidance must be 1"),
        ("t2v", "--clip-size 5x8x8", "smaller than"),
        ("t2v", "--noise all/ti2v.safetensors", "the noise is [48, 2, 2, 6]"),
        ("t2v", "--low-noise-guidance 3", "has no experts"),
        ("t2v", "--vae all/parts/vae-2.2", "has 48 channels"),
        (
            "t2v",
            "--lora lora.safetensors --lora-strength 1 --lora-strength 2",
            "2 times for 1 --lora",
        ),
    ];
    for (variant, flags, cause) in cases {
        let printed = fails(&mut sample(&folder, variant, flags));
        assert_says(&printed, &[cause]);
        assert!(
            !printed.contains("encoding") && !folder.path("out.safetensors").exists(),
            "{printed}"
        );
    }
}

/// Two encoded clips for the text-to-video pipelines.
fn write_clips(folder: &Folder) {
    std::fs::create_dir(folder.path("clips")).unwrap();
    let text = recorded(folder, "encoders", "text.0");
    for variant in ["t2v", "t2v-a14b"] {
        let clip =
            [("latents", recorded(folder, variant, "noise")), ("prompt_embeds", text.clone())];
        let path = folder.path(&format!("clips/{variant}.safetensors"));
        candle_core::safetensors::save(&HashMap::from(clip), path).unwrap();
    }
}

#[test]
fn previews_are_what_wan_sample_draws_and_leave_the_losses_alone() {
    let folder = folder();
    write_clips(&folder);
    let lines = "\u{feff}# two\r\na red cat runs --w 32 --h 16 --d 7 --s 5 --l 4 --n blurry\r\n\r\na dog --W 16 --h 16 --f 5 --s 2\r\n";
    folder.write("prompts.txt", lines);
    for (variant, own) in
        [("t2v", "--activation-checkpointing"), ("t2v-a14b", "--expert low --sequence-parallel 2")]
    {
        let train = |flags: &str| {
            folder.write("metrics", "");
            let usual = "--nproc 2 --steps 3 --batch-size 2 --lora-rank 2 --lora-dropout 0.3 --lr 0.05 --metrics metrics";
            succeeds(&mut folder.finetune(&format!("--model all/{variant} {usual} {own} {flags}")));
            Vec::from_iter(
                read_lines(&folder.path("metrics")).iter().map(|line| line["loss"].clone()),
            )
        };
        let with = train(&format!(
            "--sample-prompts prompts.txt --sample-every 2 --output {variant} --tensorboard {variant}/log"
        ));
        assert_eq!(with, train(""));

        let preview =
            |step, rest| folder.path(&format!("{variant}/samples/step-00000{step}-prompt-{rest}"));
        assert_eq!(
            [0, 1, 2, 3].map(|step| preview(step, "2.mp4").exists()),
            [true, false, true, true]
        );
        let [before, after] = [0, 3]
            .map(|step| Video::first_frame(&preview(step, "1.png")).unwrap().to_tensor().unwrap());
        assert!(distance(&before, &after) > 0.1);
        for (want, lora) in [(before, String::new()), (after, format!("--lora {variant}"))] {
            succeeds(&mut sample(
                &folder,
                variant,
                &format!("--clip-size 1x16x32 --seed 7 --output same.png {lora}"),
            ));
            let got = Video::first_frame(&folder.path("same.png")).unwrap().to_tensor().unwrap();
            assert!(distance(&got, &want) < 0.02, "{variant} {lora}");
        }
        let log = folder.path(&format!("{variant}/log")).read_dir().unwrap().next().unwrap();
        let events = std::fs::read(log.unwrap().path()).unwrap();
        let count = |text: &[u8]| events.windows(text.len()).filter(|part| *part == text).count();
        assert_eq!([count(b"samples/prompt-2"), count(b"GIF89a"), count(b"\x89PNG")], [3; 3]);
    }
}

#[test]
fn prompt_files_of_each_form_are_read_or_refused_by_line() {
    let folder = folder();
    write_clips(&folder);
    let train = |name: &str, text: &str| {
        folder.write(name, text);
        folder.finetune(&format!(
            "--model all/t2v --steps 1 --lora-rank 2 --output out --sample-prompts {name}"
        ))
    };
    let forms = [
        ("p.txt", "a cat -- red --w 32 --h 16 --s 2 --fs 1.5"),
        ("p.txt", "a cat -- red\t--w 32\u{a0}--h\u{a0}16 --s 2 --fs 1.5"),
        (
            "p.toml",
            "[prompt]\nwidth = 32\nheight = 16\nsample_steps = 2\n[[prompt.subset]]\nprompt = 'a cat -- red'\ndiscrete_flow_shift = 1.5",
        ),
        (
            "p.json",
            r#"[{"prompt": "a cat -- red", "width": 32, "height": 16, "sample_steps": 2, "discrete_flow_shift": 1.5}]"#,
        ),
    ];
    let drawn = forms.map(|(name, text)| {
        succeeds(&mut train(name, text));
        let path = folder.path("out/samples/step-000000-prompt-1.png");
        (Video::first_frame(&path).unwrap(), std::fs::remove_file(path).unwrap())
    });
    assert!(folder.path("out/steps.old/step-000001-prompt-1.png").exists());
    assert!(drawn[0].0.size() == [32, 16] && drawn.iter().all(|frame| *frame == drawn[0]));

    assert_says(&fails(&mut train("p.txt", "a\n\nb --cn x.mp4")), &["p.txt", "line 3", "--cn"]);
    assert_says(&fails(&mut train("p.txt", "a --w wide")), &["line 1", "--w needs a number"]);
    assert_says(&fails(&mut train("p.txt", "a --i x.png")), &["prompt 1", "takes no image"]);
    assert_says(&fails(&mut train("p.txt", "# nothing")), &["no prompts"]);
}
