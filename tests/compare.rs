//! Comparing a back end's results with one CPU rank's.

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp_kernels::gpu::attention_paths;

/// The L2 distance, relative to `want`. It is infinite, not NaN, if either has a NaN.
pub fn error(got: &Tensor, want: &Tensor) -> Result<f64> {
    ensure!(
        got.shape() == want.shape() && got.dtype() == want.dtype(),
        "got {got:?}, not {want:?}"
    );
    let wide = |tensor: &Tensor| tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64);
    let norm = |tensor: Tensor| tensor.sqr()?.sum_all()?.sqrt()?.to_scalar::<f64>();
    let error = norm((wide(got)? - wide(want)?)?)? / norm(wide(want)?)?.max(1e-6);
    Ok(if error.is_nan() { f64::INFINITY } else { error })
}

/// Goes on past a failure, and prints each.
#[derive(Default)]
pub struct Tally {
    cases: usize,
    failures: usize,
    /// As a share of its limit.
    worst: f64,
}

impl Tally {
    pub fn add(&mut self, case: &str, error: Result<f64>, limit: f64) {
        self.cases += 1;
        match error {
            Ok(error) if error <= limit => return self.worst = self.worst.max(error / limit),
            Ok(error) => println!("{case}: off by {error:.1e}, and the limit is {limit:.0e}"),
            Err(error) => println!("{case}: {error:#}"),
        }
        self.failures += 1;
    }

    pub fn expect(&mut self, case: &str, holds: bool) {
        self.add(case, if holds { Ok(0.) } else { Err(anyhow!("it is not there")) }, 1.);
    }

    /// Every attention on a GPU since [`attention_paths`] gave `before` must have taken the one path.
    pub fn expect_attention(&mut self, case: &str, before: [usize; 2], fused: bool) {
        let now = attention_paths();
        let path = if fused { "cuDNN's attention" } else { "tiled attention" };
        self.expect(
            &format!("{path} in {case}"),
            [now[0] > before[0], now[1] > before[1]] == [fused, !fused],
        );
    }

    pub fn finish(self) -> Result<()> {
        let Self { cases, failures, worst } = self;
        ensure!(failures == 0, "{failures} of {cases} cases failed");
        println!("{cases} cases; the worst used {:.0}% of its limit", 100. * worst);
        Ok(())
    }
}
