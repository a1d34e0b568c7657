//! Encodes a folder of videos, images and captions for a Wan.

candle_fsdp_finetune::global_allocator!();

fn main() -> std::process::ExitCode {
    candle_fsdp_finetune::run_wan_encode()
}
