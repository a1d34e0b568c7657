/// NVRTC needs no GPU, so this much is checked on any machine that has the toolkit.
pub fn kernels() -> anyhow::Result<()> {
    Ok(candle_fsdp_kernels::gpu::cuda::compiled().map(drop)?)
}
