//! Fine-tunes a Wan video transformer, a Llama or a Qwen3-MoE, fully sharded.

candle_fsdp_finetune::global_allocator!();

fn main() -> std::process::ExitCode {
    candle_fsdp_finetune::run_built_in()
}
