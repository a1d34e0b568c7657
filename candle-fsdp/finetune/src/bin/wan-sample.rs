//! Draws a video with a Wan, from a prompt or from a prompt and an image.

candle_fsdp_finetune::global_allocator!();

fn main() -> std::process::ExitCode {
    candle_fsdp_finetune::run_wan_sample()
}
