pub fn kernels() -> anyhow::Result<()> {
    anyhow::bail!("this build has no CUDA back end; build it with `--features cuda`")
}
