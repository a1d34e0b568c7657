//! Attention over a whole 480p clip, whose scores would take 48 GiB in f32.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor, Var};
use candle_fsdp::nn::Attention;
use candle_fsdp_tests::noise;

use candle_fsdp_tests::compare::{Tally, error};

/// The CPU works out this many queries, from the end, of the last head.
const SAMPLED: usize = 24;

pub fn check(device: &Device, small: bool) -> Result<()> {
    let (tokens, heads, size) = if small { (150, 2, 8) } else { (32_760, 12, 128) };
    let sampled = |tensor: &Tensor, rows| {
        tensor.narrow(1, tokens - rows, rows)?.narrow(2, (heads - 1) * size, size)?.contiguous()
    };
    let inputs =
        [0, 1, 2].map(|seed| (noise((1, tokens, heads * size), seed) * 3.)?.to_dtype(DType::BF16));
    let [q, k, v] = inputs;
    let (q, k, v) = (q?, k?, v?);

    // The loss takes only the sampled outputs, so the CPU can work out the same gradients from them.
    let run = |inputs: [Tensor; 3],
               pick: &dyn Fn(&Tensor, usize) -> candle_core::Result<Tensor>|
     -> Result<Vec<Tensor>> {
        let vars = inputs.iter().map(Var::from_tensor).collect::<Result<Vec<_>, _>>()?;
        let y = pick(&Attention::new(size).forward(&vars[0], &vars[1], &vars[2])?, SAMPLED)?;
        let gradients = y.to_dtype(DType::F32)?.sqr()?.sum_all()?.backward()?;
        let of_inputs = vars
            .iter()
            .zip([SAMPLED, tokens, tokens])
            .map(|(var, rows)| Ok(pick(gradients.get(var).context("no gradient")?, rows)?));
        [Ok(y)].into_iter().chain(of_inputs).collect()
    };
    let got = run([q.to_device(device)?, k.to_device(device)?, v.to_device(device)?], &sampled)?;
    let of_last_head = [sampled(&q, SAMPLED)?, sampled(&k, tokens)?, sampled(&v, tokens)?];
    let want = run(of_last_head, &|tensor, _| Ok(tensor.clone()))?;
    let mut tally = Tally::default();
    tally.expect_attention("a whole clip", [0; 2], true);
    for ((got, want), name) in got.iter().zip(&want).zip(["the output", "dq", "dk", "dv"]) {
        tally.add(name, error(got, want), 2e-2);
    }
    tally.finish()
}
