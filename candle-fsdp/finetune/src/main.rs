//! Fine-tunes a Wan video transformer or a language model, fully sharded.

candle_fsdp_finetune::global_allocator!();

fn main() -> std::process::ExitCode {
    candle_fsdp_finetune::run_built_in()
}
